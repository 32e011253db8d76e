"""Matches a split of the config to one of the splits inside a source, such as a folder with `train/` and `val/`."""

import re
from collections.abc import Collection

from workflow_lib.core.errors import ShardlineError

ALL_SPLITS = "all"
"""The split name that selects every split of a source."""
_SPLIT_ALIASES = dict.fromkeys(("val", "valid", "dev", "devel"), "validation") | {
    "training": "train",
    "testing": "test",
}
_FILE_ALIASES = _SPLIT_ALIASES | {
    "development": "validation",
    "develop": "validation",
    "eval": "validation",
    "evaluation": "validation",
    "holdout": "test",
    "heldout": "test",
    "testa": "validation",
    "testb": "test",
}
"""Adds what only files are called, such as CoNLL-2003's `eng.testa`."""
KNOWN_SPLIT_NAMES = {*_SPLIT_ALIASES, *_SPLIT_ALIASES.values()}
"""The folder and file names that are recognised as splits."""


def find_split_name(file_name: str) -> str | None:
    """Returns `train`, `validation` or `test` if a file's name says which it is, as `eng.dev.tsv` does. Else None."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", file_name)
    names = (re.sub(r"(set|data)$", "", word.lower()) for word in words)
    splits = {_FILE_ALIASES.get(name, name) for name in names} & set(_SPLIT_ALIASES.values())
    return splits.pop() if len(splits) == 1 else None


def find_validation_split(requested: str, available: Collection[str]) -> str | None:
    """Returns `requested` if it is available, or else for `validation` the first split with a name such as `dev`."""
    aliases = (
        name for name in available if _SPLIT_ALIASES.get(name.lower(), name.lower()) == requested == "validation"
    )
    return requested if requested in available else next(aliases, None)


def match_source_split(requested: str | None, available: Collection[str], source: str) -> str | None:
    """Returns the available split that is `requested` or an alias of it, or None to read the whole source.

    The result is None if `requested` is None or `all`, or if fewer than two splits are available, whatever their
    names. `source` is the source's name in messages.
    Raises if none of several splits matches, since reading them all as `train` would train on held-out data.
    """
    if requested is None or requested == ALL_SPLITS or len(available) < 2:
        return None
    for name in available:
        if _SPLIT_ALIASES.get(name, name) == _SPLIT_ALIASES.get(requested, requested):
            return name
    hint = f"Give your split one of those names, or `{ALL_SPLITS}` to read them together."
    raise ShardlineError(f"{source} has the splits {', '.join(available)}, but no '{requested}'. {hint}")
