"""The process that torchrun starts for each rank."""

import argparse
import gc
import os
import signal
import sys
import threading
import traceback
from pathlib import Path


def main() -> None:
    # First of all, since the imports take seconds and SLURM's TERM reaches every process.
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    parser = argparse.ArgumentParser()
    parser.add_argument("attempt", type=Path)
    parser.add_argument("--pulse", type=Path, required=True)
    parser.add_argument("--parent", type=int, required=True)
    parser.add_argument("--staged", type=Path)
    arguments = parser.parse_args()

    from workflow_lib.core.processes import exit_with_parent
    from workflow_lib.training import events
    from workflow_lib.training.attempts import Attempt
    from workflow_lib.training.phase_tracker import PhaseTracker, SharedProgressTable

    exit_with_parent(arguments.parent)
    events.open_channel()
    attempt, rank, pulse, status = Attempt(arguments.attempt), int(os.environ["RANK"]), None, 1
    try:
        with attempt.rank_log_path(rank).open("ab") as log:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log.fileno(), stream.fileno())
        orders = attempt.read_launch_spec()
        placement = orders.placement
        pulse = PhaseTracker(SharedProgressTable(arguments.pulse), int(os.environ["LOCAL_RANK"]), placement.watchdog)

        gc.disable()
        from workflow_lib.launch.torchrun import DISTRIBUTED_TIMEOUT
        from workflow_lib.training.distributed import DistributedContext, resolve_device_type
        from workflow_lib.training.loop import run_rank

        # The libraries' objects stay for good. Each search of them for garbage would hold up every rank.
        gc.freeze()
        gc.enable()
        device = resolve_device_type(placement.parallel.device, placement.parallel.ranks_per_node, placement.given_gpus)
        world = DistributedContext.from_torchrun_env(device, DISTRIBUTED_TIMEOUT)
        kind, message = run_rank(attempt, orders, world, pulse, arguments.staged, terminated)
        if world.is_main_process:
            events.send("ending", kind=kind, message=message)
        world.barrier()
        status = 0
    except BaseException as error:
        where = f", step {pulse.progress.step}, phase '{pulse.progress.phase}'" if pulse and pulse.progress.step else ""
        events.send_failure(f"Rank {rank}{where}", error)
        traceback.print_exc()
    finally:
        # No clean-up: after an error any further collective could hang, and so could a library's exit hook.
        os._exit(status)


if __name__ == "__main__":
    main()
