"""Defines the config's `baselines`: files of another system's entities, which are compared with the runs."""

from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveInt

from workflow_lib.core.settings import Name, Settings


class BaselineFile(Settings):
    """Names one file of predicted entities, and says how to read it. A bare path is enough for most files."""

    path: str
    """A file with the split's sentences in their order, in any entity format."""
    format: str | None = None
    """The file's format. By default it is detected."""
    tag_column: PositiveInt | None = None
    """The column of the predicted tags, counted from 1, in a CoNLL file that also has the gold ones."""
    scheme: str | None = None
    """The tag scheme. By default it is detected."""
    encoding: str | None = None
    """The text encoding, if not UTF-8."""


_File = Annotated[BaselineFile, BeforeValidator(lambda value: {"path": value} if isinstance(value, str) else value)]
BaselineFiles = Annotated[dict[Name, Annotated[dict[str, _File], Field(min_length=1)]], Field(min_length=1)]
"""One system's files, by dataset and split."""
