"""Tries a run out before it is queued: its most expensive step, a save, a resume, and some ordinary steps.

This is called a trial. It runs as an attempt (one launch of the ranks) of its own, and keeps no weights.
"""

import resource
import sys
import time

import numpy as np
import torch

from workflow_lib.batching.placement import estimate_cost
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import list_visible_files, remove_folder
from workflow_lib.training.attempts import Attempt, AttemptResult, TrialReport
from workflow_lib.training.schedule import compute_lr
from workflow_lib.training.trainer import Trainer

NUM_TIMED_STEPS = 5
"""The training's time is projected from this many steps, spread evenly over the run."""
RESUME_TOLERANCE = 1e-3
"""A step's loss may differ by this much after a save and a load: relative above 1, and absolute below."""


def run_trial(trainer: Trainer, attempt: Attempt) -> AttemptResult:
    """Measures memory and speed, and writes the attempt's `TrialReport`. Raises if a resume changes the loss."""
    plan, spec, world = trainer.store.plan, trainer.store.spec, trainer.world
    costs = plan.sum_per_step(np.ceil(estimate_cost(plan.lengths)).astype(np.int64))
    heaviest = int(costs.argmax()) + 1
    ordinary = np.linspace(spec.parent_step + 1, plan.num_steps, NUM_TIMED_STEPS).astype(int).tolist()

    def run_step(number: int) -> tuple[float, float]:
        """Trains one step, and returns its mean loss over all ranks and its seconds."""
        step, began = trainer.batches.load_step(number), time.perf_counter()
        result = trainer.train_step(step, compute_lr(spec.training, number, spec.steps))
        loss = world.broadcast(sum(world.gather(result.sums["loss"] if trainer.reports_metrics else 0)))
        return loss / step.targets, time.perf_counter() - began

    trainer.setup()
    run_step(heaviest)  # a warm-up, which allocates the optimizer's state and compiles the kernels
    _, heaviest_seconds = run_step(heaviest)

    folder, began = attempt.root / "checkpoint", time.perf_counter()
    trainer.save_checkpoint(folder, 0)
    save_seconds = time.perf_counter() - began
    losses, seconds = zip(*map(run_step, ordinary), strict=True)
    began = time.perf_counter()
    trainer.load_checkpoint(folder)
    load_seconds = time.perf_counter() - began
    resumed, _ = run_step(ordinary[0])
    if not abs(resumed - losses[0]) <= RESUME_TOLERANCE * max(1, abs(losses[0])):
        raise ShardlineError(f"The step after the save gave the loss {losses[0]}, but {resumed} after a resume.")

    on_gpu = world.device.type == "cuda"
    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peaks = world.gather((host_bytes, torch.cuda.max_memory_reserved() if on_gpu else 0))
    if world.is_main_process:
        seconds_per_cost = float(np.median(np.array(seconds) / costs[np.array(ordinary) - 1]))
        TrialReport(
            steps=plan.num_steps,
            heaviest_step=heaviest,
            heaviest_step_tokens=int(plan.lengths[plan.step_samples(heaviest)].sum()),
            heaviest_step_seconds=heaviest_seconds,
            peak_host_bytes=max(host for host, _ in peaks),
            peak_gpu_bytes=max(gpu for _, gpu in peaks) if on_gpu else None,
            checkpoint_bytes=sum(path.stat().st_size for path in list_visible_files(folder)),
            save_seconds=save_seconds,
            load_seconds=load_seconds,
            projected_hours=seconds_per_cost * float(costs.sum()) / 3600,
        ).write(attempt.trial_report_path)
        remove_folder(folder)
    return "finished", "The trial passed."
