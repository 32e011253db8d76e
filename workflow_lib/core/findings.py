"""Collects the errors and warnings that are found in data, each with its location."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, Self

from pydantic import Field

from workflow_lib.core.settings import FrozenModel

MAX_LISTED_PER_KIND = 10
"""Further findings of one kind are only counted."""

Severity = Literal["error", "warning"]


class Finding(FrozenModel):
    """Describes one error or warning about the data."""

    severity: Severity
    kind: str
    """A short category, such as `leak`, by which findings are counted."""
    place: str
    """The location, such as `file:line`. It may be empty."""
    message: str

    def __str__(self) -> str:
        return f"{self.place}: {self.message}" if self.place else self.message


class Findings(FrozenModel):
    """Lists the first few findings of each kind and counts them all, so that the report on a bad file stays short."""

    listed: list[Finding] = Field(default_factory=list)
    """The first `MAX_LISTED_PER_KIND` findings of each kind, errors and warnings alike, in order of arrival."""
    totals: Counter[str] = Field(default_factory=Counter)
    """The number of findings of each kind, including those that are not listed."""

    def error(self, kind: str, place: str, message: str) -> None:
        """Records an error at `place`, such as `file:line`. Nothing is raised."""
        self.add("error", kind, place, message)

    def warn(self, kind: str, place: str, message: str) -> None:
        """Records a warning at `place`, such as `file:line`."""
        self.add("warning", kind, place, message)

    def add(self, severity: Severity, kind: str, place: str, message: str) -> None:
        """Counts a finding, and lists it unless `MAX_LISTED_PER_KIND` of its kind came before it."""
        self.totals[kind] += 1
        if self.totals[kind] <= MAX_LISTED_PER_KIND:
            self.listed.append(Finding(severity=severity, kind=kind, place=place, message=message))

    def extend(self, other: "Findings") -> None:
        """Adds the findings of `other`, including the counts of its unlisted ones."""
        for finding in other.listed:
            self.add(finding.severity, finding.kind, finding.place, finding.message)
        self.totals.update(other.totals - Counter(finding.kind for finding in other.listed))

    @classmethod
    def merge(cls, parts: Iterable["Findings"]) -> Self:
        """Returns the findings of all parts combined, in order."""
        merged = cls()
        for findings in parts:
            merged.extend(findings)
        return merged

    def with_severity(self, severity: Severity) -> list[Finding]:
        """Returns the listed findings of one severity, and then an "N more" entry for each kind that was cut short."""
        chosen = [finding for finding in self.listed if finding.severity == severity]
        for kind, listed in Counter(finding.kind for finding in chosen).items():
            if unlisted := self.totals[kind] - listed:
                message = f"{unlisted:,} more of the kind '{kind}'"
                chosen.append(Finding(severity=severity, kind=kind, place="", message=message))
        return chosen
