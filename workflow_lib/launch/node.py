"""Runs one machine's part of an attempt: stages its data, starts its ranks, and sends heartbeats to the supervisor.

An attempt is one launch of a training, and the supervisor is the process that started this one and watches it. To stage
data is to copy it, block by block, to the machine's own disk.
"""

import argparse
import gc
import logging
import os
import signal
import sys
import tempfile
import threading
import time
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

CPU_ENVIRONMENT = {
    # Every step allocates its large tensors anew, and huge pages spare most of their page faults.
    "THP_MEM_ALLOC_ENABLE": "1",
    # In bf16, oneDNN and torch each keep the code of 1,024 shapes of products, which seldom recur.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
}
"""The variables that ranks on CPUs start with, unless the user has set them."""
GPU_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
"""torch reads its allocator's options from either of these. If the user has set one, the ranks keep it."""
GPU_ALLOCATOR_OPTIONS = "expandable_segments:True"
"""Micro-batches vary in size, and torch's fixed segments then waste more than the memory check allows for."""


def run_node(attempt: Attempt, launch_spec: LaunchSpec, node_rank: int, host: str) -> None:
    """Stages this node's data, then runs its ranks until they exit.

    `node_rank` is the node's number among the attempt's nodes, from 0, and `host` is its name in messages.
    """
    # Imported only after TERM has a handler, since torch takes seconds to load.
    from workflow_lib.launch.torchrun import launch_ranks

    gc.freeze()  # so that Python does not search the libraries' objects for garbage when it exits
    parallel = launch_spec.placement.parallel
    parallel.prepare_node(device := _resolve_device(launch_spec))
    if device == "cpu":
        os.environ.update(CPU_ENVIRONMENT | os.environ)
    elif not any(map(os.environ.get, GPU_ALLOCATOR_VARIABLES)):
        os.environ[GPU_ALLOCATOR_VARIABLES[0]] = GPU_ALLOCATOR_OPTIONS
    with tempfile.NamedTemporaryFile(prefix="shardline-progress-") as file:
        table = SharedProgressTable.create(Path(file.name), parallel.ranks_per_node)
        threading.Thread(target=_send_heartbeats, args=(table, node_rank, host), daemon=True).start()
        _report_staging(table)
        with stage_node_data(launch_spec, node_rank, host, lambda: _report_staging(table)) as staged_dir:
            for rank in range(parallel.ranks_per_node):
                table.write(rank, RankProgress(0, 0, "start"))
            args = [str(attempt.root), "--progress", file.name, "--parent", str(os.getpid())]
            launch_ranks(attempt, launch_spec, node_rank, [*args, "--staged", str(staged_dir)] if staged_dir else args)


def _resolve_device(launch_spec: LaunchSpec) -> str:
    from workflow_lib.training.distributed import resolve_device_type

    parallel = launch_spec.placement.parallel
    return resolve_device_type(parallel.device, parallel.ranks_per_node, launch_spec.placement.given_gpus)


def _report_staging(table: SharedProgressTable) -> None:
    """Advances every rank's phase count, so that the watchdog sees each staged block as progress."""
    for rank, progress in enumerate(table.read()):
        table.write(rank, RankProgress(progress.phase_count + 1, 0, "staging"))


def _send_heartbeats(table: SharedProgressTable, node_rank: int, host: str) -> None:
    while True:
        progress = table.read()
        by_rank = dict(enumerate(progress, start=node_rank * len(progress)))
        events.send("heartbeat", node=node_rank, host=host, progress=by_rank, frozen=_find_frozen_ranks())
        time.sleep(HEARTBEAT_SECONDS)


def _find_frozen_ranks() -> list[int]:
    """Returns the ranks of this node that the kernel reports as stopped, or stuck in I/O."""
    frozen = []
    for child in psutil.Process().children():
        with suppress(psutil.Error, KeyError):
            if child.status() in (psutil.STATUS_STOPPED, psutil.STATUS_DISK_SLEEP):
                frozen.append(int(child.environ()["RANK"]))
    return frozen


def main() -> None:
    """Runs the node for the attempt folder on the command line, and reports any error to the supervisor.

    With `--unstage`, it only deletes the staged copies of sensitive data that ended jobs left on this machine. With
    `--check-gpus`, it only checks that torch can use the GPUs.
    """
    parser = argparse.ArgumentParser()
    parser.add_argument("attempt", type=Path)
    parser.add_argument("--parent", type=int, default=os.getppid())
    parser.add_argument("--unstage", action="store_true", help="only remove what killed jobs left of sensitive data")
    parser.add_argument("--check-gpus", action="store_true", help="only check that torch can use this node's GPUs")
    args = parser.parse_args()
    attempt, host = Attempt(args.attempt), host_name()
    signal.signal(signal.SIGTERM, lambda *_: attempt.stop_request_path.touch())
    exit_with_parent(args.parent)
    events.open_channel()
    logging.getLogger("torch").setLevel(logging.CRITICAL)
    try:
        launch_spec = attempt.read_launch_spec()
        node_rank = int(os.environ["SLURM_NODEID"]) if launch_spec.placement.parallel.nodes > 1 else 0
        if args.unstage:
            NodeCache(resolve_cache_root(launch_spec.placement.staging)).clear_stale_leases()
        elif args.check_gpus:
            _resolve_device(launch_spec)
        else:
            run_node(attempt, launch_spec, node_rank, host)
    except KeyboardInterrupt:
        sys.exit(1)
    except (ShardlineError, OSError) as error:
        events.send_failure(f"Node {host}", error)
        sys.exit(1)


if __name__ == "__main__":
    main()
