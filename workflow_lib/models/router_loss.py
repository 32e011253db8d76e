"""The load-balancing loss of a mixture of experts, as transformers gives it for a whole step in one batch.

For each expert, it multiplies the share of tokens that are sent there by the router's mean probability for it. The
shares have no gradient. So once those of the whole step are known, the loss is a sum over micro-batches and ranks.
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
"""A batch's key for the `StepRouting`. Without it, the batch is taken to be the whole step."""


class RoutingStats(NamedTuple):
    tokens_per_expert: Tensor
    """How many tokens each expert is sent, over all layers."""
    num_targets: int


@dataclass(frozen=True)
class RouterLoss:
    coefficient: float
    experts_per_token: int

    def count_tokens_per_expert(self, router_logits: Sequence[Tensor], token_mask: Tensor) -> Tensor:
        """Counts the tokens that each expert is sent, without the padding."""
        counts = torch.zeros(router_logits[0].shape[-1], dtype=torch.int64, device=token_mask.device)
        for logits in router_logits:
            chosen = logits.softmax(-1).topk(self.experts_per_token).indices
            counts.scatter_add_(0, chosen.flatten(), token_mask.long().repeat_interleave(self.experts_per_token))
        return counts

    def compute_summed_loss(self, router_logits: Sequence[Tensor], token_mask: Tensor, stats: RoutingStats) -> Tensor:
        """Returns this batch's part of the loss, times the step's targets, by which every loss is later divided."""
        probabilities = torch.stack([(each.float().softmax(-1) * token_mask[:, None]).sum(0) for each in router_logits])
        counts = stats.tokens_per_expert.to(probabilities)
        rows = (counts.sum() / self.experts_per_token).clamp(min=1)
        return (probabilities.sum(0) / rows * counts / rows).sum() * (
            len(counts) * self.coefficient * stats.num_targets
        )

    @torch.no_grad()
    def check_matches_model(self, net: PreTrainedModel, name: str) -> None:
        """Refuses a model whose own router loss is another formula."""
        ids = torch.arange(5, 13, device=net.device)
        outputs, is_real = net(input_ids=ids[None], output_router_logits=True), torch.ones_like(ids, dtype=torch.bool)
        logits = outputs.get("router_logits")
        if logits and "aux_loss" in outputs:
            ours = self.compute_summed_loss(
                logits, is_real, RoutingStats(self.count_tokens_per_expert(logits, is_real), 1)
            )
            if torch.isclose(ours, self.coefficient * outputs.aux_loss, rtol=1e-3):
                return
        raise ShardlineError(
            f"{name} has a router loss of a kind that Shardline does not compute. {DISABLE_ROUTER_LOSS_HINT}"
        )
