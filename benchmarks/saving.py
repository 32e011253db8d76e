"""How long a save holds up training, in the background and when training waits for it: MiniLM-L6 on NCBI-disease.

The rank computes on one thread, which leaves a core for the writer, as on a GPU node.
"""

import statistics
import sys
import threading
import time
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.harness import example, judge, options, scratch_project, spread, take_turns
from benchmarks.training import prepare, restoring_store
from workflow_lib.config.loading import load_config
from workflow_lib.config.raw_inputs import DigestCache
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.stages import train as train_stage
from workflow_lib.stages.jobs import JobContext
from workflow_lib.stages.jobs.runs import TrainJob
from workflow_lib.training.attempts import Attempt, AttemptResult, LaunchSpec
from workflow_lib.training.checkpointer import Checkpointer
from workflow_lib.training.distributed import DistributedContext
from workflow_lib.training.loop import run_rank
from workflow_lib.training.phase_tracker import PhaseTracker
from workflow_lib.training.trainer import Trainer

SAVES, EVERY = 4, 15
STEPS = (SAVES + 1) * EVERY


def launch_here(attempt: Attempt, spec: LaunchSpec, _: object) -> AttemptResult:
    """Runs the one rank in this process, where its steps can be timed."""
    world, phases = DistributedContext(torch.device("cpu")), PhaseTracker(None, 0, spec.placement.watchdog)
    return run_rank(attempt, spec, world, phases, None, threading.Event())


def time_training(run: str, blocking: bool) -> tuple[float, float]:
    """Returns the mean seconds from the update before a save to the next step, and the seconds of all the steps."""
    snapshot, train_step = ConfigSnapshot.from_config(load_config(), DigestCache()), Trainer.train_step
    starts, updates = list[float](), list[float]()

    def timed_step(*arguments: Any) -> Any:
        starts.append(time.perf_counter())
        return train_step(*arguments)

    with (
        restoring_store(run),
        patch.object(Trainer, "train_step", timed_step),
        patch.object(Checkpointer, "_has_room_for_copy", return_value=False) if blocking else nullcontext(),
        register_optimizer_step_post_hook(lambda *_: updates.append(time.perf_counter())),
    ):
        train_stage.train(TrainJob.from_snapshot(snapshot, run=run), JobContext(snapshot.layout), launch_here)
    pauses = [starts[step] - updates[step - 1] for step in range(EVERY, STEPS, EVERY)]
    return statistics.mean(pauses), updates[-1] - updates[0]


def main() -> None:
    given = options(__doc__)
    torch.set_num_threads(1)
    config, totals = example("ncbi-disease", given.mirror), defaultdict(list)
    run = config["runs"]["ncbi"] | {"batching": {"global_batch_size": 4, "workers": 0}}
    config["runs"] = {
        "saving": run | {"training": {"max_steps": STEPS}, "checkpoint": {"every_steps": EVERY}},
        "never": run | {"training": {"max_steps": STEPS, "replica": 1}},
    }

    def pause(name: str, run: str, blocking: bool = False) -> float:
        seconds, total = time_training(run, blocking)
        totals[name].append(total)
        return seconds

    settings = {"background": ("saving",), "blocking": ("saving", True), "no save": ("never",)}
    with scratch_project():
        prepare(config)
        pauses = take_turns(given.turns, {name: partial(pause, name, *own) for name, own in settings.items()}, "s")
    for name in ("background", "blocking"):
        added = [(total - base) / SAVES for total, base in zip(totals[name], totals["no save"], strict=True)]
        print(f"  {name}, what a save adds to the whole training: {spread(added)} s")
    sys.exit(not judge("The pause, over a blocking save's", pauses["background"], pauses["blocking"], at_most=0.25))


if __name__ == "__main__":
    main()
