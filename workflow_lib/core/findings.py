"""Problems found in data, each with its place."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, Self

from pydantic import Field

from workflow_lib.core.settings import FrozenModel

MAX_LISTED_PER_KIND = 10

Severity = Literal["error", "warning"]


class Finding(FrozenModel):
    severity: Severity
    kind: str
    place: str
    message: str

    def __str__(self) -> str:
        return f"{self.place}: {self.message}" if self.place else self.message


class Findings(FrozenModel):
    """Lists the first few of each kind and counts them all, so a wholly bad file stays readable."""

    listed: list[Finding] = Field(default_factory=list)
    totals: Counter[str] = Field(default_factory=Counter)

    def error(self, kind: str, place: str, message: str) -> None:
        self.add("error", kind, place, message)

    def warn(self, kind: str, place: str, message: str) -> None:
        self.add("warning", kind, place, message)

    def add(self, severity: Severity, kind: str, place: str, message: str) -> None:
        self.totals[kind] += 1
        if self.totals[kind] <= MAX_LISTED_PER_KIND:
            self.listed.append(Finding(severity=severity, kind=kind, place=place, message=message))

    def extend(self, other: "Findings") -> None:
        for finding in other.listed:
            self.add(finding.severity, finding.kind, finding.place, finding.message)
        self.totals.update(other.totals - Counter(finding.kind for finding in other.listed))

    @classmethod
    def merge(cls, parts: Iterable["Findings"]) -> Self:
        merged = cls()
        for findings in parts:
            merged.extend(findings)
        return merged

    def with_severity(self, severity: Severity) -> list[Finding]:
        """With one last entry for each kind that has more than were listed."""
        chosen = [finding for finding in self.listed if finding.severity == severity]
        for kind, listed in Counter(finding.kind for finding in chosen).items():
            if unlisted := self.totals[kind] - listed:
                message = f"{unlisted:,} more of the kind '{kind}'"
                chosen.append(Finding(severity=severity, kind=kind, place="", message=message))
        return chosen
