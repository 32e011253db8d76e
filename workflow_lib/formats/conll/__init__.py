"""CoNLL and its dialects: a word a line, and a blank line after each sentence."""

from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt, field_validator

from workflow_lib.formats.base import FORMATS, DatasetSettings, Reader
from workflow_lib.tagging.schemes import SchemeName


@FORMATS.register("conll")
class ConllSettings(DatasetSettings):
    encoding: str = "utf-8"
    """The files' text encoding, where they have no byte-order mark."""
    word_column: PositiveInt | None = None
    """Counted from 1. By default the first, or the second where words are numbered."""
    tag_column: PositiveInt | None = None
    """Counted from 1. By default the one column that holds entity tags."""
    scheme: SchemeName | None = None
    """The tag scheme. Detected by default."""
    ill_formed: Literal["repair", "fail"] = "repair"
    """For tags that break the scheme, such as `I-X` after `O`: read them as conlleval does and warn, or stop."""

    @field_validator("encoding")
    @classmethod
    def _is_text_encoding(cls, encoding: str) -> str:
        try:
            "".encode(encoding)
        except LookupError:
            raise ValueError(f"'{encoding}' is not a text encoding. Try utf-8, cp1252 or gb18030") from None
        return encoding

    def reader(self, path: Path, name: str) -> Reader[Any]:
        from workflow_lib.formats.conll.reader import ConllReader

        return ConllReader(path, name, self)
