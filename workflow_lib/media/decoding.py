"""Any medium, by its modality."""

from workflow_lib.core.arrays import Array
from workflow_lib.core.media import Modality
from workflow_lib.media.arrays import as_numbers, decode_array
from workflow_lib.media.graphs import decode_graph
from workflow_lib.media.images import inspect_image


def decode_series(payload: bytes) -> Array:
    return as_numbers(decode_array(payload), most_axes=2)


def by_channel(series: Array, time_axis: int) -> Array:
    """As (channels, steps)."""
    return series[None] if series.ndim == 1 else series.T if time_axis == 0 else series


def shape_of(modality: Modality, payload: bytes) -> list[int]:
    """Raises `BadMedium`. Of an image, only the header is read."""
    if modality == "image":
        return inspect_image(payload)[1]
    return list((decode_series(payload) if modality == "series" else decode_graph(payload).x).shape)
