"""Writes and reads logs such as `steps.jsonl`, which hold each step once, however often training was interrupted."""

import json
from collections import deque
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

from workflow_lib.core.digests import digest_value


def digest_sample_keys(keys: list[str]) -> str:
    """Returns a digest of a step's samples that does not depend on their order, or on how ranks shared them.

    The log records it as `batch_digest`, so that an audit can confirm which samples the step trained on.
    """
    return digest_value(sorted(keys))[:16]


def read_step_log(path: Path) -> Iterator[dict[str, Any]]:
    """Yields a log's entries up to the first damaged line. A missing file has none."""
    return map(json.loads, _iter_intact_lines(path))


def read_last_steps(path: Path, count: int) -> list[dict[str, Any]]:
    """Returns the last `count` entries of a log, or fewer, without parsing the earlier ones."""
    return [json.loads(line) for line in deque(_iter_intact_lines(path), maxlen=count)]


class StepLog:
    """Appends entries to a log as JSON lines, in the order of their `step`."""

    def __init__(self, path: Path, resume_step: int) -> None:
        """Drops the entries after `resume_step`, since those steps are trained again."""
        self._path = path
        kept = takewhile(lambda line: json.loads(line)["step"] <= resume_step, _iter_intact_lines(path))
        with path.open("ab") as file:
            file.truncate(sum(map(len, kept)))

    def append(self, entry: dict[str, Any]) -> None:
        """Adds one line. An OSError, as from a full disk, is given the log's path."""
        try:
            with self._path.open("ab") as file:
                file.write(json.dumps(entry).encode() + b"\n")
        except OSError as error:
            error.filename = str(self._path)
            raise


def _iter_intact_lines(path: Path) -> Iterator[bytes]:
    """Yields lines until one that a kill cut short, or that a power loss filled with NUL bytes."""
    if path.exists():
        with path.open("rb") as lines:
            yield from takewhile(lambda line: line.endswith(b"\n") and b"\0" not in line, lines)
