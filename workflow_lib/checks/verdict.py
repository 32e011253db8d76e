"""What the gates found."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from workflow_lib.config.problems import Gate, Problem

GATES: tuple[Gate, ...] = get_args(Gate)


@dataclass
class Verdict:
    problems: list[Problem] = field(default_factory=list)
    evidence: dict[Gate, list[str]] = field(default_factory=lambda: {gate: [] for gate in GATES})
    not_run: dict[Gate, list[str]] = field(default_factory=lambda: {gate: [] for gate in GATES})
    """What a gate could not look at, and why."""
    layers: dict[str, str] = field(default_factory=dict)
    """By run: the pattern of its model's layers."""

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]

    def state(self, gate: Gate) -> Literal["pass", "fail", "not run"]:
        if any(problem.gate == gate for problem in self.errors):
            return "fail"
        return "not run" if self.not_run[gate] else "pass"
