"""Decodes a micro-batch's media into the arrays that the towers take. It runs in the loader's workers."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import transformers
from PIL import Image

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array, concat_arrays
from workflow_lib.media.decoding import decode_series, to_channels_first
from workflow_lib.media.graphs import Graph, decode_graph
from workflow_lib.media.images import decode_image

_FREQUENCIES = 2.8 / 2.0 ** np.arange(8)
FEATURES_PER_SCALAR = 1 + 2 * len(_FREQUENCIES)
NUM_PATCH_STATS = 4
"""A channel's mean, spread and number, and the patch's place in it."""


class MediaSpan(NamedTuple):
    """A medium, and the tokens that it fills in the flattened input."""

    payload: bytes
    start: int
    num_tokens: int
    time_axis: int


class MediaCollator:
    """Where a micro-batch lacks a modality its tower runs on a stand-in, since sharded ranks must all run it."""

    def __init__(self, tower_configs: Mapping[str, Any]) -> None:
        self._tower_configs = tower_configs

    def collate(self, media: Mapping[str, Sequence[MediaSpan]]) -> Batch:
        batch: Batch = {}
        for modality, prepare in (
            ("image", self._collate_images),
            ("series", self._collate_series),
            ("graph", self._collate_graphs),
        ):
            if modality in self._tower_configs:
                placed = media.get(modality, ())
                arrays = prepare(placed) | {
                    "positions": concat_arrays(each.start + np.arange(each.num_tokens) for each in placed)
                }
                batch |= {f"{modality}_{name}": value for name, value in arrays.items()}
        return batch

    @cached_property
    def _image_processor(self) -> Any:
        shape = self._tower_configs["image"]
        return getattr(transformers, shape["processor_class"]).from_dict(dict(shape["processor"]))

    def _collate_images(self, placed: Sequence[MediaSpan]) -> Batch:
        images = [decode_image(each.payload) for each in placed] or [Image.new("RGB", (64, 64))]
        options: dict[str, Any] = {"input_data_format": "channels_last"}
        if size := self._tower_configs["image"]["size"]:
            images = [image.resize((size, size), Image.Resampling.BICUBIC) for image in images]
            options |= {"do_resize": False, "do_center_crop": False}
        pixels = self._image_processor(images, return_tensors="np", **options)["pixel_values"]
        return {"pixels": np.asarray(pixels, dtype=np.float32), "tokens": placed[0].num_tokens if placed else 1}

    def _collate_series(self, placed: Sequence[MediaSpan]) -> Batch:
        series = [to_channels_first(decode_series(each.payload), each.time_axis) for each in placed] or [
            np.zeros((1, 1))
        ]
        patches = [_patchify(each, self._tower_configs["series"]["patch"]) for each in series]
        return {
            "features": np.concatenate(patches, dtype=np.float32),
            **_pooling_indices(list(map(len, patches)), placed),
        }

    def _collate_graphs(self, placed: Sequence[MediaSpan]) -> Batch:
        graphs = [decode_graph(each.payload) for each in placed] or [Graph(np.zeros((1, 1)), np.zeros((2, 0), int))]
        sizes, width = (
            [len(graph.x) for graph in graphs],
            self._tower_configs["graph"]["features"] * FEATURES_PER_SCALAR,
        )
        features = [_fourier_features(graph.x) for graph in graphs]
        shifted = (graph.edge_index.T + first for graph, first in zip(graphs, np.cumsum(sizes) - sizes, strict=True))
        return {
            "features": np.concatenate(
                [np.pad(x, [(0, 0), (0, width - x.shape[1])]) for x in features], dtype=np.float32
            ),
            "edges": concat_arrays(shifted, 2),
            **_pooling_indices(sizes, placed),
        }


def _patchify(series: Array, patch: int) -> Array:
    """Each channel is standardised, and its patches are told by how much, so that its level is not lost."""
    channels, steps = series.shape
    series = series.astype(np.float64)
    mean, spread = series.mean(axis=1, keepdims=True), series.std(axis=1, keepdims=True)
    count, padding = -(-steps // patch), [(0, 0), (0, -steps % patch)]
    values = np.pad((series - mean) / np.where(spread > 0, spread, 1), padding).reshape(-1, patch)
    is_real = np.pad(np.ones_like(series), padding).reshape(-1, patch)
    facts = np.broadcast_arrays(_symlog(mean), _symlog(spread), np.arange(channels)[:, None], np.arange(count))
    return np.hstack([values, is_real, _fourier_features(np.stack(facts, axis=-1).reshape(-1, NUM_PATCH_STATS))])


def _fourier_features(numbers: Array) -> Array:
    """Sines at several scales suit a category's number and a measurement alike."""
    angles = numbers[..., None] * _FREQUENCIES
    return np.concatenate([_symlog(numbers)[..., None], np.sin(angles), np.cos(angles)], -1).reshape(len(numbers), -1)


def _symlog(numbers: Array) -> Array:
    return np.asarray(np.sign(numbers) * np.log1p(np.abs(numbers)))


def _pooling_indices(sizes: Sequence[int], placed: Sequence[MediaSpan]) -> Batch:
    """Each token is the mean of an equal stretch of its medium's states: which state goes to which token."""
    starts, ends, first = [], [], 0
    for size, tokens in zip(sizes, [each.num_tokens for each in placed] or [1], strict=True):
        starts.append(first + np.arange(tokens) * size // tokens)
        ends.append(first - (-np.arange(1, tokens + 1) * size // tokens))
        first += size
    counts = concat_arrays(ends) - concat_arrays(starts)
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return {"pooled": np.repeat(concat_arrays(starts), counts) + within, "counts": counts}
