"""`shardline status` and `shardline gc`."""

from typing import Annotated

import typer
from rich.text import Text

from workflow_lib.cli.common import ConfigFilesOption, JsonOption, print_json, stdout
from workflow_lib.config.loading import load_config, make_config_name
from workflow_lib.config.snapshot import ConfigSnapshot, DigestCache
from workflow_lib.controller.garbage_collection import find_garbage
from workflow_lib.controller.status import collect_run_statuses
from workflow_lib.core.formatting import format_bytes

_STATE_COLOURS = {"finished": "green", "running": "cyan", "stale": "yellow", "stopped": "yellow", "failed": "red"}


def status(configfile: ConfigFilesOption = None, as_json: JsonOption = False) -> None:
    """Show each run's state and progress, and what would rerun and why."""
    runs = collect_run_statuses(configfile or [])
    if as_json:
        print_json([run.model_dump() for run in runs])
        return
    width = max((len(run.run) for run in runs), default=0)
    for run in runs:
        progress = f"step {run.step:,} of {run.steps:,}  {run.identity}" if run.steps is not None else ""
        state = (f"{run.state:<8}", _STATE_COLOURS.get(run.state, ""))
        stdout.print(Text.assemble((f"{run.run:<{width}}  ", "bold"), state, f"  {progress}".rstrip()))
        for line in filter(
            None, [run.reason, *(f"It will train again: {why}." for why in run.corrections), run.older_code]
        ):
            stdout.print(f"  {line}")
    if any(run.state == "stale" and "train" in run.reruns for run in runs):
        stdout.print("\n`train` takes no step, and no GPU, where the store already holds its result.")
    if not runs:
        stdout.print("The config has no runs.")


def gc(
    delete: Annotated[bool, typer.Option("--delete", help="Really delete what is listed.")] = False,
    keep: Annotated[
        list[str] | None, typer.Option(help="A run, identity or checkpoint that stays, with its lineage. Repeatable.")
    ] = None,
    drop: Annotated[
        list[str] | None,
        typer.Option(help="A run or identity that goes, though it may be current in another config. Repeatable."),
    ] = None,
    checkpoints: Annotated[
        bool, typer.Option("--checkpoints", help="Also the step-N folders of trainings that have a final model.")
    ] = False,
    configfile: ConfigFilesOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the shards, caches and trainings that nothing needs any more. With --delete, free them."""
    snapshot = ConfigSnapshot.from_config(
        load_config(configfile or []), DigestCache(), make_config_name(configfile or [])
    )
    garbage = find_garbage(snapshot, keep or [], drop or [], checkpoints)
    total = sum(each.freed_bytes for each in garbage)
    for each in garbage:
        if delete:
            each.delete()
        if not as_json:
            stdout.print(f"{format_bytes(each.freed_bytes):>9}  {each.path}  ({each.reason})")
    if as_json:
        listed = [{"path": str(each.path), "bytes": each.freed_bytes, "why": each.reason} for each in garbage]
        print_json({"deleted": delete, "bytes": total, "garbage": listed})
    elif not garbage:
        stdout.print("There is nothing to free.")
    elif delete:
        stdout.print(f"Freed {format_bytes(total)}.")
    else:
        stdout.print(
            f"This would free {format_bytes(total)}. Nothing was deleted: add --delete, and --keep to spare a run."
        )
