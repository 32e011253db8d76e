"""The two reports, as Markdown."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from workflow_lib.checks.verdict import GATES, Verdict
from workflow_lib.core.redaction import HIDDEN, redact_settings
from workflow_lib.migrate.translation import UNKNOWN_SETTING, Row

_FREE_TEXT = re.compile(r"(env|command|container|remark)\.|.*_extra\.")
_PLAIN = re.compile(r"|true|false|none|null|auto|-?\d{1,5}(\.\d+)?(e[+-]?\d+)?", re.IGNORECASE)


class GateResult(NamedTuple):
    name: str
    problems: Sequence[str] = ()
    evidence: Sequence[str] = ()
    not_run: Sequence[str] = ()

    @property
    def state(self) -> Literal["pass", "fail", "not run"]:
        return "fail" if self.problems else "not run" if self.not_run else "pass"


def gate_results(verdict: Verdict) -> Iterator[GateResult]:
    for gate in GATES:
        own = [problem for problem in verdict.problems if problem.gate == gate]
        warnings = [f"warning: {problem}" for problem in own if problem.severity == "warning"]
        errors = [str(problem) for problem in own if problem.severity == "error"]
        yield GateResult(gate, errors, [*verdict.evidence[gate], *warnings], verdict.not_run[gate])


def mapping_table(title: str, rows: Sequence[Row]) -> str:
    order = {"unsupported": 0, "mapped": 1, "not needed": 2}
    counts = ", ".join(f"{sum(row.status == status for row in rows)} {status}" for status in order)
    lines = [f"# {title}", "", f"{counts}. A setting at `default` is one that the source leaves to its tool.", ""]
    lines += ["| Setting | Value | At | Status | Becomes | Why |", "|---|---|---|---|---|---|"]
    for name, value, place, status, targets, why in sorted(rows, key=lambda row: order[row.status]):
        cells = [_code(name), _code(value), place.rpartition("/")[2], status, ", ".join(map(_code, targets)), why]
        lines.append(f"| {' | '.join(' '.join(cell.split()).replace('|', chr(92) + '|') for cell in cells)} |")
    return "\n".join([*lines, ""])


def without_secrets(row: Row, key: str) -> Row:
    """Hides the values that may be secrets, such as those of unknown settings, variables and commands."""
    is_known = row.status == "unsupported" and row.why != UNKNOWN_SETTING and not _FREE_TEXT.match(key)
    if row.status == "mapped" or is_known:
        return row._replace(value=redact_settings(row.value, row.name.rpartition(" ")[2].lstrip("-")))
    return row if _PLAIN.fullmatch(row.value) else row._replace(value=HIDDEN)


def gate_report(gates: Sequence[GateResult]) -> str:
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


def _code(text: str) -> str:
    return f"`{text[:200].replace('`', chr(39))}`" if text.strip() else ""
