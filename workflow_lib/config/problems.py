"""Represents the errors and warnings about a config, each with its key and line."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.findings import Severity

KeyPath = tuple[str, ...]
"""Holds the keys that lead from the top of the config to one value."""
CheckGate = Literal["linkage", "assets", "layering", "values", "parallelism", "memory"]
"""Names the category, called a gate, under which `shardline check` reports a problem.

- linkage: a format, task, engine, dataset or model type is not known, or a plugin cannot be imported.
- assets: a data file or model is missing, or `cutoff_len`, the tokenizer or `overrides` do not fit the model.
- layering: a key is unknown, in the wrong block or given twice, or the file is not YAML.
- values: a value has the wrong type or range, or contradicts another value.
- parallelism: the parallel sizes, the precision or a module pattern do not fit the run or its model.
- memory: a rank's estimated memory does not fit.
"""


@dataclass(frozen=True)
class ConfigProblem:
    """Describes one error or warning about a config key."""

    gate: CheckGate
    keys: KeyPath
    message: str
    """Says what is wrong. The last sentence gives the fix."""
    location: str | None = None
    """Where the key was written: usually `file:line`, or else a file or `--config`."""
    severity: Severity = "error"

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.location, ".".join(self.keys), self.message]))

    def with_default_location(self, location: str | None) -> "ConfigProblem":
        """Returns a copy that has `location`, unless the problem already has a location."""
        return replace(self, location=self.location or location)

    @property
    def line(self) -> int | None:
        """Returns the line number in `location`, if there is one."""
        number = (self.location or "").rpartition(":")[2]
        return int(number) if number.isdecimal() else None

    def to_json(self) -> dict[str, object]:
        """Returns the problem's entry in `shardline check --json`."""
        where = {"file": (self.location or "").removesuffix(f":{self.line}"), "line": self.line}
        fix = re.split(r"(?<=[.?])\s+(?=[A-Z`])", self.message)[-1]
        facts = {"key": ".".join(self.keys), "message": self.message, "fix": fix}
        return {"severity": self.severity, "gate": self.gate, **where, **facts}


class ConfigError(ShardlineError):
    """Reports all of a config's problems at once, one on each line and without repeats."""

    def __init__(self, problems: Iterable[ConfigProblem]) -> None:
        self.problems = list(dict.fromkeys(problems))
        super().__init__("\n".join(map(str, self.problems)))
