"""Implements `shardline track`."""

import typer

from workflow_lib.cli.common import ConfigFilesOption, stdout
from workflow_lib.config.raw_inputs import DigestCache
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.core.console import console
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.formatting import join_with_and
from workflow_lib.tracking.follower import update_tracker
from workflow_lib.tracking.sync import TrackerSync


def track(configfile: ConfigFilesOption = None) -> None:
    """Send the config's trackers the curves and scores that they lack. A running workflow does this by itself."""
    snapshot = ConfigSnapshot.from_files(configfile or [], DigestCache())
    if not snapshot.config.tracking:
        raise ShardlineError("The config names no tracker. Add `tracking: [wandb]` or `tracking: [mlflow]` to it.")
    results = {name: update_tracker(TrackerSync(snapshot, name), is_last=True) for name in snapshot.config.tracking}
    for name, result in results.items():
        if isinstance(result, str):
            console.print(f"Error: {result}", style="bold red")
        else:
            stdout.print(f"{name}: sent {join_with_and(result)}." if result else f"{name}: there is nothing new.")
    if any(isinstance(result, str) for result in results.values()):
        raise typer.Exit(1)
