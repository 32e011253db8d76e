"""A linear-chain CRF over the tags, in which a transition that breaks the scheme is impossible."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array, concat_arrays
from workflow_lib.kernels.crf import log_partition, viterbi
from workflow_lib.tagging.transitions import BOUNDARY_INDEX
from workflow_lib.tasks.learner import TaskOutput
from workflow_lib.tasks.ner.encode import SampleWords
from workflow_lib.tasks.ner.heads.base import HeadScores
from workflow_lib.tasks.ner.heads.linear import LinearHead
from workflow_lib.tasks.ner.heads.linear_chain import LinearChainDecoder
from workflow_lib.tasks.ner.predictions import NerPrediction

FORBIDDEN_SCORE = -1e4
"""As good as minus infinity in fp32, without its undefined gradients."""


class CrfTransitions(nn.Module):
    allowed: Tensor
    operations = (log_partition, viterbi)

    def __init__(self, allowed: Array) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(allowed.shape))
        self.register_buffer("allowed", torch.as_tensor(allowed), persistent=False)

    def forward(self, emissions: Tensor) -> Tensor:
        return self.weight.float().masked_fill(~self.allowed, FORBIDDEN_SCORE)


class CrfHead(LinearHead):
    def build_module(self) -> nn.Module:
        return CrfTransitions(self.transition_mask)

    def collate_targets(self, samples: Sequence[SampleWords]) -> Batch:
        at_edge = concat_arrays(
            (np.array([[not words.num_before, not words.num_after]]) for words in samples), 2, dtype=bool
        )
        return super().collate_targets(samples) | {
            "words": tuple(words.num_targets for words in samples),
            "at_edge": at_edge,
        }

    def forward(self, word_outputs: Tensor, batch: Batch, module: Any) -> TaskOutput:
        emissions, transitions = word_outputs.float(), module(word_outputs)
        losses = negative_log_likelihood(emissions, transitions, batch["labels"], batch["words"], batch["at_edge"])
        return TaskOutput(losses.sum(), (emissions.detach(), transitions.detach()))

    def decode(self, records: Sequence[HeadScores]) -> list[NerPrediction]:
        chains = LinearChainDecoder(
            [rows for rows, _ in records], np.where(self.transition_mask, records[0][1], -np.inf)
        )
        return list(map(self.path_to_prediction, chains.best_paths(), chains.marginals()))


def negative_log_likelihood(
    emissions: Tensor, transitions: Tensor, tags: Tensor, lengths: Sequence[int], at_edge: Tensor
) -> Tensor:
    """Of each sequence, where all lie back to back with no padding.

    `at_edge` says whether each starts, and ends, its sentence. A window that does not may be cut inside an entity.
    """
    sizes = torch.tensor(lengths, dtype=torch.int64, device=tags.device)
    firsts, owner = sizes.cumsum(0) - sizes, torch.repeat_interleave(sizes, output_size=len(tags))
    emissions = emissions.index_add(0, firsts, at_edge[:, :1] * transitions[BOUNDARY_INDEX, :BOUNDARY_INDEX])
    emissions = emissions.index_add(
        0, firsts + sizes - 1, at_edge[:, 1:] * transitions[:BOUNDARY_INDEX, BOUNDARY_INDEX]
    )
    between = transitions[:BOUNDARY_INDEX, :BOUNDARY_INDEX]

    steps = between[tags.roll(1), tags].index_fill(0, firsts, 0) + emissions.gather(1, tags[:, None])[:, 0]
    gold = steps.new_zeros(len(sizes)).index_add(0, owner, steps)
    return log_partition(emissions, between, lengths) - gold
