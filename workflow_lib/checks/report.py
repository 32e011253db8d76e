"""What the gates found."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from workflow_lib.config.problems import CheckGate, ConfigProblem

CHECK_CATEGORIES: tuple[CheckGate, ...] = get_args(CheckGate)


@dataclass
class CheckReport:
    problems: list[ConfigProblem] = field(default_factory=list)
    evidence: dict[CheckGate, list[str]] = field(default_factory=lambda: {gate: [] for gate in CHECK_CATEGORIES})
    skipped: dict[CheckGate, list[str]] = field(default_factory=lambda: {gate: [] for gate in CHECK_CATEGORIES})
    """What a gate could not look at, and why."""
    layer_patterns: dict[str, str] = field(default_factory=dict)
    """By run: the pattern of its model's layers."""

    @property
    def errors(self) -> list[ConfigProblem]:
        return [problem for problem in self.problems if problem.severity == "error"]

    def state(self, category: CheckGate) -> Literal["pass", "fail", "not run"]:
        if any(problem.gate == category for problem in self.errors):
            return "fail"
        return "not run" if self.skipped[category] else "pass"
