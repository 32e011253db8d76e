"""Implements `shardline gc`.

A training is one folder of checkpoints in the store, named by its identity: the digest of its settings and data.
"""

from typing import Annotated

from typer import Option

from workflow_lib.cli.common import ConfigFilesOption, JsonOption, print_json, stdout
from workflow_lib.config.raw_inputs import DigestCache
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.controller.garbage_collection import find_garbage
from workflow_lib.core.formatting import format_bytes


def gc(
    delete: Annotated[bool, Option("--delete", help="Really delete what is listed.")] = False,
    keep: Annotated[list[str] | None, Option(help="Keep a run, identity or checkpoint, with its lineage.")] = None,
    drop: Annotated[list[str] | None, Option(help="Free a run or identity that another config may still use.")] = None,
    checkpoints: Annotated[bool, Option("--checkpoints", help="Also free finished trainings' step-N folders.")] = False,
    configfile: ConfigFilesOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the shards, caches, downloads, base models, trainings and run folders that nothing needs any more.

    With --delete, free them.

    --keep and --drop can be repeated.
    """
    snapshot = ConfigSnapshot.from_files(configfile or [], DigestCache())
    garbage = find_garbage(snapshot, keep or [], drop or [], checkpoints)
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
        stdout.print("There is nothing to free.")
    elif delete:
        stdout.print(f"Freed {format_bytes(total)}.")
    else:
        advice = "Nothing was deleted: add --delete, and --keep to spare a run."
        stdout.print(f"This would free {format_bytes(total)}. {advice}")
