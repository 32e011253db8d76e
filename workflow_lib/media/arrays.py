"""Arrays of numbers, such as series, poses and actions, as `.npy`."""

import io
import re
from typing import Any

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.limits import parse_json
from workflow_lib.media import InvalidMediaError


def to_float32_array(value: Any, max_ndim: int) -> Array:
    """In float32, from lists, an array, or a table's cell such as `[1, 2]` or `1 2`."""
    value = _parse_cell(value) if isinstance(value, str) else value
    try:
        array = np.asarray(value)
    except ValueError:
        raise InvalidMediaError("has rows of unequal length") from None
    if array.dtype.kind not in "biuf":
        found = next((repr(each)[:40] for each in array.ravel().tolist() if not _is_number(each)), "text")
        raise InvalidMediaError(f"holds {'a gap' if found == 'None' else found}, where a number belongs")
    if not array.size:
        raise InvalidMediaError("is empty")
    if not 1 <= array.ndim <= max_ndim:
        raise InvalidMediaError(
            f"has the shape {array.shape}, but must be a list of numbers{', or of lists' * (max_ndim > 1)}"
        )
    with np.errstate(over="ignore"):
        numbers = array.astype(np.float32)
    if len(odd := np.argwhere(~np.isfinite(numbers))):
        raise InvalidMediaError(f"has {array[tuple(odd[0])]} at {odd[0].tolist()}, which is not a finite float32")
    if array.size > 2 and array.min() != array.max() and numbers.min() == numbers.max():
        raise InvalidMediaError(
            "has values that become all the same in float32, as times do; subtract the first from them"
        )
    return numbers


def encode_array(array: Array) -> bytes:
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def decode_array(payload: bytes) -> Array:
    try:
        return np.lib.format.read_array(io.BytesIO(payload), allow_pickle=False)
    except Exception as error:  # a damaged header fails in Python's tokenizer, or for want of memory
        raise InvalidMediaError(f"is not a whole .npy array of numbers ({error})") from None


def _parse_cell(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        pass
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
