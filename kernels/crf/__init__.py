"""A linear-chain CRF's forward algorithm and Viterbi, over sequences that lie back to back.

`emissions` is (words, tags) and `between` is (from, to), both in logarithms. No sequence is empty.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workflow_lib.kernels.operation import Operation, Workload

FLOOR = -300.0
"""The least that a score counts for, against the best beside it. A product of two such still fits in float64."""


class _ByPosition:
    """The words in the order that a recursion takes them: every sequence's first, longest first, and so on."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        sizes = np.array(lengths, dtype=np.int64)
        order = np.argsort(-sizes, kind="stable")
        running = sizes[order] > np.arange(sizes.max(initial=1))[:, None]
        positions, places = running.nonzero()
        owners, ends = order[places], np.cumsum(sizes)
        self.counts: list[int] = running.sum(axis=1).tolist()
        self.owners = torch.as_tensor(owners, device=device)
        self.words = torch.as_tensor((ends - sizes)[owners] + positions, device=device)
        self.from_the_end = torch.as_tensor(ends[owners] - 1 - positions, device=device)


class _Lattice:
    """The recursions from both ends at once, as products of probabilities, which are far cheaper than logsumexp."""

    def __init__(self, emissions: Tensor, between: Tensor, lengths: Sequence[int]) -> None:
        walk = _ByPosition(lengths, emissions.device)
        emissions, between = emissions.double(), between.double()
        tops, top = emissions.amax(1, keepdim=True), between.max()
        self._chances, self._moves = (
            (emissions - tops).clamp_(min=FLOOR).exp_(),
            (between - top).clamp_(min=FLOOR).exp_(),
        )

        paths = self._chances[torch.stack([walk.words, walk.from_the_end])]
        totals, moves = paths.new_empty(2, len(emissions), 1), torch.stack([self._moves, self._moves.T])
        previous = None
        for current, total in zip(paths.split(walk.counts, 1), totals.split(walk.counts, 1), strict=True):
            if previous is not None:
                current *= previous.narrow(1, 0, current.shape[1]).bmm(moves)
            previous = current.div_(torch.sum(current, 2, keepdim=True, out=total))

        self._up_to = torch.empty_like(emissions).index_copy_(0, walk.words, paths[0])
        self._onwards = torch.empty_like(emissions).index_copy_(0, walk.from_the_end, paths[1])
        self._firsts = walk.words[: len(lengths)]
        gains = (totals[0].log() + tops[walk.words])[:, 0] + top
        self.log_partition = gains.new_zeros(len(lengths)).index_add_(0, walk.owners, gains) - top
        self.owners = torch.empty_like(walk.owners).index_copy_(0, walk.words, walk.owners)

    def marginals(self) -> Tensor:
        joint = self._up_to / self._chances * self._onwards
        return joint / joint.sum(1, keepdim=True)

    def expected_moves(self, weights: Tensor) -> Tensor:
        """Summed over the words, each with its weight."""
        before = self._up_to.roll(1, 0)
        totals = (before @ self._moves * self._onwards).sum(1, keepdim=True)
        return (before * (weights / totals).index_fill_(0, self._firsts, 0)).T @ self._onwards * self._moves


class _LogPartition(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, emissions: Tensor, between: Tensor, lengths: Sequence[int]) -> Tensor:
        context.lattice = lattice = _Lattice(emissions, between, lengths)
        return lattice.log_partition.to(emissions.dtype, copy=True)

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        lattice = context.lattice
        weights = incoming[lattice.owners, None]
        return lattice.marginals() * weights, lattice.expected_moves(weights), None


def log_partition_reference(emissions: Tensor, between: Tensor, lengths: Sequence[int]) -> Tensor:
    """For each sequence, the logarithm of the summed weight of all its paths."""
    found: Tensor = _LogPartition.apply(emissions, between, lengths)  # type: ignore[no-untyped-call]
    return found


def marginals(emissions: Tensor, between: Tensor, lengths: Sequence[int]) -> Tensor:
    """The probability of each tag at each word, over all paths."""
    return _Lattice(emissions, between, lengths).marginals()


@torch.no_grad()
def viterbi_reference(emissions: Tensor, between: Tensor, lengths: Sequence[int]) -> Tensor:
    """Each word's tag on its sequence's best path. Of equal paths, the one with the lower tags, from the end."""
    walk, into = _ByPosition(lengths, emissions.device), between.T.contiguous()
    best, *later = emissions[walk.words].unsqueeze(1).split(walk.counts)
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
    return torch.empty_like(walk.words).index_copy_(0, walk.words, torch.cat([tags, *reversed(path)])[:, 0])


def _example(work: Workload) -> tuple[Any, ...]:
    """In 64ths, which add up exactly, so that rounding cannot choose another path."""
    lengths = work.lengths
    emissions, between = (work.noise(rows, work.tags, dtype=torch.float32) for rows in (sum(lengths), work.tags))
    return (emissions * 64).round() / 64, (between * 64).round() / 64, lengths


log_partition = Operation("crf", log_partition_reference, f"{__name__}.fused:log_partition", _example)
viterbi = Operation("viterbi", viterbi_reference, f"{__name__}.fused:viterbi", _example)
