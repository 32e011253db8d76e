"""The plain tar headers of our own shards. The bytes are tarfile's, which takes ten times as long over each."""

import tarfile
from collections.abc import Callable
from functools import lru_cache

from workflow_lib.core.errors import ShardlineError

BLOCK = tarfile.BLOCKSIZE
_NAME, _SIZE, _CHECKSUM = slice(0, 100), slice(124, 135), slice(148, 154)


class TarWriter:
    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write = write
        self.offset = 0

    def add(self, name: str, payload: bytes) -> int:
        """Returns where the payload lies."""
        if len(spelled := name.encode()) > _NAME.stop:
            raise ShardlineError(f"'{name}' is longer than a name in a tar may be. Shorten the field that it is from.")
        padding = bytes(-len(payload) % BLOCK)
        self._write(_header(spelled, len(payload)) + payload + padding)
        start = self.offset + BLOCK
        self.offset = start + len(payload) + len(padding)
        return start

    def finish(self) -> None:
        self._write(bytes(2 * BLOCK + -(self.offset + 2 * BLOCK) % tarfile.RECORDSIZE))


def _header(name: bytes, size: int) -> bytes:
    before, checksum, after = _nameless(size)
    return b"%b%b%06o%b" % (name.ljust(_NAME.stop, b"\0"), before, checksum + sum(name), after)


@lru_cache(4096)
def _nameless(size: int) -> tuple[bytes, int, bytes]:
    """A header from its name to its checksum, that checksum, and the rest."""
    member = tarfile.TarInfo("")
    member.size = size
    header = member.tobuf(tarfile.USTAR_FORMAT)
    return header[_NAME.stop : _CHECKSUM.start], int(header[_CHECKSUM], 8), header[_CHECKSUM.stop :]


def parse_header(header: bytes) -> tuple[str, int]:
    """A member's name and size. Raises ValueError for what is no header."""
    return header[_NAME].partition(b"\0")[0].decode(), int(header[_SIZE], 8)


def own_header(header: bytes) -> tuple[str, int] | None:
    """The name and size, if this is to the byte the header that we write for them."""
    try:
        name, size = parse_header(header)
        return (name, size) if size >= 0 and header == _header(name.encode(), size) else None
    except ValueError:
        return None
