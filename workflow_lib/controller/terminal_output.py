"""Shortens what Snakemake prints while it runs Shardline's rules to a line for each stage. Its log file stays whole."""

import logging
from collections import Counter
from collections.abc import Mapping

from snakemake_interface_logger_plugins.common import LogEvent

from workflow_lib.core.console import console
from workflow_lib.core.formatting import format_count

_KEPT_MESSAGES = ("Nothing to be done", "Complete log", "Terminating", "Will exit", "Creating conda", "Pulling")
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
        self.unannounced = Counter[str]()
        """The number of jobs of each rule that has not had its line yet. Jobs that go to SLURM are not counted."""

    def filter(self, record: logging.LogRecord) -> bool:
        """Returns whether to print one of Snakemake's messages."""
        if getattr(record, "event", None) == LogEvent.JOB_INFO:
            rule = vars(record)["rule_name"]
            if count := self.unannounced.pop(rule, 0):
                jobs = f" ({format_count(count, 'job')})" if count > 1 else ""
                console.print(f"> {self._stages[rule]}{jobs}", style="bold")
            return rule not in self._stages and bool(vars(record)["output"])
        if record.levelno > logging.INFO:
            return not str(record.msg).startswith(_DROPPED_WARNINGS)
        return str(record.msg).startswith(_KEPT_MESSAGES)
