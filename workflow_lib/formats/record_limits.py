"""Records of several lines, which a missing delimiter would otherwise let grow without end."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from workflow_lib.core import limits
from workflow_lib.sources.text import read_lines, record_too_long_error


class RecordSizeLimiter:
    """Gives a file's lines to a reader whose records have several, and refuses a record that does not end."""

    def __init__(self, lines: Iterable[tuple[int, str]], name: str, hint: str) -> None:
        self._lines, self._name, self._hint = lines, name, hint
        self.begin_record()

    def begin_record(self) -> None:
        self._num_lines = self._num_chars = 0

    def __iter__(self) -> Iterator[tuple[int, str]]:
        for number, line in self._lines:
            self._num_lines += 1
            self._num_chars += len(line)
            if self._num_lines > limits.MAX_RECORD_LINES or self._num_chars > limits.MAX_RECORD_CHARS:
                raise record_too_long_error(f"{self._name}:{number - self._num_lines + 1}", self._hint)
            yield number, line


def read_record_lines(path: Path, name: str, encoding: str) -> list[str]:
    """The lines of a file that is one record."""
    return [line for _, line in RecordSizeLimiter(read_lines(path, name, encoding), name, "Cut it into several files.")]
