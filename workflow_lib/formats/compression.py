"""The bytes of a file that may be compressed by gzip or zstd."""

import gzip
import io
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

import zstandard

from workflow_lib.core import limits

SUFFIXES = (".gz", ".zst", ".zstd")
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_ZSTD_PIECE = 1 << 11
"""Small, since four bytes may unpack to 128 kB."""


class BadCompression(Exception):
    """The message goes after the place."""


def unpacked(file: BinaryIO) -> Any:
    """From the file's start."""
    file.seek(0)
    magic = file.read(4)
    file.seek(0)
    if magic.startswith(_GZIP):
        return io.BufferedReader(_Unpacking(file, iter(partial(gzip.GzipFile(fileobj=file).read1, 1 << 16), b"")))
    return io.BufferedReader(_Unpacking(file, _zstd_pieces(file))) if magic == _ZSTD else file


class _Unpacking(io.RawIOBase):
    def __init__(self, file: BinaryIO, pieces: Iterator[bytes]) -> None:
        self._file, self._pieces, self._pending, self._total = file, pieces, memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._pending = self._pending or memoryview(self._next_piece())
        size = min(len(buffer), len(self._pending))
        buffer[:size], self._pending = self._pending[:size], self._pending[size:]
        return size

    def _next_piece(self) -> bytes:
        try:
            piece = next(filter(None, self._pieces), b"")
        except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
            message = f"is compressed, and cut short or damaged here ({error}). Copy or download it again."
            raise BadCompression(message) from error
        self._total += len(piece)
        if self._total > limits.FREE_EXPANSION + limits.EXPANSION * self._file.tell():
            message = f"unpacks to more than {limits.EXPANSION:,} times its size. If it is sound, unpack it yourself."
            raise BadCompression(message)
        return piece


def _zstd_pieces(file: BinaryIO) -> Iterator[bytes]:
    """zstandard's own stream reader takes a cut file for a whole one."""
    frame, unread = None, b""
    while packed := unread or file.read(_ZSTD_PIECE):
        frame = frame or zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()
        yield frame.decompress(packed)
        frame, unread = (None, frame.unused_data) if frame.eof else (frame, b"")
    if frame:
        raise EOFError("it ends inside a frame")
