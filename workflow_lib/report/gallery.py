"""A few of a split's records with media, as pictures."""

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
THUMBNAIL_SIZE = 200
MAX_CHANNELS, MAX_NODES = 8, 200


class GalleryItem(NamedTuple):
    source: str
    thumbnails: list[str]
    """As data URLs."""
    captions: list[tuple[str, str]]


def iter_gallery_items(shard_dir: Path, predictions: Path | None) -> Iterator[GalleryItem]:
    """Evenly spaced through the first shard. None for text."""
    manifest = Manifest.read(shard_dir / MANIFEST_FILE)
    first = manifest.shards[0]
    chosen = slice(0, first.samples, -(-first.samples // NUM_GALLERY_ITEMS))
    rows = islice(read_predictions(predictions), chosen.start, chosen.stop, chosen.step) if predictions else iter(())
    for record in read_records(shard_dir / first.name, chosen):
        if not isinstance(content := record.content, MediaContent):
            return
        raw = manifest.sources[record.file_index].name
        pictures = [
            _render_thumbnail(content.modality, each, read_medium(each, shard_dir / first.name, raw))
            for each in content.media
        ]
        yield GalleryItem(
            format_location(raw, record.line, record.item), pictures[:4], list(_iter_captions(content, next(rows, {})))
        )


def _iter_captions(content: MediaContent, prediction: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if isinstance(content, RobotStep):
        yield "instruction", content.instruction
        for name, action in (("action", content.action), ("predicted", prediction.get("action"))):
            yield from [(name, " ".join(f"{value:.2f}" for value in action))] if action else []
    elif isinstance(content, MediaChat):
        yield from ((message.role, message.text) for message in content.conversation.messages[-2:])
        yield from [("predicted", prediction["prediction"])] if "prediction" in prediction else []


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
            figure.subplots().plot(
                to_channels_first(decode_series(payload), medium.time_axis)[:MAX_CHANNELS].T, linewidth=1
            )
        else:
            _draw_graph(figure.subplots(), decode_graph(payload))
        figure.savefig(buffer, format="png", metadata={"Software": None})
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _draw_graph(axes: Any, graph: Graph) -> None:
    """Nodes are coloured by their first feature, which for a molecule is the element."""
    x, edges = graph.x[:MAX_NODES, 0], graph.edge_index.T[graph.edge_index.max(axis=0, initial=0) < MAX_NODES]
    places = _layout_graph(len(x), edges)
    axes.add_collection(LineCollection(places[edges], colors="#8893a3", linewidths=1))
    axes.scatter(*places.T, c=x % 10, cmap="tab10", vmin=-0.5, vmax=9.5, s=36, zorder=2)
    axes.set_aspect("equal", adjustable="datalim")
    axes.set_axis_off()


def _layout_graph(nodes: int, edges: Array) -> Array:
    """Stress majorisation: distances on the page follow those along the edges."""
    hops = np.full((nodes, nodes), np.inf)
    hops[edges[:, 0], edges[:, 1]] = hops[edges[:, 1], edges[:, 0]] = 1
    np.fill_diagonal(hops, 0)
    for via in range(nodes):
        hops = np.minimum(hops, hops[:, via, None] + hops[via])
    hops[np.isinf(hops)] = hops[np.isfinite(hops)].max() + 1
    places = np.random.RandomState(0).normal(size=(nodes, 2))
    for _ in range(300):
        apart = places[:, None] - places
        places = (apart * (hops / (np.linalg.norm(apart, axis=2) + 1e-9))[..., None]).mean(axis=1)
    return places
