"""Defines the error for problems that a user can fix, which is shown without a traceback."""

import difflib
from collections.abc import Iterable


class ShardlineError(Exception):
    """Reports a problem that the user can fix. The message names the place and the fix."""


class TrainingStoppedError(ShardlineError):
    """Reports that a training has saved and stopped as it was told to. Its job fails, but nothing is wrong."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that suggests the choice nearest to `word`, or lists all choices if none is near."""
    known = sorted(choices)
    by_lower = {choice.lower(): choice for choice in known}
    if nearest := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean '{by_lower[nearest[0]]}'?"
    return f"Choose from: {', '.join(known)}." if known else "None is defined."


def format_error(error: ShardlineError | OSError | MemoryError) -> str:
    """Returns the message to print for an error. An OS or memory error is the user's to fix, and not a bug."""
    if isinstance(error, MemoryError):
        return "Out of memory. Raise `cluster.cpu_jobs.memory_gb`, or lower the dataset's `shard_samples`."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return str(error)
