"""Any medium, by its modality."""

from workflow_lib.core.arrays import Array
from workflow_lib.core.media import Modality
from workflow_lib.media.arrays import decode_array, to_float32_array
from workflow_lib.media.graphs import decode_graph
from workflow_lib.media.images import read_image_header


def decode_series(payload: bytes) -> Array:
    return to_float32_array(decode_array(payload), max_ndim=2)


def to_channels_first(series: Array, time_axis: int) -> Array:
    """As (channels, steps)."""
    return series[None] if series.ndim == 1 else series.T if time_axis == 0 else series


def read_media_shape(modality: Modality, payload: bytes) -> list[int]:
    """Raises `BadMedium`. Of an image, only the header is read."""
    if modality == "image":
        return read_image_header(payload)[1]
    return list((decode_series(payload) if modality == "series" else decode_graph(payload).x).shape)
