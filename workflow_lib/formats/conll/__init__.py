"""CoNLL and its dialects: a word or a character a line, and a blank line after each sentence."""

from pathlib import Path
from typing import Any

from pydantic import PositiveInt, model_validator

from workflow_lib.formats.base import FORMATS, Reader
from workflow_lib.formats.entities import TagSettings
from workflow_lib.formats.labels import LABELS_FILE


@FORMATS.register("conll")
class ConllSettings(TagSettings):
    word_column: PositiveInt | None = None
    """Counted from 1. By default the first, or the second where words are numbered."""
    tag_column: PositiveInt | None = None
    """Counted from 1. By default the one column that holds entity tags."""

    def list_files(self, source: Path) -> list[Path]:
        return [path for path in super().list_files(source) if path == source or path.name != LABELS_FILE]

    def reader(self, path: Path, name: str) -> Reader[Any]:
        from workflow_lib.formats.conll.reader import ConllReader

        return ConllReader(path, name, self)


@FORMATS.register("bmes")
class BmesSettings(ConllSettings):
    """As `conll`, with `labels` from a `labels.txt` beside the files, where there is one."""

    @model_validator(mode="before")
    @classmethod
    def _find_labels(cls, block: Any) -> Any:
        if not isinstance(block, dict) or "labels" in block or not isinstance(block.get("splits"), dict):
            return block
        sources = (
            source for given in block["splits"].values() for source in (given if isinstance(given, list) else [given])
        )
        paths = (Path(source).expanduser() for source in sources if isinstance(source, str))
        beside = ((path if path.is_dir() else path.parent) / LABELS_FILE for path in paths)
        return {**block, "labels": next((str(path) for path in beside if path.is_file()), None)}
