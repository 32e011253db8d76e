"""Tries a run out before it is queued: its most expensive step, a save, a resume, and some ordinary steps.

This is called a trial. It runs as an attempt (one launch of the ranks) of its own, and keeps no weights.
"""

import time

import numpy as np
import torch

from workflow_lib.batching.placement import estimate_step_costs
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import list_visible_files, remove_folder
from workflow_lib.training.attempts import Attempt, AttemptResult, TrialReport
from workflow_lib.training.distributed import get_peak_memory
from workflow_lib.training.profiling import profile_step
from workflow_lib.training.schedule import compute_lr
from workflow_lib.training.trainer import Trainer

NUM_TIMED_STEPS = 5
"""The training's time is projected from this many steps, spread evenly over the run."""
RESUME_TOLERANCE = 1e-3
"""A step's loss may differ by this much after a save and a load: relative above 1, and absolute below."""


def run_trial(trainer: Trainer, attempt: Attempt, profile: bool) -> AttemptResult:
    """Measures memory and speed, and writes the attempt's `TrialReport`. Raises if a resume changes the loss.

    With `profile`, rank 0 also runs one more step under torch's profiler, and writes the trace.
    """
    plan, spec, world = trainer.store.plan, trainer.store.spec, trainer.world
    costs = estimate_step_costs(plan)
    heaviest = int(costs.argmax()) + 1
    ordinary = np.linspace(spec.parent_step + 1, plan.num_steps, NUM_TIMED_STEPS).astype(int).tolist()

    def run_step(number: int) -> tuple[float, float, float]:
        """Trains one step. Returns its mean loss, its seconds, and the model's FLOPs on all ranks."""
        step, began = trainer.batches.load_step(number), time.perf_counter()
        result = trainer.train_step(step, compute_lr(spec.training, number, spec.steps))
        own = (float(result.sums["loss"]), trainer.count_flops(step)) if trainer.reports_metrics else (0, 0)
        loss, flops = world.broadcast(np.sum(world.gather(own), axis=0))
        return float(loss) / step.targets, time.perf_counter() - began, float(flops)

    trainer.setup()
    for number in [heaviest, *(ordinary if trainer.is_compiled else ())]:  # a warm-up, which compiles what is needed
        run_step(number)
    _, heaviest_seconds, _ = run_step(heaviest)

    folder, began = attempt.root / "checkpoint", time.perf_counter()
    trainer.checkpointer.save(folder, 0)
    save_seconds = time.perf_counter() - began
    losses, seconds, flops = zip(*map(run_step, ordinary), strict=True)
    began = time.perf_counter()
    trainer.checkpointer.load(folder)
    load_seconds = time.perf_counter() - began
    resumed, *_ = run_step(ordinary[0])
    if not abs(resumed - losses[0]) <= RESUME_TOLERANCE * max(1, abs(losses[0])):
        raise ShardlineError(f"The step after the save gave the loss {losses[0]}, but {resumed} after a resume.")

    on_gpu = world.device.type == "cuda"
    peaks = world.gather((get_peak_memory(torch.device("cpu")), get_peak_memory(world.device)))
    step_profile = None
    if profile:
        typical = sorted(ordinary, key=lambda number: costs[number - 1])[NUM_TIMED_STEPS // 2]
        step_profile = profile_step(trainer, trainer.batches.load_step(typical), attempt.trace_path)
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
            tokens_per_second=sum(int(plan.lengths[plan.step_samples(number)].sum()) for number in ordinary)
            / sum(seconds),
            mfu=sum(flops) / sum(seconds) / trainer.peak_flops,
            profile=step_profile,
        ).write(attempt.trial_report_path)
        remove_folder(folder)
    return "finished", "The trial passed."
