"""Real ranks on gloo, forked from one process that has the imports done. torchrun has tests of its own."""

import logging
import multiprocessing
import os
import socket
import threading
import traceback
from datetime import timedelta

from workflow_lib.core.errors import ShardlineError
from workflow_lib.training.coordinator import StepSchedule
from workflow_lib.training.distributed import DistributedContext
from workflow_lib.training.loop import run_rank
from workflow_lib.training.phase_tracker import PhaseTracker

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["tests.support.preload"])


def forked(stop_after=None, **environment):
    """A launcher. With `stop_after`, the ranks pause after that step, and have been told to end."""

    def launch(attempt, launch_spec, progress):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        size, messages = launch_spec.placement.parallel.world_size, processes.Queue()
        shared = (
            os.environ | environment | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(size)}
        )
        arguments = (attempt.root.absolute(), os.getcwd(), shared, stop_after, messages)
        ranks = [processes.Process(target=_rank, args=(rank, *arguments), daemon=True) for rank in range(size)]
        for rank in ranks:
            rank.start()
        try:
            while isinstance(message := messages.get(timeout=300), str):
                logging.getLogger("workflow_lib").info(message)
            return message
        finally:
            for rank in ranks:
                rank.kill()

    return launch


def _rank(rank, root, folder, environment, stop_after, messages):
    from workflow_lib.training.attempts import Attempt

    os.chdir(folder)
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    handler, logger = logging.Handler(), logging.getLogger("workflow_lib")
    handler.emit = lambda record: messages.put(record.getMessage())
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    attempt = Attempt(root)
    terminated, pauses_after = threading.Event(), StepSchedule.pauses_after

    def stop_on_cue(schedule, step):
        if step == stop_after:
            terminated.set()
        return step == stop_after or pauses_after(schedule, step)

    StepSchedule.pauses_after = stop_on_cue
    try:
        launch_spec, world = (
            attempt.read_launch_spec(),
            DistributedContext.from_torchrun_env("cpu", timedelta(seconds=280)),
        )
        ending = run_rank(
            attempt,
            launch_spec,
            world,
            PhaseTracker(None, rank, launch_spec.placement.watchdog),
            None,
            terminated,
        )
        if world.is_main_process:
            messages.put(ending)
    except Exception as error:
        messages.put(("failed", str(error) if isinstance(error, ShardlineError) else traceback.format_exc()))
    threading.Event().wait()  # until killed, so that no rank loses a peer
