"""Parses and checks arrays of numbers, such as series, poses and actions, and stores them as `.npy`."""

import io
import re
from contextlib import suppress
from typing import Any

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.limits import parse_json
from workflow_lib.media import InvalidMediaError


def to_float32_array(value: Any, max_ndim: int) -> Array:
    """Converts nested lists, an array, or a table's cell such as `[1, 2]` or `1 2` to a float32 array.

    Raises `InvalidMediaError` if the array is empty, ragged, not finite, or has more than `max_ndim` axes, or if
    rounding to float32 makes all its values equal.
    """
    value = _parse_cell(value) if isinstance(value, str) else value
    try:
        array = np.asarray(value)
    except ValueError:
        raise InvalidMediaError("has rows of unequal length") from None
    if array.dtype.kind not in "biuf":
        culprit = next((repr(item)[:40] for item in array.ravel().tolist() if not _is_number(item)), "text")
        raise InvalidMediaError(f"holds {'a gap' if culprit == 'None' else culprit}, where a number belongs")
    if not array.size:
        raise InvalidMediaError("is empty")
    if not 1 <= array.ndim <= max_ndim:
        expected = "a list of numbers, or of lists" if max_ndim > 1 else "a list of numbers"
        raise InvalidMediaError(f"has the shape {array.shape}, but must be {expected}")
    with np.errstate(over="ignore"):
        numbers = array.astype(np.float32)
    if len(bad := np.argwhere(~np.isfinite(numbers))):
        raise InvalidMediaError(f"has {array[tuple(bad[0])]} at {bad[0].tolist()}, which is not a finite float32")
    if array.size > 2 and array.min() != array.max() and numbers.min() == numbers.max():
        raise InvalidMediaError("has values that become all the same in float32, as times do; subtract the first value")
    return numbers


def encode_array(array: Array) -> bytes:
    """Returns an array as the bytes of a `.npy` file."""
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def decode_array(payload: bytes) -> Array:
    """Decodes the bytes of a `.npy` file. Raises `InvalidMediaError` if they are damaged or hold pickled objects."""
    try:
        return np.lib.format.read_array(io.BytesIO(payload), allow_pickle=False)
    except Exception as error:  # a damaged header fails in Python's tokenizer, or for want of memory
        raise InvalidMediaError(f"is not a whole .npy array of numbers ({error})") from None


def _parse_cell(text: str) -> Any:
    """Parses a cell as JSON, or else as a flat list of numbers with commas, semicolons or spaces between them."""
    with suppress(ValueError):
        return parse_json(text)
    if "..." in text:
        raise InvalidMediaError("holds '...', as an array that was printed and so cut short")
    if text.count("[") > 1:
        raise InvalidMediaError("holds nested lists that are not JSON")
    is_spaced = re.search(r"\d\s+[-\d]", text)
    has_thousands = re.search(r"\d,\d{3}\b", text) and re.search(r",\s", text)
    if "," in text and (";" in text or is_spaced or has_thousands):
        raise InvalidMediaError("has commas inside its numbers, which need a decimal point")
    words = re.split(r"\s*[,;]\s*|\s+", text.strip(" \t\n[]"))
    return np.array([float(word) for word in words]) if all(map(_is_number, words)) else words


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError, OverflowError):
        return False
    return True
