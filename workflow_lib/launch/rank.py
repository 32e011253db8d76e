"""Runs one rank of a training. torchrun starts this module once for each rank.

The supervisor is the process that launched and watches the training. `attempt` is the folder of this launch,
`--progress` the file in which the ranks show their phases, and `--staged` the node's own copy of the data.
`--parent` is the id of the node's process. The rank exits if that process ends.
"""

import argparse
import gc
import os
import signal
import sys
import threading
import traceback
from pathlib import Path


def main() -> None:
    """Joins the process group, runs the train loop, sends its result or error to the supervisor, and exits."""
    # The handler comes first, since the imports take seconds and SLURM's TERM reaches every process.
    sigterm_event = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: sigterm_event.set())
    parser = argparse.ArgumentParser()
    parser.add_argument("attempt", type=Path)
    parser.add_argument("--progress", type=Path, required=True)
    parser.add_argument("--parent", type=int, required=True)
    parser.add_argument("--staged", type=Path)
    args = parser.parse_args()

    from workflow_lib.core.processes import exit_with_parent
    from workflow_lib.training import events
    from workflow_lib.training.attempts import Attempt
    from workflow_lib.training.phase_tracker import PhaseTracker, SharedProgressTable

    exit_with_parent(args.parent)
    events.open_channel()
    attempt, rank, phases, status = Attempt(args.attempt), int(os.environ["RANK"]), None, 1
    try:
        with attempt.rank_log_path(rank).open("ab") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        launch_spec = attempt.read_launch_spec()
        execution, local_rank = launch_spec.placement, int(os.environ["LOCAL_RANK"])
        phases = PhaseTracker(SharedProgressTable(args.progress), local_rank, execution.watchdog)

        gc.disable()
        from workflow_lib.launch.torchrun import DISTRIBUTED_TIMEOUT
        from workflow_lib.training.distributed import DistributedContext, resolve_device_type
        from workflow_lib.training.loop import run_rank

        # The libraries' objects stay for good. Each garbage collection over them would hold up every rank.
        gc.freeze()
        gc.enable()
        device = resolve_device_type(execution.parallel.device, execution.parallel.ranks_per_node, execution.given_gpus)
        world = DistributedContext.from_torchrun_env(device, DISTRIBUTED_TIMEOUT)
        kind, message = run_rank(attempt, launch_spec, world, phases, args.staged, sigterm_event)
        if world.is_main_process:
            events.send("result", kind=kind, message=message)
        world.barrier()
        status = 0
    except BaseException as error:
        at = phases.progress if phases else None
        where = f", step {at.step}, phase '{at.phase}'" if at and at.step else ""
        events.send_failure(f"Rank {rank}{where}", error)
        traceback.print_exc()
    finally:
        # No clean-up: after an error any further collective could hang, and so could a library's exit hook.
        os._exit(status)


if __name__ == "__main__":
    main()
