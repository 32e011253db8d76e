"""Mends the quoting of the command with which Snakemake starts itself on a node."""

import shlex
import sys
from functools import cache
from typing import Any

from snakemake_interface_executor_plugins import utils
from snakemake_interface_executor_plugins.executors.real import RealExecutor


@cache  # once, however many modules are ours
def quote_job_commands() -> None:
    """Snakemake leaves Python's path bare, which breaks at a space, and quotes other paths with `repr`, which a shell
    misreads once they hold both kinds of quotes. It has no hook, so this wraps the two functions."""
    stock_value, stock_command = utils.format_cli_value, RealExecutor.format_job_exec

    def value(value: Any, quote: bool = False, base64_encode: bool = False) -> str:
        if isinstance(value, str) and quote and not base64_encode and not utils.is_quoted(value):
            return shlex.quote(value)
        return str(stock_value(value, quote, base64_encode))

    def command(executor: Any, job: Any) -> str:
        start = "{} -m snakemake".format
        return str(stock_command(executor, job)).replace(start(sys.executable), start(shlex.quote(sys.executable)), 1)

    utils.format_cli_value, RealExecutor.format_job_exec = value, command
