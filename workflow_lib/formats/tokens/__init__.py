"""Corpora that are tokenized already: a `.bin` of token ids, and an index beside it."""

from pathlib import Path
from typing import Any, ClassVar, Literal

from workflow_lib.core.files import list_visible_files
from workflow_lib.formats.base import FORMATS, DatasetSettings, Reader, list_paired_files

TOKENS_SUFFIX = ".bin"


class TokenizedSettings(DatasetSettings):
    index_suffix: ClassVar[str]
    local_only_error = "is read in place, beside its index. Download both, and give the path."

    def resolve_path(self, source: str) -> Path:
        """Megatron names a corpus by its prefix."""
        path = super().resolve_path(source)
        return Path(f"{path}{TOKENS_SUFFIX}") if Path(f"{path}{TOKENS_SUFFIX}").is_file() else path

    def list_files(self, source: Path) -> list[Path]:
        suffixes = (TOKENS_SUFFIX, self.index_suffix)
        found = [source]
        if source.is_dir():
            found = [path for path in list_visible_files(source) if path.suffix.lower() in suffixes]
        return list_paired_files(found, suffixes, f"A {self.format} corpus needs both {' and '.join(suffixes)}.")


@FORMATS.register("megatron")
class MegatronSettings(TokenizedSettings):
    index_suffix = ".idx"

    def reader(self, path: Path, name: str) -> Reader[Any] | None:
        from workflow_lib.formats.tokens.reader import MegatronReader

        return MegatronReader(path, name) if path.suffix == TOKENS_SUFFIX else None


@FORMATS.register("mmap")
class MmapSettings(TokenizedSettings):
    index_suffix = ".npy"

    dtype: Literal["uint16", "int32", "int64"] = "int64"
    """Of the ids in NAME.bin. NAME.npy has a row for each document: its first id's position, and one past its last."""

    def reader(self, path: Path, name: str) -> Reader[Any] | None:
        from workflow_lib.formats.tokens.reader import MmapReader

        return MmapReader(path, name, self.dtype) if path.suffix == TOKENS_SUFFIX else None
