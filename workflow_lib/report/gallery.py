"""Renders thumbnails and captions for a few of a split's images, time series or graphs, for the run's report."""

import base64
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from PIL import Image

from workflow_lib.core.arrays import Array
from workflow_lib.core.media import MediaChat, MediaContent, MediaItem, Modality, RobotStep
from workflow_lib.core.records import format_location
from workflow_lib.media.decoding import decode_series, to_channels_first
from workflow_lib.media.graphs import Graph, decode_graph
from workflow_lib.media.images import decode_image
from workflow_lib.shards.manifest import MANIFEST_FILE, Manifest
from workflow_lib.shards.tars import read_medium, read_records
from workflow_lib.tasks.predictions import read_predictions

NUM_GALLERY_ITEMS = 8
"""The most records of a split that are shown."""
MAX_THUMBNAILS_PER_ITEM = 4
"""The most images, series or graphs of one record that are shown."""
THUMBNAIL_SIZE = 200
"""The longer side of an image's thumbnail, in pixels."""
MAX_CHANNELS, MAX_NODES = 8, 200
"""The most channels of a time series, and the most nodes of a graph, that are drawn."""


class GalleryItem(NamedTuple):
    """Holds what the gallery shows of one record."""

    source: str
    """The record's raw file and line."""
    thumbnails: list[str]
    """PNG images, as data URLs."""
    captions: list[tuple[str, str]]
    """Pairs of a label, such as "user" or "predicted", and its text."""


def iter_gallery_items(shard_dir: Path, predictions: Path | None) -> Iterator[GalleryItem]:
    """Yields items for records that are evenly spaced through a split's first shard, or nothing for a text dataset.

    `predictions` is the file of a run's predictions for that split, or None if there are none, as for training data.
    """
    manifest = Manifest.read(shard_dir / MANIFEST_FILE)
    shard, num_records = shard_dir / manifest.shards[0].name, manifest.shards[0].samples
    chosen = slice(0, num_records, -(-num_records // NUM_GALLERY_ITEMS))
    rows = islice(read_predictions(predictions), chosen.start, chosen.stop, chosen.step) if predictions else iter(())
    for record in read_records(shard_dir, manifest.shards[0], chosen):
        if not isinstance(content := record.content, MediaContent):
            return
        file, media = manifest.sources[record.file_index].name, content.media[:MAX_THUMBNAILS_PER_ITEM]
        thumbnails = [_render_thumbnail(content.modality, item, read_medium(item, shard, file)) for item in media]
        captions = list(_iter_captions(content, next(rows, {})))
        yield GalleryItem(format_location(file, record.line, record.item), thumbnails, captions)


def _iter_captions(content: MediaContent, prediction: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if isinstance(content, RobotStep):
        yield "instruction", content.instruction
        actions = {"action": content.action, "predicted": prediction.get("action")}
        yield from ((name, " ".join(f"{x:.2f}" for x in action)) for name, action in actions.items() if action)
    elif isinstance(content, MediaChat):
        yield from ((message.role, message.text) for message in content.conversation.messages[-2:])
        if "prediction" in prediction:
            yield "predicted", prediction["prediction"]


def _render_thumbnail(modality: Modality, medium: MediaItem, payload: bytes) -> str:
    buffer = io.BytesIO()
    if modality == "image":
        image = decode_image(payload)
        scale = THUMBNAIL_SIZE / max(image.size)
        size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
        image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.LANCZOS).save(buffer, "PNG")
    else:
        figure = Figure(figsize=(2.8, 2.0), dpi=100, layout="constrained")
        if modality == "series":
            channels = to_channels_first(decode_series(payload), medium.time_axis)
            figure.subplots().plot(channels[:MAX_CHANNELS].T, linewidth=1)
        else:
            _draw_graph(figure.subplots(), decode_graph(payload))
        figure.savefig(buffer, format="png", metadata={"Software": None})
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _draw_graph(axes: Any, graph: Graph) -> None:
    """Draws a graph with its nodes coloured by their first feature, which for a molecule is the element."""
    x, edges = graph.x[:MAX_NODES, 0], graph.edge_index.T[graph.edge_index.max(axis=0, initial=0) < MAX_NODES]
    positions = _layout_graph(len(x), edges)
    axes.add_collection(LineCollection(positions[edges], colors="#8893a3", linewidths=1))
    axes.scatter(*positions.T, c=x % 10, cmap="tab10", vmin=-0.5, vmax=9.5, s=36, zorder=2)
    axes.set_aspect("equal", adjustable="datalim")
    axes.set_axis_off()


def _layout_graph(nodes: int, edges: Array) -> Array:
    """Returns 2D node positions by stress majorisation, so that distances on the page follow shortest paths."""
    hops = np.full((nodes, nodes), np.inf)
    hops[edges[:, 0], edges[:, 1]] = hops[edges[:, 1], edges[:, 0]] = 1
    np.fill_diagonal(hops, 0)
    for via in range(nodes):
        hops = np.minimum(hops, hops[:, via, None] + hops[via])
    hops[np.isinf(hops)] = hops[np.isfinite(hops)].max() + 1
    positions = np.random.RandomState(0).normal(size=(nodes, 2))
    for _ in range(300):
        offsets = positions[:, None] - positions
        positions = (offsets * (hops / (np.linalg.norm(offsets, axis=2) + 1e-9))[..., None]).mean(axis=1)
    return positions
