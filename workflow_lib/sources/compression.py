"""Opens a file that may be compressed by gzip, zstd, xz or bzip2."""

import io
import lzma
import re
import sys
import zlib
from typing import Any, BinaryIO

from fsspec.compression import compr

from workflow_lib.core import limits

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSION_SUFFIXES = (".gz", ".zst", ".zstd", ".xz", ".bz2")
"""The suffixes that are ignored when a file's format is guessed from its name."""
_LONG_WINDOWS = {zstd.DecompressionParameter.window_log_max: 31}
"""Allows files from `zstd --long`, in which large corpora are published."""
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18",  # pzstd starts with a skippable frame
    "xz": rb"\xfd7zXZ",
    "bz2": rb"BZh[1-9](1AY|\x17rE)",
}
"""A regex for the start of a file, by fsspec's name of its codec."""
_PROBE_BYTES = 1 << 17


class DecompressionError(Exception):
    """A compressed file is damaged or expands too far. The message follows the file's name and line."""


class _ExpansionError(DecompressionError):
    """The file expands too far."""


def check_expansion(file: BinaryIO) -> None:
    """Raises `DecompressionError` at once if the start of `file` expands too far, since parsing that far is slow."""
    if (stream := open_decompressed(file)) is file:
        return
    try:
        while stream.read(_PROBE_BYTES) and file.tell() <= _PROBE_BYTES:
            pass
    except DecompressionError as error:
        if isinstance(error, _ExpansionError):  # damage is reported when it is reached, with its line
            raise


def open_decompressed(file: BinaryIO) -> Any:
    """Returns a stream of the decompressed bytes from the start of `file`, or `file` if it is not compressed.

    The magic number decides the codec, since downloads are stored under their digest, without a suffix.
    """
    file.seek(0)
    magic = file.read(8)
    file.seek(0)
    if not (codec := next((codec for codec, start in _SIGNATURES.items() if re.match(start, magic)), None)):
        return file
    options = {"options": _LONG_WINDOWS} if codec == "zstd" else {}
    return io.BufferedReader(_LimitedReader(file, compr[codec](file, mode="rb", **options)))


class _LimitedReader(io.RawIOBase):
    """Reads a decompressed stream, and raises `DecompressionError` at damage or past the expansion limit."""

    def __init__(self, compressed: BinaryIO, decompressed: io.BufferedIOBase) -> None:
        self._compressed, self._decompressed = compressed, decompressed

    def readable(self) -> bool:
        """Returns True, which `io` requires of a stream that is read."""
        return True

    def readinto(self, buffer: Any) -> int:
        """Decompresses the next bytes into `buffer`, and returns how many there were, which is 0 at the end."""
        try:
            size = self._decompressed.readinto1(buffer)
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if getattr(error, "errno", None):  # the disk's fault; gzip and bzip2 report damage without a number
                raise
            message = f"is compressed, and cut short or damaged here or later ({error}). Copy or download it again."
            raise DecompressionError(message) from error
        ratio = limits.MAX_COMPRESSION_RATIO
        if self._decompressed.tell() > limits.RATIO_EXEMPT_BYTES + ratio * self._compressed.tell():
            raise _ExpansionError(f"unpacks to more than {ratio:,} times its size. If you trust it, unpack it.")
        return size
