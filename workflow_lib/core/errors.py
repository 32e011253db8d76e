"""Errors that a user can fix, and so are shown without a traceback."""

import difflib
from collections.abc import Iterable


class ShardlineError(Exception):
    """The message names the place and the fix."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them."""
    known = sorted(choices)
    by_lower = {choice.lower(): choice for choice in known}
    if nearest := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean '{by_lower[nearest[0]]}'?"
    return f"Choose from: {', '.join(known)}." if known else "None is defined."


def format_error(error: ShardlineError | OSError | MemoryError) -> str:
    """An operating system error is a problem with the user's files, disk or memory, not a bug."""
    if isinstance(error, MemoryError):
        return "Out of memory. Raise `cluster.cpu_jobs.memory_gb`, or lower the dataset's `shard_samples`."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error)
