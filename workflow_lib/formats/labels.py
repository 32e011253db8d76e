"""Label files. They are read with the config, so that jobs get the content that the controller saw."""

from pathlib import Path
from typing import Any

from workflow_lib.sources.text import UnreadableFileError, read_lines
from workflow_lib.tagging.schemes import OUTSIDE_TAG, is_tag

LABELS_FILE = "labels.txt"


def read_label_file(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return [line.strip() for _, line in read_lines(Path(value).expanduser(), value, "utf-8") if line.strip()]
    except OSError as error:
        raise ValueError(f"{value} cannot be read ({error.strerror}). Give a file, or a list in brackets") from None
    except UnreadableFileError as error:
        raise ValueError(str(error).removesuffix(".")) from None


def read_label_types(value: Any) -> Any:
    """From types or whole tags. O and markers such as `[PAD]` are no types."""
    entries = read_label_file(value)
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        return entries
    named = (entry for entry in entries if entry != OUTSIDE_TAG and not (entry.startswith("[") and entry.endswith("]")))
    return list(dict.fromkeys(entry[2:] if is_tag(entry) else entry for entry in named))
