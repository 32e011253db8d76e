"""A linear-chain CRF's forward algorithm and Viterbi, over sequences that lie back to back.

`emissions` is (words, tags) and `between` is (from, to), both in logarithms. No sequence is empty.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workflow_lib.kernels.operation import KernelOp, Workload

MIN_LOG_SCORE = -300.0
"""The least that a score counts for, against the best beside it. A product of two such still fits in float64."""


class _TimeMajorIndex:
    """The words in the order that a recursion takes them: every sequence's first, longest first, and so on."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        sizes = np.array(lengths, dtype=np.int64)
        order = np.argsort(-sizes, kind="stable")
        running = sizes[order] > np.arange(sizes.max(initial=1))[:, None]
        positions, places = running.nonzero()
        owners, ends = order[places], np.cumsum(sizes)
        self.batch_sizes: list[int] = running.sum(axis=1).tolist()
        self.sequence_ids = torch.as_tensor(owners, device=device)
        self.forward_indices = torch.as_tensor((ends - sizes)[owners] + positions, device=device)
        self.backward_indices = torch.as_tensor(ends[owners] - 1 - positions, device=device)


class _Lattice:
    """The recursions from both ends at once, as products of probabilities, which are far cheaper than logsumexp."""

    def __init__(self, emissions: Tensor, between: Tensor, lengths: Sequence[int]) -> None:
        walk = _TimeMajorIndex(lengths, emissions.device)
        emissions, between = emissions.double(), between.double()
        tops, top = emissions.amax(1, keepdim=True), between.max()
        self._emission_probs, self._transition_probs = (
            (emissions - tops).clamp_(min=MIN_LOG_SCORE).exp_(),
            (between - top).clamp_(min=MIN_LOG_SCORE).exp_(),
        )

        paths = self._emission_probs[torch.stack([walk.forward_indices, walk.backward_indices])]
        totals, moves = (
            paths.new_empty(2, len(emissions), 1),
            torch.stack([self._transition_probs, self._transition_probs.T]),
        )
        previous = None
        for current, total in zip(paths.split(walk.batch_sizes, 1), totals.split(walk.batch_sizes, 1), strict=True):
            if previous is not None:
                current *= previous.narrow(1, 0, current.shape[1]).bmm(moves)
            previous = current.div_(torch.sum(current, 2, keepdim=True, out=total))

        self._alphas = torch.empty_like(emissions).index_copy_(0, walk.forward_indices, paths[0])
        self._betas = torch.empty_like(emissions).index_copy_(0, walk.backward_indices, paths[1])
        self._first_indices = walk.forward_indices[: len(lengths)]
        gains = (totals[0].log() + tops[walk.forward_indices])[:, 0] + top
        self.log_partition = gains.new_zeros(len(lengths)).index_add_(0, walk.sequence_ids, gains) - top
        self.sequence_ids = torch.empty_like(walk.sequence_ids).index_copy_(0, walk.forward_indices, walk.sequence_ids)

    def marginals(self) -> Tensor:
        joint = self._alphas / self._emission_probs * self._betas
        return joint / joint.sum(1, keepdim=True)

    def expected_transitions(self, weights: Tensor) -> Tensor:
        """Summed over the words, each with its weight."""
        before = self._alphas.roll(1, 0)
        totals = (before @ self._transition_probs * self._betas).sum(1, keepdim=True)
        return (
            (before * (weights / totals).index_fill_(0, self._first_indices, 0)).T
            @ self._betas
            * self._transition_probs
        )


class _LogPartition(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, emissions: Tensor, between: Tensor, lengths: Sequence[int]) -> Tensor:
        context.lattice = lattice = _Lattice(emissions, between, lengths)
        return lattice.log_partition.to(emissions.dtype, copy=True)

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        lattice = context.lattice
        weights = incoming[lattice.sequence_ids, None]
        return lattice.marginals() * weights, lattice.expected_transitions(weights), None


def log_partition_reference(emissions: Tensor, transitions: Tensor, lengths: Sequence[int]) -> Tensor:
    """For each sequence, the logarithm of the summed weight of all its paths."""
    found: Tensor = _LogPartition.apply(emissions, transitions, lengths)  # type: ignore[no-untyped-call]
    return found


def compute_marginals(emissions: Tensor, transitions: Tensor, lengths: Sequence[int]) -> Tensor:
    """The probability of each tag at each word, over all paths."""
    return _Lattice(emissions, transitions, lengths).marginals()


@torch.no_grad()
def viterbi_reference(emissions: Tensor, transitions: Tensor, lengths: Sequence[int]) -> Tensor:
    """Each word's tag on its sequence's best path. Of equal paths, the one with the lower tags, from the end."""
    walk, into = _TimeMajorIndex(lengths, emissions.device), transitions.T.contiguous()
    best, *later = emissions[walk.forward_indices].unsqueeze(1).split(walk.batch_sizes)
    came_from = []
    for step in later:
        running = best[: len(step)]
        scores, pointers = (running + into).max(2)
        torch.add(scores.unsqueeze(1), step, out=running)
        came_from.append(pointers)
    tags, path = best.argmax(2), []
    for pointers in reversed(came_from):
        running = tags[: len(pointers)]
        path.append(running.clone())
        running.copy_(pointers.gather(1, running))
    return torch.empty_like(walk.forward_indices).index_copy_(
        0, walk.forward_indices, torch.cat([tags, *reversed(path)])[:, 0]
    )


def _example_inputs(work: Workload) -> tuple[Any, ...]:
    """In 64ths, which add up exactly, so that rounding cannot choose another path."""
    lengths = work.lengths
    emissions, between = (
        work.randn(rows, work.num_tags, dtype=torch.float32) for rows in (sum(lengths), work.num_tags)
    )
    return (emissions * 64).round() / 64, (between * 64).round() / 64, lengths


log_partition = KernelOp("crf", log_partition_reference, f"{__name__}.fused:log_partition", _example_inputs)
viterbi = KernelOp("viterbi", viterbi_reference, f"{__name__}.fused:viterbi", _example_inputs)
