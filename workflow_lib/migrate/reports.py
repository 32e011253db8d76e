"""The two reports, as Markdown."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from workflow_lib.checks.report import CHECK_CATEGORIES, CheckReport
from workflow_lib.core.redaction import REDACTED, redact_settings
from workflow_lib.migrate.translation import UNKNOWN_SETTING_REASON, MappingRow

_FREE_TEXT_KEY = re.compile(r"(env|command|container|remark)\.|.*_extra\.")
_NON_SECRET_VALUE = re.compile(r"|true|false|none|null|auto|-?\d{1,5}(\.\d+)?(e[+-]?\d+)?", re.IGNORECASE)


class GateResult(NamedTuple):
    name: str
    problems: Sequence[str] = ()
    evidence: Sequence[str] = ()
    not_run: Sequence[str] = ()

    @property
    def state(self) -> Literal["pass", "fail", "not run"]:
        return "fail" if self.problems else "not run" if self.not_run else "pass"


def iter_gate_results(verdict: CheckReport) -> Iterator[GateResult]:
    for gate in CHECK_CATEGORIES:
        own = [problem for problem in verdict.problems if problem.gate == gate]
        warnings = [f"warning: {problem}" for problem in own if problem.severity == "warning"]
        errors = [str(problem) for problem in own if problem.severity == "error"]
        yield GateResult(gate, errors, [*verdict.evidence[gate], *warnings], verdict.skipped[gate])


def render_mapping_table(title: str, rows: Sequence[MappingRow]) -> str:
    order = {"unsupported": 0, "mapped": 1, "not needed": 2}
    counts = ", ".join(f"{sum(row.status == status for row in rows)} {status}" for status in order)
    lines = [f"# {title}", "", f"{counts}. A setting at `default` is one that the source leaves to its tool.", ""]
    lines += ["| Setting | Value | At | Status | Becomes | Why |", "|---|---|---|---|---|---|"]
    for name, value, place, status, targets, why in sorted(rows, key=lambda row: order[row.status]):
        cells = [
            _format_inline_code(name),
            _format_inline_code(value),
            place.rpartition("/")[2],
            status,
            ", ".join(map(_format_inline_code, targets)),
            why,
        ]
        lines.append(f"| {' | '.join(' '.join(cell.split()).replace('|', chr(92) + '|') for cell in cells)} |")
    return "\n".join([*lines, ""])


def redact_row(row: MappingRow, key: str) -> MappingRow:
    """Hides the values that may be secrets, such as those of unknown settings, variables and commands."""
    is_known = row.status == "unsupported" and row.why != UNKNOWN_SETTING_REASON and not _FREE_TEXT_KEY.match(key)
    if row.status == "mapped" or is_known:
        return row._replace(value=redact_settings(row.value, row.name.rpartition(" ")[2].lstrip("-")))
    return row if _NON_SECRET_VALUE.fullmatch(row.value) else row._replace(value=REDACTED)


def render_gate_report(gates: Sequence[GateResult]) -> str:
    lines = ["# Checks", "", "| Gate | Result |", "|---|---|", *(f"| {gate.name} | {gate.state} |" for gate in gates)]
    for gate in gates:
        facts = [
            *(f"**Failed:** {each}" for each in gate.problems),
            *(f"Not run: {each}" for each in gate.not_run),
            *gate.evidence,
        ]
        lines += [
            "",
            f"## {gate.name}: {gate.state}",
            "",
            *(f"- {fact}" for fact in facts or ["No problem was found."]),
        ]
    return "\n".join([*lines, ""])


def _format_inline_code(text: str) -> str:
    return f"`{text[:200].replace('`', chr(39))}`" if text.strip() else ""
