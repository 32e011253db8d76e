"""Updates the trackers beside a running workflow, in a process of its own that cannot block or crash Snakemake."""

import atexit
import logging
import re
import select
import subprocess
import sys
from pathlib import Path

from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.core.console import console, log_to_console
from workflow_lib.core.processes import kill_process_tree
from workflow_lib.tracking.sync import TrackerSync

POLL_SECONDS = 15
"""The pause between two looks at the runs' logs."""
MAX_EXIT_SECONDS = 120
"""How long an ending workflow waits for the trackers."""
_ADVICE = "Training is not affected, and `shardline track` sends what is missing."

log = logging.getLogger("workflow_lib.tracking")


def start_follower(snapshot_path: Path) -> None:
    """Starts the process for a saved config. It sends the last news and ends when this process does."""
    command = [sys.executable, "-m", __spec__.name, str(snapshot_path)]
    # In a session of its own, it outlives a Ctrl-C for long enough to flush.
    atexit.register(_stop, subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))


def _stop(process: subprocess.Popen[bytes]) -> None:
    try:
        process.communicate(timeout=MAX_EXIT_SECONDS)
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        kill_process_tree(process.pid)
        console.print(f"Warning: The trackers did not finish. {_ADVICE}", style="yellow")


def update_tracker(sync: TrackerSync, is_last: bool) -> list[str] | str:
    """Returns the runs that were updated, or else a sentence on why the tracker failed."""
    try:
        updated = sync.send_news()
        if is_last:
            sync.close()
    except Exception as error:  # the clients raise errors of many kinds, from many libraries
        without_passwords = re.sub(r"://[^/\s]*@", "://", str(error))
        return f"{sync.name} failed: {without_passwords.rstrip('.')}."
    return updated


def follow(snapshot: ConfigSnapshot) -> None:
    """Updates the trackers until standard input is closed, and once more. A tracker that fails is tried again."""
    syncs, failing, is_last = [TrackerSync(snapshot, name) for name in set(snapshot.config.tracking)], set[str](), False
    while not is_last:
        is_last = bool(select.select([sys.stdin], [], [], POLL_SECONDS)[0])
        for sync in syncs:
            result = update_tracker(sync, is_last)
            if isinstance(result, str) and (is_last or sync.name not in failing):
                failing.add(sync.name)
                log.warning("%s %s", result, _ADVICE)


if __name__ == "__main__":
    log_to_console()
    follow(ConfigSnapshot.load(Path(sys.argv[1])))
