"""Describes where the samples of a packed row lie, and pads groups of them for attention.

A packed row holds the tokens of several samples end to end, with no padding.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workflow_lib.core.devices import copy_to_device

MIN_LENGTH_RATIO = 0.75
"""The least ratio of a sample's length to the longest in its group. It bounds padding while keeping groups few."""


@dataclass(frozen=True)
class LengthGroup:
    """Describes samples of similar length, which are padded to `max_length` and share one attention call."""

    num_samples: int
    max_length: int
    attn_mask: Tensor | None
    """A (samples, 1, 1, max_length) mask that is False for padding, or None if there is no padding."""


class _GroupLayout(NamedTuple):
    groups: list[LengthGroup]
    pad_indices: Tensor | None
    """For each slot of the padded groups, the row's token that fills it. None if the groups are slices of the row."""
    unpad_indices: Tensor | None
    """For each token of the row, its slot in the padded groups. None in the same case."""


class PackedRow:
    """Holds the bounds of a packed row's samples, and groups the samples by length.

    Attention runs on one padded group at a time, so its memory is linear in the row's length.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        device: torch.device,
        group_like: "PackedRow | None" = None,
        max_length: int | None = None,
    ) -> None:
        """A decoder's row takes its groups from the encoder's, `group_like`, so each sample attends to its source."""
        self._lengths, self._device, self._group_like = np.array(lengths), device, group_like
        self._chunked: dict[int, PackedRow] = {}
        self.max_length = max_length or int(self._lengths.max())
        """The number of tokens in the longest sample, or a given bound on that number."""
        self.host_cu_seqlens = torch.from_numpy(np.append(0, self._lengths.cumsum()).astype(np.int32))
        """The position at which each sample starts, and then the row's length."""
        self.cu_seqlens = copy_to_device(self.host_cu_seqlens.clone(), device)
        """The same on the device, as flash attention takes them."""
        for bounds in (self.host_cu_seqlens, self.cu_seqlens):  # so that the number of samples compiles no new graph
            torch._dynamo.maybe_mark_dynamic(bounds, 0)

    @property
    def groups(self) -> list[LengthGroup]:
        """The groups of samples, in the order in which `pad_groups` returns them."""
        return self._layout.groups

    @cached_property
    def positions(self) -> Tensor:
        """The position of each of the row's tokens within its own sample."""
        starts = np.cumsum(self._lengths) - self._lengths
        return copy_to_device(np.arange(self._lengths.sum()) - starts.repeat(self._lengths), self._device)

    @cached_property
    def _members(self) -> list[NDArray[np.intp]]:
        if self._group_like:
            return self._group_like._members
        if self._device.type == "cpu" and torch.is_inference_mode_enabled():  # there, a call costs less than a copy
            return np.split(np.arange(len(self._lengths)), np.flatnonzero(np.diff(self._lengths)) + 1)
        return list(_group_by_length(self._lengths))

    @cached_property
    def _layout(self) -> _GroupLayout:
        """It is built on demand, since flash attention needs no groups."""
        sizes, starts = self._lengths, np.cumsum(self._lengths) - self._lengths
        groups, indices, token_masks = [], [], []
        for members in self._members:
            width = int(sizes[members].max())
            is_token = np.arange(width) < sizes[members, None]
            indices.append((starts[members, None] + np.arange(width) * is_token).ravel())
            token_masks.append(is_token.ravel())
            mask = None if is_token.all() else copy_to_device(is_token[:, None, None], self._device)
            groups.append(LengthGroup(len(members), width, mask))
        pad_indices, token_slots = np.concatenate(indices), np.flatnonzero(np.concatenate(token_masks))
        if torch.is_inference_mode_enabled() and np.array_equal(pad_indices, np.arange(sizes.sum())):
            return _GroupLayout(groups, None, None)
        unpad_indices = token_slots[np.argsort(pad_indices[token_slots])]
        return _GroupLayout(
            groups, copy_to_device(pad_indices, self._device), copy_to_device(unpad_indices, self._device)
        )

    def split_samples(self, chunk_size: int) -> "PackedRow":
        """Returns the row in which every `chunk_size` tokens of a sample count as a sample, for chunked attention."""
        if self.max_length <= chunk_size:
            return self
        if chunk_size not in self._chunked:
            sizes = [min(chunk_size, rest) for size in self._lengths.tolist() for rest in range(size, 0, -chunk_size)]
            self._chunked[chunk_size] = PackedRow(sizes, self._device)
        return self._chunked[chunk_size]

    def to(self, device: torch.device, non_blocking: bool = False) -> "PackedRow":
        """Returns the same row for another device. accelerate calls this for a layer that is on another GPU."""
        return PackedRow(self._lengths.tolist(), device, group_like=self)

    def pad_groups(self, states: Tensor) -> list[Tensor]:
        """Splits (1, heads, tokens, size) into a padded (samples, heads, max_length, size) for each group."""
        padded = _select_rows(states.squeeze(0).transpose(0, 1), self._layout.pad_indices)
        shapes = [(group.num_samples, group.max_length) for group in self.groups]
        parts = padded.split([samples * length for samples, length in shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for shape, part in zip(shapes, parts, strict=True)]

    def unpad_groups(self, parts: Sequence[Tensor]) -> Tensor:
        """Joins the groups' outputs into (1, tokens, heads, size), as transformers expects of attention."""
        padded = torch.cat([part.transpose(1, 2).flatten(0, 1) for part in parts])
        return _select_rows(padded, self._layout.unpad_indices)[None]


def _select_rows(states: Tensor, indices: Tensor | None) -> Tensor:
    return states if indices is None else states.index_select(0, indices)


def _group_by_length(sizes: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
    rest = np.argsort(-sizes, kind="stable")
    while len(rest):
        members, rest = np.split(rest, [(sizes[rest] >= MIN_LENGTH_RATIO * sizes[rest[0]]).sum()])
        yield members
