"""The `megatron` and `mmap` formats for tokenized corpora: a `.bin` file of token ids with an index next to it.

reader.py locates the documents. The token ids are never copied: training reads them in place.
"""

from pathlib import Path
from typing import Any, ClassVar, Literal

from workflow_lib.core.files import list_visible_files
from workflow_lib.formats.base import FORMATS, DatasetSettings, Reader, list_paired_files

TOKENS_SUFFIX = ".bin"


class TokenizedSettings(DatasetSettings):
    """The base class of formats that pair each `.bin` file with an index file."""

    index_suffix: ClassVar[str]
    """The suffix of the index file that lies next to each `.bin` file."""
    local_only_error = "is read in place, beside its index. Download both files, and give their path."
    """The error message for a URL or hub source, which these formats refuse."""

    def resolve_path(self, source: str) -> Path:
        """Also accepts a path without `.bin`, since Megatron names a corpus by its prefix."""
        path = super().resolve_path(source)
        return Path(f"{path}{TOKENS_SUFFIX}") if Path(f"{path}{TOKENS_SUFFIX}").is_file() else path

    def list_files(self, source: Path) -> list[Path]:
        """Returns every `.bin` file and its index. Raises if one of a pair is missing."""
        suffixes, paths = (TOKENS_SUFFIX, self.index_suffix), [source]
        if source.is_dir():
            paths = [path for path in list_visible_files(source) if path.suffix.lower() in suffixes]
        return list_paired_files(paths, suffixes, f"A {self.format} corpus needs both {' and '.join(suffixes)}.")


@FORMATS.register("megatron")
class MegatronSettings(TokenizedSettings):
    """The settings of a Megatron indexed dataset, NAME.bin with NAME.idx."""

    index_suffix = ".idx"

    def reader(self, path: Path, name: str) -> Reader[Any] | None:
        """Returns the reader of a `.bin` file, or None for an index, which is read along with it."""
        from workflow_lib.formats.tokens.reader import MegatronReader

        return MegatronReader(path, name) if path.suffix == TOKENS_SUFFIX else None


@FORMATS.register("mmap")
class MmapSettings(TokenizedSettings):
    """The settings of a flat array of token ids, NAME.bin, whose document boundaries are in NAME.npy."""

    index_suffix = ".npy"

    dtype: Literal["uint16", "int32", "int64"] = "int64"
    """The type of the token ids in NAME.bin. NAME.npy has a row for each document: its start and its exclusive end."""

    def reader(self, path: Path, name: str) -> Reader[Any] | None:
        """Returns the reader of a `.bin` file, or None for an index, which is read along with it."""
        from workflow_lib.formats.tokens.reader import MmapReader

        return MmapReader(path, name, self.dtype) if path.suffix == TOKENS_SUFFIX else None
