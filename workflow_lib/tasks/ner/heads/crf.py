"""Defines a linear-chain CRF over the tags, in which a transition that breaks the tag scheme is impossible."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array
from workflow_lib.core.devices import copy_to_device
from workflow_lib.kernels.crf import log_partition, viterbi
from workflow_lib.tagging.transitions import BOUNDARY_INDEX
from workflow_lib.tasks.learner import TaskOutput
from workflow_lib.tasks.ner.encode import SampleWords
from workflow_lib.tasks.ner.heads.base import HeadScores
from workflow_lib.tasks.ner.heads.linear import LinearHead
from workflow_lib.tasks.ner.heads.linear_chain import LinearChainDecoder
from workflow_lib.tasks.ner.predictions import NerPrediction

FORBIDDEN_SCORE = -1e4
"""The score of a forbidden transition. It acts as minus infinity in fp32, but has defined gradients."""


class CrfTransitions(nn.Module):
    """The CRF's learned transition scores. The last row and column stand for a sentence's start and end."""

    allowed: Tensor
    """Whether the tag scheme permits each transition."""
    operations = (log_partition, viterbi)
    """The operations that this module's head calls. Training reads this to choose the fused kernels to enable."""

    def __init__(self, allowed: Array) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(allowed.shape))
        self.register_buffer("allowed", torch.as_tensor(allowed), persistent=False)

    def forward(self, emissions: Tensor) -> Tensor:
        """Returns the transition matrix in fp32, with forbidden transitions masked, whatever the `emissions`."""
        return self.weight.float().masked_fill(~self.allowed, FORBIDDEN_SCORE)


class CrfHead(LinearHead):
    """Predicts a sentence's tags jointly, with the classifier's outputs as the CRF's emissions."""

    def build_module(self) -> nn.Module:
        """Returns new transition scores, all zero."""
        return CrfTransitions(self.transition_mask)

    def collate_targets(self, samples: Sequence[SampleWords]) -> Batch:
        """Returns the words' tag ids as `labels`, and each sample's number of words as `words`.

        `at_edge` says whether each sample starts, and whether it ends, its record, which may be split into several
        samples.
        """
        at_edge = np.array([[not words.num_before, not words.num_after] for words in samples], dtype=bool)
        lengths = tuple(words.num_targets for words in samples)
        return super().collate_targets(samples) | {"words": lengths, "at_edge": at_edge.reshape(-1, 2)}

    def forward(self, word_outputs: Tensor, batch: Batch, module: Any) -> TaskOutput:
        """Returns the summed negative log-likelihood. The scores are the emissions and the transitions."""
        emissions, transitions = word_outputs.float(), module(word_outputs)
        tags = batch["allowed" if "allowed" in batch else "labels"]
        losses = negative_log_likelihood(emissions, transitions, tags, batch["words"], batch["at_edge"])
        return TaskOutput(losses.sum(), (emissions.detach(), transitions.detach()))

    def decode(self, records: Sequence[HeadScores]) -> list[NerPrediction]:
        """Returns the entities of each record's Viterbi path, with confidences from the tags' marginals."""
        transitions = np.where(self.transition_mask, records[0][1], -np.inf)
        decoder = LinearChainDecoder([emissions for emissions, _ in records], transitions)
        return list(map(self.path_to_prediction, decoder.best_paths(), decoder.marginals()))


def negative_log_likelihood(
    emissions: Tensor, transitions: Tensor, tags: Tensor, lengths: Sequence[int], at_edge: Tensor
) -> Tensor:
    """Returns the CRF loss of each sequence. The sequences lie back to back, with no padding.

    `tags` has each word's tag id, or else a mask of the tags that it may have, over whose paths the likelihood sums.
    `at_edge` says whether each sequence starts, and whether it ends, its record. Only there do the start and end
    transitions apply, because a window may be cut inside an entity.
    """
    sizes = copy_to_device(lengths, tags.device, torch.int64)
    firsts, sequence_index = sizes.cumsum(0) - sizes, torch.repeat_interleave(sizes, output_size=len(tags))
    from_start, to_end = transitions[BOUNDARY_INDEX, :BOUNDARY_INDEX], transitions[:BOUNDARY_INDEX, BOUNDARY_INDEX]
    emissions = emissions.index_add(0, firsts, at_edge[:, :1] * from_start)
    emissions = emissions.index_add(0, firsts + sizes - 1, at_edge[:, 1:] * to_end)
    between = transitions[:BOUNDARY_INDEX, :BOUNDARY_INDEX]
    if tags.dtype == torch.bool:
        allowed_paths = log_partition(emissions.masked_fill(~tags, FORBIDDEN_SCORE), between, lengths)
        return log_partition(emissions, between, lengths) - allowed_paths

    steps = between[tags.roll(1), tags].index_fill(0, firsts, 0) + emissions.gather(1, tags[:, None])[:, 0]
    gold = steps.new_zeros(len(sizes)).index_add(0, sequence_index, steps)
    return log_partition(emissions, between, lengths) - gold
