"""Decodes a micro-batch's media into the arrays that the towers take. This runs in the data loader's workers.

A tower is the module that turns images, time series or graphs into token embeddings for a language model.
"""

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
"""How many Fourier features encode one number."""
NUM_PATCH_STATS = 4
"""How many numbers describe a patch (a run of time steps): its channel's mean, std and index, and its position."""


class MediaSpan(NamedTuple):
    """Holds an encoded image, series or graph, and the span of tokens that it fills in the flattened input."""

    payload: bytes
    """The bytes of the item's file, not yet decoded."""
    start: int
    """The position of the item's first token in the micro-batch's flattened input."""
    num_tokens: int
    time_axis: int
    """For a series, 0 if its rows are time steps, and -1 if its columns are. Other media have -1 and ignore it."""


class MediaCollator:
    """Collates media into the towers' inputs. `tower_configs` has the config of each tower, by modality."""

    def __init__(self, tower_configs: Mapping[str, Any]) -> None:
        self._tower_configs = tower_configs

    def collate(self, media: Mapping[str, Sequence[MediaSpan]]) -> Batch:
        """Returns each tower's arguments and token positions, under keys such as `image_pixels` and `image_positions`.

        A tower with no media in this micro-batch gets a dummy input, since sharded ranks must all run every tower.
        """
        batch: Batch = {}
        collators = {"image": self._collate_images, "series": self._collate_series, "graph": self._collate_graphs}
        for modality, collate in collators.items():
            if modality in self._tower_configs:
                spans = media.get(modality, ())
                batch |= {f"{modality}_{name}": value for name, value in collate(spans).items()}
                positions = (span.start + np.arange(span.num_tokens) for span in spans)
                batch[f"{modality}_positions"] = concat_arrays(positions)
        return batch

    @cached_property
    def _image_processor(self) -> Any:
        config = self._tower_configs["image"]
        return getattr(transformers, config["processor_class"]).from_dict(dict(config["processor"]))

    def _collate_images(self, spans: Sequence[MediaSpan]) -> Batch:
        images = [decode_image(span.payload) for span in spans] or [Image.new("RGB", (64, 64))]
        options: dict[str, Any] = {"input_data_format": "channels_last"}
        if size := self._tower_configs["image"]["size"]:
            images = [image.resize((size, size), Image.Resampling.BICUBIC) for image in images]
            options |= {"do_resize": False, "do_center_crop": False}
        pixels = self._image_processor(images, return_tensors="np", **options)["pixel_values"]
        return {"pixels": np.asarray(pixels, dtype=np.float32), "tokens": spans[0].num_tokens if spans else 1}

    def _collate_series(self, spans: Sequence[MediaSpan]) -> Batch:
        arrays = [to_channels_first(decode_series(span.payload), span.time_axis) for span in spans]
        patches = [_patchify(series, self._tower_configs["series"]["patch"]) for series in arrays or [np.zeros((1, 1))]]
        features = np.concatenate(patches, dtype=np.float32)
        return {"features": features, **_pooling_indices(list(map(len, patches)), spans)}

    def _collate_graphs(self, spans: Sequence[MediaSpan]) -> Batch:
        graphs = [decode_graph(span.payload) for span in spans] or [Graph(np.zeros((1, 1)), np.zeros((2, 0), int))]
        sizes = [len(graph.x) for graph in graphs]
        width = self._tower_configs["graph"]["features"] * FEATURES_PER_SCALAR
        nodes = (_fourier_features(graph.x) for graph in graphs)
        features = np.concatenate([np.pad(x, [(0, 0), (0, width - x.shape[1])]) for x in nodes], dtype=np.float32)
        edges = (graph.edge_index.T + first for graph, first in zip(graphs, np.cumsum(sizes) - sizes, strict=True))
        return {"features": features, "edges": concat_arrays(edges, 2), **_pooling_indices(sizes, spans)}


def _patchify(series: Array, patch: int) -> Array:
    """Cuts each standardised channel into patches. Each patch also gets the mean and deviation, so neither is lost."""
    channels, steps = series.shape
    series = series.astype(np.float64)
    mean, std = series.mean(axis=1, keepdims=True), series.std(axis=1, keepdims=True)
    num_patches, padding = -(-steps // patch), [(0, 0), (0, -steps % patch)]
    values = np.pad((series - mean) / np.where(std > 0, std, 1), padding).reshape(-1, patch)
    mask = np.pad(np.ones_like(series), padding).reshape(-1, patch)
    stats = np.broadcast_arrays(_symlog(mean), _symlog(std), np.arange(channels)[:, None], np.arange(num_patches))
    return np.hstack([values, mask, _fourier_features(np.stack(stats, axis=-1).reshape(-1, NUM_PATCH_STATS))])


def _fourier_features(numbers: Array) -> Array:
    """Encodes each number as its symlog and as sines at several scales, to suit categories and measurements alike."""
    angles = numbers[..., None] * _FREQUENCIES
    return np.concatenate([_symlog(numbers)[..., None], np.sin(angles), np.cos(angles)], -1).reshape(len(numbers), -1)


def _symlog(numbers: Array) -> Array:
    return np.asarray(np.sign(numbers) * np.log1p(np.abs(numbers)))


def _pooling_indices(sizes: Sequence[int], spans: Sequence[MediaSpan]) -> Batch:
    """Returns which encoder states are averaged into each token: their indices (`pooled`), and how many (`counts`).

    Each token gets an equal span of the states of its series or graph.
    """
    starts, ends, first = [], [], 0
    for size, tokens in zip(sizes, [span.num_tokens for span in spans] or [1], strict=True):
        starts.append(first + np.arange(tokens) * size // tokens)
        ends.append(first - (-np.arange(1, tokens + 1) * size // tokens))
        first += size
    counts = concat_arrays(ends) - concat_arrays(starts)
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return {"pooled": np.repeat(concat_arrays(starts), counts) + within, "counts": counts}
