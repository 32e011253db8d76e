"""What is wrong with a config, each at its key and line."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.findings import Severity

KeyPath = tuple[str, ...]
CheckGate = Literal["linkage", "assets", "layering", "values", "parallelism", "memory"]


@dataclass(frozen=True)
class ConfigProblem:
    gate: CheckGate
    keys: KeyPath
    message: str
    """What is wrong, and then in its last sentence, the fix."""
    location: str | None = None
    severity: Severity = "error"

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.location, ".".join(self.keys), self.message]))

    def with_default_location(self, location: str | None) -> "ConfigProblem":
        return replace(self, location=self.location or location)

    @property
    def line(self) -> int | None:
        return int(number) if (number := (self.location or "").rpartition(":")[2]).isdecimal() else None

    def to_json(self) -> dict[str, object]:
        where = {"file": (self.location or "").removesuffix(f":{self.line}"), "line": self.line}
        fix = re.split(r"(?<=[.?])\s+(?=[A-Z`])", self.message)[-1]
        facts = {"key": ".".join(self.keys), "message": self.message, "fix": fix}
        return {"severity": self.severity, "gate": self.gate, **where, **facts}


class ConfigError(ShardlineError):
    def __init__(self, problems: Iterable[ConfigProblem]) -> None:
        self.problems = list(dict.fromkeys(problems))
        super().__init__("\n".join(map(str, self.problems)))
