"""Implements `shardline gc`.

A training is one folder of checkpoints in the store, named by its identity: the digest of its settings and data.
"""

from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from workflow_lib.cli.common import ConfigFilesOption, JsonOption, print_json, stdout
from workflow_lib.config.loading import load_partial_config
from workflow_lib.config.raw_inputs import DigestCache
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.controller.garbage_collection import GarbageItem, find_garbage
from workflow_lib.core.formatting import format_bytes


def gc(
    delete: Annotated[bool, Option("--delete", help="Really delete what is listed.")] = False,
    keep: Annotated[list[str] | None, Option(help="Keep a run, identity or checkpoint, with its lineage.")] = None,
    drop: Annotated[list[str] | None, Option(help="Free a run or identity that another config may still use.")] = None,
    checkpoints: Annotated[bool, Option("--checkpoints", help="Also free finished trainings' step-N folders.")] = False,
    containing: Annotated[str | None, Option(help="List only what holds this text, or was trained on it.")] = None,
    configfile: ConfigFilesOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the shards, caches, downloads, base models, trainings and run folders that nothing needs any more.

    With --delete, free them.

    --keep and --drop can be repeated.
    """
    if containing is None:
        snapshot = ConfigSnapshot.from_files(configfile or [], DigestCache())
        garbage = find_garbage(snapshot, keep or [], drop or [], checkpoints)
    elif keep or drop or checkpoints:
        raise BadParameter("--containing spares nothing, and takes no --keep, --drop or --checkpoints.")
    else:
        garbage = _find_text_holders(containing, configfile or [], delete)
    total = sum(item.freed_bytes for item in garbage)
    for item in garbage:
        if delete:
            item.delete()
        if not as_json:
            stdout.print(f"{format_bytes(item.freed_bytes):>9}  {item.path}  ({item.reason})")
    if as_json:
        items = [{"path": str(item.path), "bytes": item.freed_bytes, "why": item.reason} for item in garbage]
        print_json({"deleted": delete, "bytes": total, "garbage": items})
    elif not garbage:
        stdout.print("Nothing holds the text." if containing else "There is nothing to free.")
    elif delete:
        stdout.print(f"Freed {format_bytes(total)}.")
    else:
        advice = "Nothing was deleted: add --delete" + ("." if containing else ", and --keep to spare a run.")
        stdout.print(f"This would free {format_bytes(total)}. {advice}")
    if containing and garbage and not as_json:
        stdout.print("Not searched: raw files, exports, data staged on nodes, trackers, and Snakemake's own logs.")


def _find_text_holders(text: str, configfiles: list[Path], will_delete: bool) -> list[GarbageItem]:
    from workflow_lib.controller.text_removal import check_nothing_runs, find_text_holders

    layout = load_partial_config(configfiles).layout
    if will_delete:
        check_nothing_runs(layout)
    return find_text_holders(layout, text)
