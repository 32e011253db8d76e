"""A linear-chain CRF over the tags, in which a transition that breaks the scheme is impossible."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array, join
from workflow_lib.kernels.crf import log_partition, viterbi
from workflow_lib.tagging.transitions import EDGE
from workflow_lib.tasks.learner import Output
from workflow_lib.tasks.ner.encode import Words
from workflow_lib.tasks.ner.heads.base import Scores
from workflow_lib.tasks.ner.heads.chains import Chains
from workflow_lib.tasks.ner.heads.linear import LinearHead
from workflow_lib.tasks.ner.predictions import Prediction

FORBIDDEN = -1e4
"""As good as minus infinity in fp32, without its undefined gradients."""


class Transitions(nn.Module):
    allowed: Tensor
    operations = (log_partition, viterbi)

    def __init__(self, allowed: Array) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(allowed.shape))
        self.register_buffer("allowed", torch.as_tensor(allowed), persistent=False)

    def forward(self, emissions: Tensor) -> Tensor:
        return self.weight.float().masked_fill(~self.allowed, FORBIDDEN)


class CrfHead(LinearHead):
    def layer(self) -> nn.Module:
        return Transitions(self.allowed)

    def targets(self, samples: Sequence[Words]) -> Batch:
        at_edge = join((np.array([[not words.before, not words.after]]) for words in samples), 2, dtype=bool)
        return super().targets(samples) | {"words": tuple(words.owned for words in samples), "at_edge": at_edge}

    def forward(self, rows: Tensor, batch: Batch, layer: Any) -> Output:
        emissions, transitions = rows.float(), layer(rows)
        losses = negative_log_likelihood(emissions, transitions, batch["labels"], batch["words"], batch["at_edge"])
        return Output(losses.sum(), (emissions.detach(), transitions.detach()))

    def decode(self, records: Sequence[Scores]) -> list[Prediction]:
        chains = Chains([rows for rows, _ in records], np.where(self.allowed, records[0][1], -np.inf))
        return list(map(self.prediction, chains.best_paths(), chains.marginals()))


def negative_log_likelihood(
    emissions: Tensor, transitions: Tensor, tags: Tensor, lengths: Sequence[int], at_edge: Tensor
) -> Tensor:
    """Of each sequence, where all lie back to back with no padding.

    `at_edge` says whether each starts, and ends, its sentence. A window that does not may be cut inside an entity.
    """
    sizes = torch.tensor(lengths, dtype=torch.int64, device=tags.device)
    firsts, owner = sizes.cumsum(0) - sizes, torch.repeat_interleave(sizes, output_size=len(tags))
    emissions = emissions.index_add(0, firsts, at_edge[:, :1] * transitions[EDGE, :EDGE])
    emissions = emissions.index_add(0, firsts + sizes - 1, at_edge[:, 1:] * transitions[:EDGE, EDGE])
    between = transitions[:EDGE, :EDGE]

    steps = between[tags.roll(1), tags].index_fill(0, firsts, 0) + emissions.gather(1, tags[:, None])[:, 0]
    gold = steps.new_zeros(len(sizes)).index_add(0, owner, steps)
    return log_partition(emissions, between, lengths) - gold
