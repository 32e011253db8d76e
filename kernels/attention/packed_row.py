"""Where the samples of a packed row lie."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MIN_LENGTH_RATIO = 0.75
"""Of the group's longest sample. Bounds the padding; a row then needs few attention calls, not one a sample."""


@dataclass(frozen=True)
class LengthGroup:
    num_samples: int
    max_length: int
    attn_mask: Tensor | None


class PackedRow:
    """Samples of similar length attend in one padded call, so memory is linear in the row's length."""

    def __init__(self, lengths: Sequence[int], device: torch.device, group_like: "PackedRow | None" = None) -> None:
        """A decoder's row is grouped `like` its encoder's, so that each sample can attend to its source."""
        sizes = np.array(lengths)
        starts = np.cumsum(sizes) - sizes
        self.max_length = int(sizes.max())
        self.groups: list[LengthGroup] = []
        self._lengths = sizes
        self._group_indices: list[NDArray[np.intp]] = (
            group_like._group_indices if group_like else list(_group_by_length(sizes))
        )
        slots, real = [], []
        for members in self._group_indices:
            width = int(sizes[members].max())
            is_real = np.arange(width) < sizes[members, None]
            slots.append((starts[members, None] + np.arange(width) * is_real).ravel())
            real.append(is_real.ravel())
            mask = None if is_real.all() else torch.as_tensor(is_real[:, None, None], device=device)
            self.groups.append(LengthGroup(len(members), width, mask))
        source, kept = np.concatenate(slots), np.flatnonzero(np.concatenate(real))
        self._pad_indices = torch.as_tensor(source, device=device)
        self._unpad_indices = torch.as_tensor(kept[np.argsort(source[kept])], device=device)

    @cached_property
    def cu_seqlens(self) -> Tensor:
        """Where each sample starts, and the last one ends."""
        return torch.as_tensor(
            np.append(0, np.cumsum(self._lengths)), dtype=torch.int32, device=self._pad_indices.device
        )

    def pad_groups(self, states: Tensor) -> list[Tensor]:
        """From (1, heads, tokens, size) to a (samples, heads, width, size) for each group."""
        padded = states.squeeze(0).transpose(0, 1).index_select(0, self._pad_indices)
        parts = padded.split([group.num_samples * group.max_length for group in self.groups])
        return [
            part.unflatten(0, (group.num_samples, group.max_length)).transpose(1, 2)
            for group, part in zip(self.groups, parts, strict=True)
        ]

    def unpad_groups(self, parts: Sequence[Tensor]) -> Tensor:
        """Back to (1, tokens, heads, size), as transformers expects of an attention function."""
        padded = torch.cat([part.transpose(1, 2).flatten(0, 1) for part in parts])
        return padded.index_select(0, self._unpad_indices)[None]


def _group_by_length(sizes: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
    waiting = np.argsort(-sizes, kind="stable")
    while len(waiting):
        members, waiting = np.split(waiting, [(sizes[waiting] >= MIN_LENGTH_RATIO * sizes[waiting[0]]).sum()])
        yield members
