"""For a source that has splits of its own: which of them a split of the config means."""

from collections.abc import Collection

from workflow_lib.core.errors import ShardlineError

ALL_SPLITS = "all"
_SPLIT_ALIASES = {
    "val": "validation",
    "valid": "validation",
    "dev": "validation",
    "training": "train",
    "testing": "test",
}
KNOWN_SPLIT_NAMES = {*_SPLIT_ALIASES, *_SPLIT_ALIASES.values()}


def match_source_split(requested: str | None, available: Collection[str], source: str) -> str | None:
    """None for all of it. Taking all of several splits for `train` would train on the held-out ones."""
    if requested in (None, ALL_SPLITS) or len(available) < 2:
        return None
    for name in available:
        if _SPLIT_ALIASES.get(name, name) == _SPLIT_ALIASES.get(str(requested), requested):
            return name
    raise ShardlineError(
        f"{source} has the splits {', '.join(available)}, but no '{requested}'. "
        f"Call your split as one of them, or `{ALL_SPLITS}` to take them together."
    )
