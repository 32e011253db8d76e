"""A stamp lies beside each output of a finished job, and says what that output was made from."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from workflow_lib.core.digests import digest_file, digest_value
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.settings import CorruptFileError, VersionedModel

_BULK_SUFFIXES = ("", ".tar", ".npy", ".bin", ".idx")
"""Of downloads, shards and tokens. They are too large to hash at each start, and the stages that read them do that."""


def file_signature(file: Path, digest: Callable[[Path], str] = digest_file) -> str | None:
    """Returns what changes when a file is edited. Weights are told by their size and time, since they are large."""
    if file.suffix == ".safetensors":
        return f"{(status := file.stat()).st_size} {int(status.st_mtime)}"
    return None if file.suffix in _BULK_SUFFIXES else digest(file)


class Stamp(VersionedModel):
    param: str
    """The digest of the job's settings, raw files and code."""
    upstream: str
    """The digest of its inputs' stamps. Each of those covers its own inputs in turn."""
    files: dict[str, str | None]
    """What the job wrote, by `Layout.name_of`, each with its `signature`."""

    @classmethod
    def from_files(cls, param: str, upstream: str, files: Iterable[Path], layout: ResultsLayout) -> Self:
        digests = {layout.to_portable_name(f): file_signature(f) for f in files}
        return cls(param=digest_value(param), upstream=upstream, files=digests)

    @classmethod
    def read_for_output(cls, output: Path) -> Self | None:
        with suppress(FileNotFoundError, CorruptFileError):
            return cls.read(stamp_path(output))
        return None

    @property
    def digest(self) -> str:
        return digest_value(self.model_dump())


def stamp_path(output: Path) -> Path:
    return output.with_name(f".{output.name.lstrip('.')}.stamp")


def digest_input_stamps(stamps: Iterable[Stamp | None]) -> str:
    return digest_value([stamp and stamp.digest for stamp in stamps])
