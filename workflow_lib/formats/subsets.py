"""For a source that has splits of its own: which of them a split of the config means."""

from collections.abc import Collection

from workflow_lib.core.errors import ShardlineError

EVERYTHING = "all"
_SAME = {"val": "validation", "valid": "validation", "dev": "validation", "training": "train", "testing": "test"}
SPLIT_NAMES = {*_SAME, *_SAME.values()}


def choose_subset(wanted: str | None, own: Collection[str], source: str) -> str | None:
    """None for all of it. Taking all of several splits for `train` would train on the held-out ones."""
    if wanted in (None, EVERYTHING) or len(own) < 2:
        return None
    for name in own:
        if _SAME.get(name, name) == _SAME.get(str(wanted), wanted):
            return name
    raise ShardlineError(
        f"{source} has the splits {', '.join(own)}, but no '{wanted}'. "
        f"Call your split as one of them, or `{EVERYTHING}` to take them together."
    )
