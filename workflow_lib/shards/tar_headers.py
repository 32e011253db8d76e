"""Writes and reads the one kind of tar header that Shardline's shards have: a plain file, with no time or owner.

`tarfile` handles every kind, and would take half of the time of converting, validating and reading short records.
"""

from tarfile import BLOCKSIZE, LENGTH_NAME, RECORDSIZE, USTAR_FORMAT, TarInfo

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.errors import ShardlineError

_SIZE, _CHECKSUM = slice(124, 135), slice(148, 155)
_EMPTY = TarInfo("").tobuf(USTAR_FORMAT)
_BEFORE_SIZE, _BEFORE_CHECKSUM = _EMPTY[LENGTH_NAME : _SIZE.start], _EMPTY[_SIZE.stop : _CHECKSUM.start]
_AFTER_CHECKSUM = _EMPTY[_CHECKSUM.stop :]
_OCTAL_SHIFTS = 3 * np.arange(_SIZE.stop - _SIZE.start)[::-1]
_FIXED_SUM = int(_EMPTY[_CHECKSUM][:-1], 8) - sum(_EMPTY[_SIZE])


def build_header(name: str, size: int) -> bytes:
    """Returns the header of a member. Raises if the name does not fit into one."""
    encoded, octal_size = name.encode(), b"%011o" % size
    if len(encoded) > LENGTH_NAME:
        raise ShardlineError(f"'{name}' is too long for a name in a tar. Shorten the name of its field.")
    checksum = b"%06o\0" % (_FIXED_SUM + sum(encoded) + sum(octal_size))
    parts = (encoded.ljust(LENGTH_NAME, b"\0"), _BEFORE_SIZE, octal_size, _BEFORE_CHECKSUM, checksum, _AFTER_CHECKSUM)
    return b"".join(parts)


def parse_header(header: bytes) -> tuple[str, int]:
    """Returns a member's name and size, without checking the rest. Raises ValueError if it is no such header."""
    return header[:LENGTH_NAME].rstrip(b"\0").decode(), int(header[_SIZE], 8)


def build_headers(names: Array, sizes: Array) -> Array:
    """Does what `build_header` does for many members, and returns a row of bytes for each. `names` holds `bytes`."""
    headers = np.tile(np.frombuffer(_EMPTY, np.uint8), (len(names), 1))
    headers[:, :LENGTH_NAME] = names.astype(f"S{LENGTH_NAME}").view(np.uint8).reshape(-1, LENGTH_NAME)
    headers[:, _SIZE] = (sizes[:, None] >> _OCTAL_SHIFTS & 7) + ord("0")
    checksums = _FIXED_SUM + sum(headers[:, field].sum(1, np.int64) for field in (slice(LENGTH_NAME), _SIZE))
    headers[:, _CHECKSUM][:, :6] = (np.c_[checksums] >> _OCTAL_SHIFTS[-6:] & 7) + ord("0")
    return headers


def parse_headers(headers: Array) -> tuple[Array, Array]:
    """Does what `parse_header` does for each row of bytes, and raises nothing. The names are `bytes`."""
    names = headers[:, :LENGTH_NAME].copy().view(f"S{LENGTH_NAME}").ravel()
    return names, ((headers[:, _SIZE] & 7) << _OCTAL_SHIFTS).sum(1)


def count_padding(size: int) -> int:
    """Returns how many zeros follow a member of this size."""
    return -size % BLOCKSIZE


def build_end(size: int) -> bytes:
    """Returns the zeros that end a tar whose members take `size` bytes."""
    return bytes(2 * BLOCKSIZE + -(size + 2 * BLOCKSIZE) % RECORDSIZE)
