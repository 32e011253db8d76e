"""A dict of tensors that `torch.save` wrote, read as data: no unpickler runs, and nothing that it names is called."""

import pickletools
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from workflow_lib.core import limits
from workflow_lib.core.arrays import Array
from workflow_lib.media import BadMedium

_DTYPES = {"Float": "<f4", "Double": "<f8", "Half": "<f2", "Long": "<i8", "Int": "<i4", "Short": "<i2", "Byte": "u1"}
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "GLOBAL", "NONE", "NEWTRUE", "NEWFALSE"}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def read_tensors(archive: zipfile.ZipFile) -> dict[str, Array]:
    name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))

    def tensor(storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> Array:
        _, kind, key, *_ = storage
        dtype = np.dtype(_DTYPES[kind.removeprefix("torch ").removesuffix("Storage")])
        values, width = archive.read(f"{name.removesuffix('.pkl')}/{key}"), dtype.itemsize
        view: Array = np.ndarray(shape, dtype, values, offset * width, tuple(width * step for step in strides))
        if view.nbytes > limits.MEDIUM_BYTES:  # a stride of 0 repeats a value without end
            raise OverflowError(f"a tensor has more than {limits.MEDIUM_BYTES:,} bytes")
        return view

    try:
        found = _follow(archive.read(name), tensor)
        return {key: value for key, value in found.items() if isinstance(value, np.ndarray)}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise BadMedium("is no plain dict of tensors, and other pickled objects are never loaded") from None


def _follow(program: bytes, tensor: Callable[..., Array]) -> Any:
    """The few of pickle's instructions that such a dict takes."""
    stack, marks, memo = list[Any](), list[int](), dict[Any, Any]()

    def take(start: int) -> list[Any]:
        taken, stack[start:] = stack[start:], []
        return taken

    for instruction, argument, _ in pickletools.genops(program):
        match instruction.name:
            case literal if literal in _LITERALS:
                stack.append(argument)
            case sized if sized in _TUPLES:
                stack.append(tuple(take(len(stack) - _TUPLES[sized])))
            case "MARK":
                marks.append(len(stack))
            case "TUPLE":
                stack.append(tuple(take(marks.pop())))
            case "EMPTY_DICT":
                stack.append({})
            case "SETITEM" | "SETITEMS":
                items = take(marks.pop() if instruction.name == "SETITEMS" else -2)
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "REDUCE":
                named, arguments = take(-2)
                makers: dict[str, Any] = {"torch._utils _rebuild_tensor_v2": tensor, "collections OrderedDict": dict}
                stack.append(makers[named](*arguments))
            case other if other not in ("PROTO", "BINPERSID", "STOP"):
                raise ValueError(other)
    return stack.pop()
