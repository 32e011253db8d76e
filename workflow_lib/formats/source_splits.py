"""Matches a split of the config to one of the splits inside a source, such as a folder with `train/` and `val/`."""

from collections.abc import Collection

from workflow_lib.core.errors import ShardlineError

ALL_SPLITS = "all"
"""The split name that selects every split of a source."""
_SPLIT_ALIASES = dict.fromkeys(("val", "valid", "dev"), "validation") | {"training": "train", "testing": "test"}
KNOWN_SPLIT_NAMES = {*_SPLIT_ALIASES, *_SPLIT_ALIASES.values()}
"""The folder and file names that are recognised as splits."""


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
