"""Computes a linear-chain CRF's forward algorithm and Viterbi path, for sequences that are concatenated.

`emissions` is (words, tags) and `transitions` is (from tag, to tag), both as log scores. `lengths` has the number of
words in each sequence, which must not be 0.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workflow_lib.core.devices import copy_to_device
from workflow_lib.kernels.operation import KernelOp, Workload

MIN_LOG_SCORE = -300.0
"""The reference's floor on an emission relative to its word's best, and on a transition relative to the best of all.

Lower scores, minus infinity included, are raised to it in the log partition and the marginals, but not in Viterbi. The
product of two such probabilities still fits in float64.
"""


class _TimeMajorIndex:
    """Orders the words as torch's `PackedSequence` does: every sequence's first word, longest first, and so on."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        sizes = np.array(lengths, dtype=np.int64)
        order = np.argsort(-sizes, kind="stable")
        running = sizes[order] > np.arange(sizes.max(initial=1))[:, None]
        positions, ranks = running.nonzero()
        sequences, ends = order[ranks], np.cumsum(sizes)
        self.batch_sizes: list[int] = running.sum(axis=1).tolist()
        indices = np.stack([sequences, (ends - sizes)[sequences] + positions, ends[sequences] - 1 - positions])
        self.sequence_ids, self.forward_indices, self.backward_indices = copy_to_device(indices, device)


class _Lattice:
    """Runs the forward and backward recursions at once, on probabilities, which is far cheaper than logsumexp."""

    def __init__(self, emissions: Tensor, transitions: Tensor, lengths: Sequence[int]) -> None:
        index = _TimeMajorIndex(lengths, emissions.device)
        emissions, transitions = emissions.double(), transitions.double()
        max_emissions, max_transition = emissions.amax(1, keepdim=True), transitions.max()
        self._emission_probs = (emissions - max_emissions).clamp_(min=MIN_LOG_SCORE).exp_()
        self._transition_probs = (transitions - max_transition).clamp_(min=MIN_LOG_SCORE).exp_()

        paths = self._emission_probs[torch.stack([index.forward_indices, index.backward_indices])]
        both_ways = torch.stack([self._transition_probs, self._transition_probs.T])
        totals = paths.new_empty(2, len(emissions), 1)
        previous = None
        for current, total in zip(paths.split(index.batch_sizes, 1), totals.split(index.batch_sizes, 1), strict=True):
            if previous is not None:
                current *= previous.narrow(1, 0, current.shape[1]).bmm(both_ways)
            previous = current.div_(torch.sum(current, 2, keepdim=True, out=total))

        forward, sequence_ids = index.forward_indices, index.sequence_ids
        self._alphas = torch.empty_like(emissions).index_copy_(0, forward, paths[0])
        self._betas = torch.empty_like(emissions).index_copy_(0, index.backward_indices, paths[1])
        self._first_indices = forward[: len(lengths)]
        terms = (totals[0].log() + max_emissions[forward])[:, 0] + max_transition
        self.log_partition = terms.new_zeros(len(lengths)).index_add_(0, sequence_ids, terms) - max_transition
        self.sequence_ids = torch.empty_like(sequence_ids).index_copy_(0, forward, sequence_ids)

    def marginals(self) -> Tensor:
        """Returns the probability of each tag at each word, as (words, tags)."""
        joint = self._alphas / self._emission_probs * self._betas
        return joint / joint.sum(1, keepdim=True)

    def expected_transitions(self, weights: Tensor) -> Tensor:
        """Returns each transition's probability, summed over the words with a weight for each word."""
        before = self._alphas.roll(1, 0)
        totals = (before @ self._transition_probs * self._betas).sum(1, keepdim=True)
        weighted = before * (weights / totals).index_fill_(0, self._first_indices, 0)
        return weighted.T @ self._betas * self._transition_probs


class _LogPartition(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, emissions: Tensor, transitions: Tensor, lengths: Sequence[int]) -> Tensor:
        """Returns each sequence's logsumexp over all tag paths, and keeps the lattice for `backward`."""
        ctx.lattice = lattice = _Lattice(emissions, transitions, lengths)
        return lattice.log_partition.to(emissions.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Returns the gradients of the emissions and transitions, which are their weighted expected counts."""
        lattice = ctx.lattice
        weights = grad_output[lattice.sequence_ids, None]
        return lattice.marginals() * weights, lattice.expected_transitions(weights), None


def log_partition_reference(emissions: Tensor, transitions: Tensor, lengths: Sequence[int]) -> Tensor:
    """Returns, for each sequence, the logsumexp of the scores of all its tag paths. It is differentiable."""
    return _LogPartition.apply(emissions, transitions, lengths)  # type: ignore[no-any-return, no-untyped-call]


def compute_marginals(emissions: Tensor, transitions: Tensor, lengths: Sequence[int]) -> Tensor:
    """Returns the probability of each tag at each word, over all paths."""
    return _Lattice(emissions, transitions, lengths).marginals()


@torch.no_grad()
def viterbi_reference(emissions: Tensor, transitions: Tensor, lengths: Sequence[int]) -> Tensor:
    """Returns each word's tag on its sequence's best path. Ties go to the lower tag, starting from the last word."""
    index, transposed = _TimeMajorIndex(lengths, emissions.device), transitions.T.contiguous()
    best, *later = emissions[index.forward_indices].unsqueeze(1).split(index.batch_sizes)
    backpointers = []
    for step in later:
        running = best[: len(step)]
        scores, pointers = (running + transposed).max(2)
        torch.add(scores.unsqueeze(1), step, out=running)
        backpointers.append(pointers)
    tags, path = best.argmax(2), []
    for pointers in reversed(backpointers):
        running = tags[: len(pointers)]
        path.append(running.clone())
        running.copy_(pointers.gather(1, running))
    time_major = torch.cat([tags, *reversed(path)])[:, 0]
    return torch.empty_like(index.forward_indices).index_copy_(0, index.forward_indices, time_major)


def _example_inputs(work: Workload) -> tuple[Any, ...]:
    """Returns scores in multiples of 1/64, which add up exactly, so that rounding cannot choose another path."""
    lengths, tags = work.lengths, work.num_tags
    emissions, transitions = (work.randn(rows, tags, dtype=torch.float32) for rows in (sum(lengths), tags))
    return (emissions * 64).round() / 64, (transitions * 64).round() / 64, lengths


log_partition = KernelOp("crf", log_partition_reference, f"{__name__}.fused:log_partition", _example_inputs)
"""The operation to call as `log_partition_reference` is called. It runs a Triton kernel once that is enabled."""
viterbi = KernelOp("viterbi", viterbi_reference, f"{__name__}.fused:viterbi", _example_inputs)
"""The operation to call as `viterbi_reference` is called. It runs a Triton kernel once that is enabled."""
