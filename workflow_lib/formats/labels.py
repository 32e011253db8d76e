"""Pydantic validators that read label files. They run when the config is loaded.

Jobs are given the labels themselves, and do not read the file again.
"""

import re
from pathlib import Path
from typing import Any

from workflow_lib.core.limits import parse_json
from workflow_lib.sources.text import UnreadableFileError, read_lines
from workflow_lib.tagging.schemes import OUTSIDE_TAG, is_tag

LABELS_FILE = "labels.txt"
"""The usual name of a label file next to a dataset's files."""


def read_label_file(value: Any) -> Any:
    """Returns the names in the file that a string names, or in a mapping such as `label2id`, in the order of their ids.

    A file has a name on each line, or is JSON. An id that has no name gets an empty one. A list is returned unchanged.
    """
    if not isinstance(value, str):
        return _list_names(value) if isinstance(value, dict) else value
    try:
        lines = [line.strip() for _, line in read_lines(Path(value).expanduser(), value, "utf-8") if line.strip()]
    except OSError as error:
        raise ValueError(f"{value} cannot be read ({error.strerror}). Give a file, or a list in brackets") from None
    except UnreadableFileError as error:
        raise ValueError(str(error).removesuffix(".")) from None
    if not value.lower().endswith(".json") and not "".join(lines).startswith(("{", '["')):
        return lines
    try:
        content = parse_json("\n".join(lines))
    except ValueError as error:
        raise ValueError(f"{value} is not JSON ({error})") from None
    return _list_names(content) if isinstance(content, dict) else content


def _list_names(mapping: dict[Any, Any]) -> list[str]:
    """Reads `label2id` or `id2label`, also from inside a model's config.json. An id such as -100 marks no label."""
    mapping = next((mapping[key] for key in ("id2label", "label2id") if isinstance(mapping.get(key), dict)), mapping)
    has_id_values = all(type(value) is int or str(value).isdecimal() for value in mapping.values())
    pairs = [
        (str(id), str(name)) for name, id in (mapping.items() if has_id_values else map(reversed, mapping.items()))
    ]
    if not all(re.fullmatch(r"-?[0-9]{1,5}", id) for id, _ in pairs):
        raise ValueError("give each name a whole number, as in {O: 0, B-PER: 1}, or each number a name")
    names = {int(id): name for id, name in pairs}
    if len(names) < len(pairs):
        raise ValueError("gives two names the same number. Give each its own")
    return [names.get(id, "") for id in range(max(names, default=-1) + 1)]


def read_label_types(value: Any) -> Any:
    """Returns the distinct labels in a list or a label file. `B-PER` gives `PER`; `O` and `[PAD]` are dropped."""
    labels = read_label_file(value)
    if not isinstance(labels, list) or not all(isinstance(label, str) for label in labels):
        return labels
    labels = [
        label
        for label in labels
        if label not in (OUTSIDE_TAG, "") and not (label.startswith("[") and label.endswith("]"))
    ]
    return list(dict.fromkeys(label[2:] if is_tag(label) else label for label in labels))
