"""The `conll` and `bmes` formats: one word or character per line, and a blank line after each sentence.

Start with reader.py. sentences.py splits a file into sentences, and dialect.py detects its columns and tag scheme.
"""

from pathlib import Path
from typing import Any

from pydantic import PositiveInt, model_validator

from workflow_lib.formats.base import FORMATS, Reader
from workflow_lib.formats.entities import TagSettings
from workflow_lib.formats.labels import LABELS_FILE


@FORMATS.register("conll")
class ConllSettings(TagSettings):
    """The settings of a dataset of CoNLL files. A `labels.txt` in a folder is not read as data."""

    makes_up_ids = True
    """A document without an id gets a hash of its first sentences."""

    word_column: PositiveInt | None = None
    """The column of words, counted from 1. By default the first, or the second if the first numbers the words."""
    tag_column: PositiveInt | None = None
    """The column of tags, counted from 1. By default the only column that holds entity tags."""

    def list_files(self, source: Path) -> list[Path]:
        """Returns the file `source`, or the visible files below that folder except any `labels.txt`."""
        return [path for path in super().list_files(source) if path == source or path.name != LABELS_FILE]

    def reader(self, path: Path, name: str) -> Reader[Any]:
        """Returns a reader for the CoNLL file at `path`, which messages call `name`."""
        from workflow_lib.formats.conll.reader import ConllReader

        return ConllReader(path, name, self)


@FORMATS.register("bmes")
class BmesSettings(ConllSettings):
    """The same as `conll`, except that `labels` defaults to a `labels.txt` next to the files, if there is one."""

    @model_validator(mode="before")
    @classmethod
    def _find_labels(cls, block: Any) -> Any:
        if not isinstance(block, dict) or "labels" in block or not isinstance(block.get("splits"), dict):
            return block
        splits = [split if isinstance(split, list) else [split] for split in block["splits"].values()]
        paths = (Path(source).expanduser() for split in splits for source in split if isinstance(source, str))
        candidates = ((path if path.is_dir() else path.parent) / LABELS_FILE for path in paths)
        return {**block, "labels": next((str(path) for path in candidates if path.is_file()), None)}
