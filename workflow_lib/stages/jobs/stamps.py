"""Stamps: hidden files beside a finished job's outputs, which record what those outputs were built from."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from workflow_lib.core.digests import digest_file, digest_value
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.settings import CorruptFileError, VersionedModel

_BULK_SUFFIXES = ("", ".tar", ".npy", ".bin", ".idx")
"""Downloads, shards and tokens are too large to hash at each start. The stages that read them verify them."""


def file_signature(file: Path, digest: Callable[[Path], str] = digest_file) -> str | None:
    """Returns a string that changes when a file is edited, or None for a folder or bulk data.

    The string is the file's digest. For weights and tables, which are large, it is their size and modification time.
    """
    if file.suffix in (".safetensors", ".parquet"):
        status = file.stat()
        return f"{status.st_size} {int(status.st_mtime)}"
    return None if file.suffix in _BULK_SUFFIXES else digest(file)


class Stamp(VersionedModel):
    """Records the settings, inputs and written files of a job that succeeded."""

    param: str
    """The digest of the job's settings, raw files and code."""
    upstream: str
    """The digest of the stamps of the job's inputs. Each stamp covers its own job's inputs in turn."""
    files: dict[str, str | None]
    """Maps each file that the job wrote to its `file_signature`.

    A name is relative to the results folder, or starts with `store/` for a file in the folder of all trainings.
    """

    @classmethod
    def from_files(cls, param: str, upstream: str, files: Iterable[Path], layout: ResultsLayout) -> Self:
        """Builds the stamp of a job that has the Snakemake param `param` and has just written `files`."""
        signatures = {layout.to_portable_name(file): file_signature(file) for file in files}
        return cls(param=digest_value(param), upstream=upstream, files=signatures)

    @classmethod
    def read_for_output(cls, output: Path) -> Self | None:
        """Returns the stamp beside `output`, or None if the stamp is missing or corrupt."""
        with suppress(FileNotFoundError, CorruptFileError):
            return cls.read(stamp_path(output))
        return None


def stamp_path(output: Path) -> Path:
    """Returns the path of an output's stamp, which is `.NAME.stamp` in the same folder."""
    return output.with_name(f".{output.name.lstrip('.')}.stamp")


def digest_input_stamps(stamps: Iterable[Stamp | None]) -> str:
    """Returns one digest of the stamps of a job's inputs. None stands for an input that has no stamp."""
    return digest_value([stamp and digest_value(stamp.model_dump()) for stamp in stamps])
