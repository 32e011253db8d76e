"""Pydantic validators that read label files. They run when the config is loaded.

Jobs are given the labels themselves, and do not read the file again.
"""

from pathlib import Path
from typing import Any

from workflow_lib.sources.text import UnreadableFileError, read_lines
from workflow_lib.tagging.schemes import OUTSIDE_TAG, is_tag

LABELS_FILE = "labels.txt"
"""The usual name of a label file next to a dataset's files."""


def read_label_file(value: Any) -> Any:
    """Returns the non-blank lines of the file that a string names. Any other value is returned unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return [line.strip() for _, line in read_lines(Path(value).expanduser(), value, "utf-8") if line.strip()]
    except OSError as error:
        raise ValueError(f"{value} cannot be read ({error.strerror}). Give a file, or a list in brackets") from None
    except UnreadableFileError as error:
        raise ValueError(str(error).removesuffix(".")) from None


def read_label_types(value: Any) -> Any:
    """Returns the distinct labels in a list or a label file. `B-PER` gives `PER`; `O` and `[PAD]` are dropped."""
    labels = read_label_file(value)
    if not isinstance(labels, list) or not all(isinstance(label, str) for label in labels):
        return labels
    labels = [label for label in labels if label != OUTSIDE_TAG and not (label.startswith("[") and label.endswith("]"))]
    return list(dict.fromkeys(label[2:] if is_tag(label) else label for label in labels))
