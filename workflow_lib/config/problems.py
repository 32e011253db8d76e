"""What is wrong with a config, each at its key and line."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.findings import Severity

Keys = tuple[str, ...]
Gate = Literal["linkage", "assets", "layering", "values", "parallelism", "memory"]


@dataclass(frozen=True)
class Problem:
    gate: Gate
    keys: Keys
    message: str
    """What is wrong, and then in its last sentence, the fix."""
    place: str | None = None
    severity: Severity = "error"

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.place, ".".join(self.keys), self.message]))

    def at(self, place: str | None) -> "Problem":
        return replace(self, place=self.place or place)

    @property
    def line(self) -> int | None:
        return int(number) if (number := (self.place or "").rpartition(":")[2]).isdecimal() else None

    def to_json(self) -> dict[str, object]:
        where = {"file": (self.place or "").removesuffix(f":{self.line}"), "line": self.line}
        fix = re.split(r"(?<=[.?])\s+(?=[A-Z`])", self.message)[-1]
        facts = {"key": ".".join(self.keys), "message": self.message, "fix": fix}
        return {"severity": self.severity, "gate": self.gate, **where, **facts}


class ConfigError(ShardlineError):
    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(dict.fromkeys(problems))
        super().__init__("\n".join(map(str, self.problems)))
