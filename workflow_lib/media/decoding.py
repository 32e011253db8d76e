"""Decodes time series, and reads the shape of an image, series or graph."""

from workflow_lib.core.arrays import Array
from workflow_lib.core.media import Modality
from workflow_lib.media.arrays import decode_array, to_float32_array
from workflow_lib.media.graphs import decode_graph
from workflow_lib.media.images import read_image_header


def decode_series(payload: bytes) -> Array:
    """Decodes `.npy` bytes to a finite float32 array of one or two axes. Raises `InvalidMediaError` otherwise."""
    return to_float32_array(decode_array(payload), max_ndim=2)


def to_channels_first(series: Array, time_axis: int) -> Array:
    """Returns a series with the shape (channels, steps). A 1-D series becomes one channel.

    A 2-D series is transposed if `time_axis` is 0, and is returned as it is for any other value.
    """
    return series[None] if series.ndim == 1 else series.T if time_axis == 0 else series


def read_media_shape(modality: Modality, payload: bytes) -> list[int]:
    """Returns an image's height and width, a series' shape, or a graph's numbers of nodes and features.

    Raises `InvalidMediaError` for an invalid payload. Only the header of an image is read.
    """
    if modality == "image":
        return read_image_header(payload)[1]
    return list((decode_series(payload) if modality == "series" else decode_graph(payload).x).shape)
