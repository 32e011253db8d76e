"""Computes the load-balancing loss of a mixture of experts, as transformers would for a whole step in one batch.

For each expert, the loss multiplies the fraction of tokens routed to it by the router's mean probability for it. The
fractions have no gradient, so once they are known for the whole step, the loss is a sum over micro-batches and ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.router_config import DISABLE_ROUTER_LOSS_HINT

ROUTING_STATS_KEY = "step_routing"
"""The key of the `RoutingStats` in a batch. A batch without the key is taken to be the whole step."""


class RoutingStats(NamedTuple):
    """Holds the totals of a whole optimizer step, over all micro-batches and ranks."""

    tokens_per_expert: Tensor
    """How many tokens are routed to each expert, summed over the layers."""
    num_targets: int
    """How many terms the step's main loss has, such as labelled tokens. The summed loss is divided by this."""


@dataclass(frozen=True)
class RouterLoss:
    """Computes the loss with the weight `coefficient`, for routers that pick `experts_per_token` experts."""

    coefficient: float
    experts_per_token: int

    def count_tokens_per_expert(self, router_logits: Sequence[Tensor], token_mask: Tensor) -> Tensor:
        """Counts the tokens routed to each expert, over all layers.

        `router_logits` has a (tokens, experts) tensor for each layer. `token_mask` is flat, and is 0 for padding.
        """
        counts = torch.zeros(router_logits[0].shape[-1], dtype=torch.int64, device=token_mask.device)
        for logits in router_logits:
            experts = logits.softmax(-1).topk(self.experts_per_token).indices
            counts.scatter_add_(0, experts.flatten(), token_mask.long().repeat_interleave(self.experts_per_token))
        return counts

    def compute_summed_loss(self, router_logits: Sequence[Tensor], token_mask: Tensor, stats: RoutingStats) -> Tensor:
        """Returns this batch's part of the loss, times `stats.num_targets`, by which every loss is later divided."""
        probs = torch.stack([(logits.float().softmax(-1) * token_mask[:, None]).sum(0) for logits in router_logits])
        counts = stats.tokens_per_expert.to(probs)
        rows = (counts.sum() / self.experts_per_token).clamp(min=1)
        return (probs.sum(0) / rows * counts / rows).sum() * (len(counts) * self.coefficient * stats.num_targets)

    @torch.no_grad()
    def check_matches_model(self, model: PreTrainedModel, name: str) -> None:
        """Raises unless this loss equals the `aux_loss` that the model itself computes for a few tokens.

        `name` is the model's name in the error message.
        """
        ids = torch.arange(5, 13, device=model.device)
        outputs, mask = model(input_ids=ids[None], output_router_logits=True), torch.ones_like(ids, dtype=torch.bool)
        logits = outputs.get("router_logits")
        if logits and "aux_loss" in outputs:
            loss = self.compute_summed_loss(logits, mask, RoutingStats(self.count_tokens_per_expert(logits, mask), 1))
            if torch.isclose(loss, self.coefficient * outputs.aux_loss, rtol=1e-3):
                return
        problem = f"{name} has a router loss of a kind that Shardline does not compute."
        raise ShardlineError(f"{problem} {DISABLE_ROUTER_LOSS_HINT}")
