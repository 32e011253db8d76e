"""The results of `shardline check`, by category."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from workflow_lib.config.problems import CheckGate, ConfigProblem

CHECK_CATEGORIES: tuple[CheckGate, ...] = get_args(CheckGate)
"""The categories of checks, which the command's output calls gates.

`linkage` checks that the named formats, tasks, engines, datasets, plugins and model types are known, and `assets` that
the files and models exist. `layering` checks that each key is known and in its place, and `values` that its value is
allowed. `parallelism` checks module patterns and parallel sizes against the model, and `memory` whether a rank will
fit.
"""


@dataclass
class CheckReport:
    """Collects the problems that the checks find, and says what was and was not checked."""

    problems: list[ConfigProblem] = field(default_factory=list)
    """The errors and the warnings, of all categories."""
    evidence: dict[CheckGate, list[str]] = field(default_factory=lambda: {gate: [] for gate in CHECK_CATEGORIES})
    """Maps each category to lines that say what was checked."""
    skipped: dict[CheckGate, list[str]] = field(default_factory=lambda: {gate: [] for gate in CHECK_CATEGORIES})
    """Maps each category to lines that say what could not be checked, and why."""
    layer_patterns: dict[str, str] = field(default_factory=dict)
    """Maps each run to the module pattern of its model's layers, such as `bert.encoder.layer.{*}`."""

    @property
    def errors(self) -> list[ConfigProblem]:
        """The problems that are not just warnings."""
        return [problem for problem in self.problems if problem.severity == "error"]

    def state(self, category: CheckGate) -> Literal["pass", "fail", "not run"]:
        """Returns "fail" if the category has an error, "not run" if any of its checks was skipped, or else "pass"."""
        if any(problem.gate == category for problem in self.errors):
            return "fail"
        return "not run" if self.skipped[category] else "pass"
