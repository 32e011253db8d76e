"""Where the samples of a packed row lie."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

SHORTEST_IN_GROUP = 0.75
"""Of the group's longest sample. Bounds the padding; a row then needs few attention calls, not one a sample."""


@dataclass(frozen=True)
class Group:
    samples: int
    width: int
    is_real: Tensor | None


class PackedRow:
    """Samples of similar length attend in one padded call, so memory is linear in the row's length."""

    def __init__(self, lengths: Sequence[int], device: torch.device, like: "PackedRow | None" = None) -> None:
        """A decoder's row is grouped `like` its encoder's, so that each sample can attend to its source."""
        sizes = np.array(lengths)
        starts = np.cumsum(sizes) - sizes
        self.longest = int(sizes.max())
        self.groups: list[Group] = []
        self._sizes = sizes
        self._members: list[NDArray[np.intp]] = like._members if like else list(_similar(sizes))
        slots, real = [], []
        for members in self._members:
            width = int(sizes[members].max())
            is_real = np.arange(width) < sizes[members, None]
            slots.append((starts[members, None] + np.arange(width) * is_real).ravel())
            real.append(is_real.ravel())
            mask = None if is_real.all() else torch.as_tensor(is_real[:, None, None], device=device)
            self.groups.append(Group(len(members), width, mask))
        source, kept = np.concatenate(slots), np.flatnonzero(np.concatenate(real))
        self._source = torch.as_tensor(source, device=device)
        self._slot_of_token = torch.as_tensor(kept[np.argsort(source[kept])], device=device)

    @cached_property
    def bounds(self) -> Tensor:
        """Where each sample starts, and the last one ends."""
        return torch.as_tensor(np.append(0, np.cumsum(self._sizes)), dtype=torch.int32, device=self._source.device)

    def spread(self, states: Tensor) -> list[Tensor]:
        """From (1, heads, tokens, size) to a (samples, heads, width, size) for each group."""
        padded = states.squeeze(0).transpose(0, 1).index_select(0, self._source)
        parts = padded.split([group.samples * group.width for group in self.groups])
        return [
            part.unflatten(0, (group.samples, group.width)).transpose(1, 2)
            for group, part in zip(self.groups, parts, strict=True)
        ]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """Back to (1, tokens, heads, size), as transformers expects of an attention function."""
        padded = torch.cat([part.transpose(1, 2).flatten(0, 1) for part in parts])
        return padded.index_select(0, self._slot_of_token)[None]


def _similar(sizes: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
    waiting = np.argsort(-sizes, kind="stable")
    while len(waiting):
        members, waiting = np.split(waiting, [(sizes[waiting] >= SHORTEST_IN_GROUP * sizes[waiting[0]]).sum()])
        yield members
