"""Records of several lines, which a missing delimiter would otherwise let grow without end."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from workflow_lib.core import limits
from workflow_lib.sources.text import read_lines, too_long


class RecordMeter:
    """Gives a file's lines to a reader whose records have several, and refuses a record that does not end."""

    def __init__(self, lines: Iterable[tuple[int, str]], name: str, fix: str) -> None:
        self._lines, self._name, self._fix = lines, name, fix
        self.begin_record()

    def begin_record(self) -> None:
        self._count = self._characters = 0

    def __iter__(self) -> Iterator[tuple[int, str]]:
        for number, line in self._lines:
            self._count += 1
            self._characters += len(line)
            if self._count > limits.RECORD_LINES or self._characters > limits.RECORD_CHARACTERS:
                raise too_long(f"{self._name}:{number - self._count + 1}", self._fix)
            yield number, line


def read_whole(path: Path, name: str, encoding: str) -> list[str]:
    """The lines of a file that is one record."""
    return [line for _, line in RecordMeter(read_lines(path, name, encoding), name, "Cut it into several files.")]
