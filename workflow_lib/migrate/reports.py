"""Renders a migration's two Markdown reports: the mapping table, and the results of the gates (groups of checks)."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from workflow_lib.checks.report import CHECK_CATEGORIES, CheckReport
from workflow_lib.core.redaction import REDACTED, redact_settings
from workflow_lib.migrate.translation import UNKNOWN_SETTING_REASON, MappingRow

_FREE_TEXT_KEY = re.compile(r"(env|command|container|unresolved)\.|.*_extra\.")
_NON_SECRET_VALUE = re.compile(r"|true|false|none|null|auto|-?\d{1,5}(\.\d+)?(e[+-]?\d+)?", re.IGNORECASE)


class GateResult(NamedTuple):
    """Holds one gate's outcome: its failures, the facts that it verified, and why any check was not run."""

    name: str
    problems: Sequence[str] = ()
    evidence: Sequence[str] = ()
    not_run: Sequence[str] = ()

    @property
    def state(self) -> Literal["pass", "fail", "not run"]:
        """Returns "fail" if there is a problem, "not run" if any check was skipped, and else "pass"."""
        return "fail" if self.problems else "not run" if self.not_run else "pass"


def iter_gate_results(report: CheckReport) -> Iterator[GateResult]:
    """Yields one result per gate of a config check. Warnings are listed as evidence, and fail no gate."""
    for gate in CHECK_CATEGORIES:
        problems = [problem for problem in report.problems if problem.gate == gate]
        warnings = [f"warning: {problem}" for problem in problems if problem.severity == "warning"]
        errors = [str(problem) for problem in problems if problem.severity == "error"]
        yield GateResult(gate, errors, [*report.evidence[gate], *warnings], report.skipped[gate])


def render_mapping_table(title: str, rows: Sequence[MappingRow]) -> str:
    """Returns the mapping table as a Markdown page, with the unsupported settings first."""
    order = {"unsupported": 0, "mapped": 1, "not needed": 2}
    counts = ", ".join(f"{sum(row.status == status for row in rows)} {status}" for status in order)
    lines = [f"# {title}", "", f"{counts}. A setting at `default` is one that the source leaves to its tool.", ""]
    lines += ["| Setting | Value | At | Status | Becomes | Why |", "|---|---|---|---|---|---|"]
    for name, value, place, status, targets, why in sorted(rows, key=lambda row: order[row.status]):
        becomes = ", ".join(map(_format_inline_code, targets))
        cells = [_format_inline_code(name), _format_inline_code(value), place.rpartition("/")[2], status, becomes, why]
        lines.append("| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |")
    return "\n".join([*lines, ""])


def redact_row(row: MappingRow, key: str) -> MappingRow:
    """Returns the row with its value hidden if the value may be a secret. `key` is the setting's normalised key.

    Variables, commands, and settings that are unknown or not needed show only switches and small numbers.
    """
    is_known = row.status == "unsupported" and row.why != UNKNOWN_SETTING_REASON and not _FREE_TEXT_KEY.match(key)
    if row.status == "mapped" or is_known:
        return row._replace(value=redact_settings(row.value, row.name.rpartition(" ")[2].lstrip("-")))
    return row if _NON_SECRET_VALUE.fullmatch(row.value) else row._replace(value=REDACTED)


def render_gate_report(gates: Sequence[GateResult]) -> str:
    """Returns a Markdown page with a summary table, and then a section for each gate."""
    lines = ["# Checks", "", "| Gate | Result |", "|---|---|", *(f"| {gate.name} | {gate.state} |" for gate in gates)]
    for gate in gates:
        facts = [f"**Failed:** {problem}" for problem in gate.problems]
        facts += [*(f"Not run: {why}" for why in gate.not_run), *gate.evidence]
        lines += ["", f"## {gate.name}: {gate.state}", ""]
        lines += [f"- {fact}" for fact in facts or ["No problem was found."]]
    return "\n".join([*lines, ""])


def _format_inline_code(text: str) -> str:
    return "`" + text[:200].replace("`", "'") + "`" if text.strip() else ""
