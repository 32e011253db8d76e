"""`steps.jsonl`: every step once, however often training was interrupted."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workflow_lib.core.digests import digest_value


def digest_sample_keys(keys: list[str]) -> str:
    return digest_value(sorted(keys))[:16]


def read_step_log(path: Path) -> Iterator[dict[str, Any]]:
    """Stops at a line that a kill cut short."""
    if path.exists():
        with path.open("rb") as lines:
            yield from (json.loads(line) for line in lines if line.endswith(b"\n"))


class StepLog:
    """A JSON line for each of some steps, in order."""

    def __init__(self, path: Path, resume_step: int) -> None:
        """Drops the lines after the checkpoint that training goes on from, since those steps are done again."""
        self._path = path
        path.touch()
        with path.open("r+b") as file:
            kept = 0
            for line in file:
                if not line.endswith(b"\n") or b"\0" in line or json.loads(line)["step"] > resume_step:
                    break
                kept += len(line)
            file.truncate(kept)

    def append(self, entry: dict[str, Any]) -> None:
        try:
            with self._path.open("ab") as file:
                file.write(json.dumps(entry).encode() + b"\n")
        except OSError as error:
            error.filename = str(self._path)
            raise
