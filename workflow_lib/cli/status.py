"""Implements `shardline status`."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Annotated

from rich.live import Live
from rich.text import Text
from typer import BadParameter, Option

from workflow_lib.cli.common import ConfigFilesOption, JsonOption, print_json, stdout
from workflow_lib.controller.status import JobStatus, RunStatus, collect_run_statuses
from workflow_lib.core.errors import ShardlineError, format_error
from workflow_lib.core.formatting import format_duration

WATCH_SECONDS = 10
"""The pause between two updates under `--watch`, each of which calls `squeue` once."""
MAX_JOBS_SHOWN = 4
_STATE_COLOURS = {"finished": "green", "running": "cyan", "stale": "yellow", "stopped": "yellow", "failed": "red"}


def status(
    watch: Annotated[bool, Option("--watch", help="Keep the status on screen until Ctrl-C.")] = False,
    configfile: ConfigFilesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show each run's state, progress and SLURM jobs, and what would rerun and why."""
    if watch and (as_json or not stdout.is_terminal):
        raise BadParameter("it needs a terminal, and cannot print JSON.", param_hint="--watch")
    runs = collect_run_statuses(configfile or [])
    if as_json:
        print_json([run.model_dump() for run in runs])
    elif not watch:
        stdout.print(_render(runs))
    else:
        with suppress(KeyboardInterrupt), Live(_render(runs), console=stdout, auto_refresh=False) as live:
            while True:
                time.sleep(WATCH_SECONDS)
                try:
                    live.update(_render(collect_run_statuses(configfile or [])), refresh=True)
                except (ShardlineError, OSError) as error:  # as while the config is edited, or a job replaces a file
                    live.update(Text(f"Error: {format_error(error)}", "red"), refresh=True)


def _render(runs: list[RunStatus]) -> Text:
    width, lines = max((len(run.run) for run in runs), default=0), list[Text]()
    for run in runs:
        progress = f"step {run.step:,} of {run.steps:,}  {run.identity}" if run.steps is not None else ""
        state = (f"{run.state:<8}", _STATE_COLOURS.get(run.state, ""))
        lines.append(Text.assemble((f"{run.run:<{width}}  ", "bold"), state, f"  {progress}".rstrip()))
        lines += [Text(f"  {line}") for line in _iter_details(run) if line]
    if any(run.state == "stale" and "train" in run.reruns for run in runs):
        lines.append(Text("\n`train` takes no step, and no GPU, where the store already holds its result."))
    return Text("\n").join(lines) if runs else Text("The config has no runs.")


def _iter_details(run: RunStatus) -> Iterator[str | None]:
    yield run.reason
    if run.seconds_left is not None:
        left = format_duration(run.seconds_left)
        yield f"loss {run.loss:.4f}  {run.tokens_per_second:,.0f} tokens/s  {left} of steps left"
    yield from map(_describe_job, run.jobs[:MAX_JOBS_SHOWN])
    if states := Counter(job.state for job in run.jobs[MAX_JOBS_SHOWN:]):
        yield "further jobs: " + ", ".join(f"{count:,} {state}" for state, count in states.items())
    yield from (f"It will train again: {why}." for why in run.corrections)
    yield run.older_code


def _describe_job(job: JobStatus) -> str:
    text = f"job {job.id} {job.name}  {job.state}" + (f" ({job.reason})" if job.reason else "")
    if not job.start:
        return text
    start = f"{datetime.fromtimestamp(job.start).astimezone():%Y-%m-%d %H:%M}"
    return f"{text}, expected to start at {start}" if job.state == "pending" else f"{text} since {start}"
