"""One machine's part in an attempt: stages its data, then runs its ranks through torchrun."""

import argparse
import gc
import logging
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.processes import exit_with_parent, host_name
from workflow_lib.launch.node_staging import stage_node_data
from workflow_lib.launch.watchdog import HEARTBEAT_SECONDS
from workflow_lib.staging.cache import NodeCache, resolve_cache_root
from workflow_lib.training import events
from workflow_lib.training.attempts import Attempt, LaunchSpec
from workflow_lib.training.phase_tracker import RankProgress, SharedProgressTable


def run_node(attempt: Attempt, launch_spec: LaunchSpec, node_rank: int, host: str) -> None:
    # Imported once TERM is handled: torch takes seconds to load.
    from workflow_lib.launch.torchrun import launch_ranks
    from workflow_lib.training.distributed import resolve_device_type

    gc.freeze()  # the libraries' objects, which Python would search for garbage on its way out
    parallel = launch_spec.placement.parallel
    parallel.prepare_node(
        resolve_device_type(parallel.device, parallel.ranks_per_node, launch_spec.placement.given_gpus)
    )
    with tempfile.NamedTemporaryFile(prefix="shardline-pulse-") as pulse:
        board = SharedProgressTable.create(Path(pulse.name), parallel.ranks_per_node)
        threading.Thread(target=_send_heartbeats, args=(board, node_rank, host), daemon=True).start()
        with stage_node_data(launch_spec, node_rank, host, _make_staging_callback(board)) as staged:
            for rank in range(parallel.ranks_per_node):
                board.write(rank, RankProgress(0, 0, "start"))
            arguments = [str(attempt.root), "--pulse", pulse.name, "--parent", str(os.getpid())]
            launch_ranks(attempt, launch_spec, node_rank, [*arguments, *(["--staged", str(staged)] if staged else [])])


def _make_staging_callback(board: SharedProgressTable) -> Callable[[], None]:
    def beat() -> None:
        for rank, position in enumerate(board.read()):
            board.write(rank, RankProgress(position.phase_count + 1, 0, "staging"))

    beat()
    return beat


def _send_heartbeats(board: SharedProgressTable, node: int, host: str) -> None:
    while True:
        positions = board.read()
        by_rank = dict(enumerate(positions, start=node * len(positions)))
        events.send("heartbeat", node=node, host=host, positions=by_rank, frozen=_find_frozen_ranks())
        time.sleep(HEARTBEAT_SECONDS)


def _find_frozen_ranks() -> list[int]:
    frozen = []
    for child in psutil.Process().children():
        with suppress(psutil.Error, KeyError):
            if child.status() in (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP):
                frozen.append(int(child.environ()["RANK"]))
    return frozen


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("attempt", type=Path)
    parser.add_argument("--parent", type=int, default=os.getppid())
    parser.add_argument("--unstage", action="store_true", help="only remove what killed jobs left of sensitive data")
    arguments = parser.parse_args()
    attempt = Attempt(arguments.attempt)
    signal.signal(signal.SIGTERM, lambda *_: attempt.stop_request_path.touch())
    exit_with_parent(arguments.parent)
    events.open_channel()
    logging.getLogger("torch").setLevel(logging.CRITICAL)
    host = host_name()
    try:
        orders = attempt.read_launch_spec()
        node = int(os.environ["SLURM_NODEID"]) if orders.placement.parallel.nodes > 1 else 0
        if arguments.unstage:
            NodeCache(resolve_cache_root(orders.placement.staging)).clear_stale_leases()
        else:
            run_node(attempt, orders, node, host)
    except KeyboardInterrupt:
        sys.exit(1)
    except (ShardlineError, OSError) as error:
        events.send_failure(f"Node {host}", error)
        sys.exit(1)


if __name__ == "__main__":
    main()
