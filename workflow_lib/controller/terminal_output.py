"""Shortens what Snakemake prints while it runs Shardline's rules to a line for each stage. Its log file stays whole."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from snakemake_interface_logger_plugins.common import LogEvent

from workflow_lib.core.console import console
from workflow_lib.core.formatting import format_count

_KEPT_MESSAGES = re.compile(
    r"Nothing to be done|Complete log|Terminating|Will exit|Creating conda|Pulling|Job \d+ has been sub"
)
"""How Snakemake's notices begin that are still shown, beside its warnings and errors."""
_DROPPED_WARNINGS = ("No SLURM account given", "No account was given", "Unable to guess SLURM account")
"""How the SLURM executor's warnings begin on a cluster that needs no account. Where one is needed, sbatch says so."""


class StageLines(logging.Filter):
    """Drops Snakemake's notices, and prints a line when a stage's first job starts. The user's own rules show as usual.

    `stages` maps the name of each of Shardline's rules to its stage.
    """

    def __init__(self, stages: Mapping[str, str]) -> None:
        super().__init__()
        self._stages = stages
        self._unannounced = Counter[str]()

    def expect(self, jobs: Iterable[Any]) -> None:
        """Counts Snakemake's jobs that will run on this machine. Those that go to SLURM get no line here."""
        self._unannounced.update(job.name for job in jobs if job.name in self._stages)

    def filter(self, record: logging.LogRecord) -> bool:
        """Returns whether to print one of Snakemake's messages."""
        if getattr(record, "event", None) == LogEvent.JOB_INFO:
            rule = vars(record)["rule_name"]
            if count := self._unannounced.pop(rule, 0):
                jobs = f" ({format_count(count, 'job')})" if count > 1 else ""
                console.print(f"> {self._stages[rule]}{jobs}", style="bold")
            return rule not in self._stages and bool(vars(record)["output"])
        if record.levelno > logging.INFO:
            return not str(record.msg).startswith(_DROPPED_WARNINGS)
        return bool(_KEPT_MESSAGES.match(str(record.msg)))
