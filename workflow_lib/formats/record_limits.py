"""Limits the size of multi-line records, which a missing delimiter would otherwise let grow without end."""

from collections.abc import Iterator
from pathlib import Path

from workflow_lib.core import limits
from workflow_lib.sources.text import read_lines, record_too_long_error


class RecordSizeLimiter:
    """Iterates over a text file's numbered lines, and raises once a record has too many lines or characters.

    The caller marks each record's start with `begin_record`. The error message ends in `hint`.
    """

    def __init__(self, path: Path, name: str, encoding: str, hint: str) -> None:
        self._lines, self._name, self._hint = read_lines(path, name, encoding), name, hint
        self.begin_record()

    def begin_record(self) -> None:
        """Resets the counts of lines and characters."""
        self._num_lines = self._num_chars = 0

    def __iter__(self) -> Iterator[tuple[int, str]]:
        for number, line in self._lines:
            self._num_lines += 1
            self._num_chars += len(line)
            if self._num_lines > limits.MAX_RECORD_LINES or self._num_chars > limits.MAX_RECORD_CHARS:
                raise record_too_long_error(f"{self._name}:{number - self._num_lines + 1}", self._hint)
            yield number, line


def read_record_lines(path: Path, name: str, encoding: str) -> list[str]:
    """Returns the lines of a file that is one record. Raises if the file exceeds the limits for a record."""
    return [line for _, line in RecordSizeLimiter(path, name, encoding, "Split the file into several.")]
