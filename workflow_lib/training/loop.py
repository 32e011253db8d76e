"""Runs the train loop on one rank. The loop knows no task and no engine.

An attempt is one launch of a training's processes, and a trial is a short attempt that only measures memory and speed.
The store is the training's folder.
"""

import threading
import time
from collections.abc import Iterable
from contextlib import closing, nullcontext
from pathlib import Path

from workflow_lib.batching.generator import Step
from workflow_lib.training.attempts import Attempt, AttemptResult, LaunchSpec
from workflow_lib.training.coordinator import Coordinator, StepDecision, StepSchedule
from workflow_lib.training.distributed import DistributedContext
from workflow_lib.training.export import export_final_model
from workflow_lib.training.phase_tracker import PhaseTracker
from workflow_lib.training.schedule import compute_lr
from workflow_lib.training.step_reports import StepReporter
from workflow_lib.training.trainer import Trainer
from workflow_lib.training.trial import run_trial
from workflow_lib.training.validation import run_validation


def run_rank(
    attempt: Attempt,
    launch_spec: LaunchSpec,
    world: DistributedContext,
    phase_tracker: PhaseTracker,
    staged_dir: Path | None,
    sigterm_event: threading.Event,
) -> AttemptResult:
    """Does one rank's part of an attempt: trains the remaining steps and exports the model, or runs a trial.

    Returns "finished" or "stopped", with a message for the user. `staged_dir` holds this node's copy of the data, if it
    has one. Setting `sigterm_event` makes all ranks save and stop.
    """
    trainer = Trainer(attempt, launch_spec, world, phase_tracker, staged_dir)
    if launch_spec.trial:
        return run_trial(trainer, attempt, launch_spec.profile)
    store, last = trainer.store, launch_spec.resume_step
    if not store.is_final_step(last):
        # The loader's workers are forked before the model exists, or each would keep a copy of its state in memory.
        with closing(iter(trainer.batches)) as steps:
            trainer.setup()
            schedule, is_main = StepSchedule(store, launch_spec), world.is_main_process
            coordinator = Coordinator(store, attempt, launch_spec, trainer.peak_flops) if is_main else None
            with closing(coordinator) if coordinator else nullcontext(), trainer.checkpointer.finishing_saves():
                last, stop_reason = train(trainer, steps, schedule, coordinator, sigterm_event)
        if stop_reason:
            return "stopped", f"Saved step {last:,} of {store.spec.steps:,} and stopped, because {stop_reason}."
        trainer.release_model()

    phase_tracker.enter("save")
    exported = store.best_steps()[0] if store.exports_best_step else last
    if world.is_main_process:
        export_final_model(store, exported, world.device, lambda: phase_tracker.enter("save"))
    phase_tracker.enter("done")
    summary = f"Trained all {last:,} steps." if last == store.spec.steps else f"Stopped early, at step {last:,}."
    return "finished", summary + (f" The model is from step {exported:,}, the best." if exported != last else "")


def train(
    trainer: Trainer,
    steps: Iterable[Step],
    schedule: StepSchedule,
    coordinator: Coordinator | None,
    sigterm_event: threading.Event,
) -> tuple[int, str | None]:
    """Trains until rank 0 decides to stop. `coordinator` is None on the other ranks.

    The host reads a step's report only after it has queued the next step, except before a pause. Returns the last step,
    which is saved, and the reason for stopping if training is unfinished.
    """
    spec, phases, reporter = trainer.store.spec, trainer.phase_tracker, StepReporter(trainer.store, trainer.world)
    phases.enter("data", trainer.batches.state_dict()["step"] + 1)
    for step in steps:
        number, lr = step.number, compute_lr(spec.training, step.number, spec.steps)
        result = trainer.train_step(step, lr)

        phases.enter("sync")
        wants_pause = sigterm_event.is_set() or bool(coordinator and coordinator.wants_pause)
        reporter.send(step, lr, result, trainer.collect_stats(step, wants_pause))
        reports = reporter.receive(with_newest=False)
        pauses = schedule.pauses_after(number) or any(report.ranks["wants_pause"].any() for report in reports)
        reports += reporter.receive(with_newest=pauses)
        # The error about a loss that is not finite names the newest checkpoint, which may still be on its way.
        trainer.checkpointer.check_save(wait=not all(report.is_finite for report in reports))
        if coordinator:
            for report in reports:
                coordinator.on_step_end(report)

        if pauses:
            decision = pause(trainer, number, schedule, coordinator, sigterm_event)
            if decision.is_last:
                break
            reporter.restart_clock()
        phases.enter("data", number + 1)
    return number, decision.stop_reason


def pause(
    trainer: Trainer, step: int, schedule: StepSchedule, coordinator: Coordinator | None, sigterm_event: threading.Event
) -> StepDecision:
    """Validates if that is due after the step, and saves if rank 0 decides so. Returns rank 0's decision."""
    store, world = trainer.store, trainer.world
    if store.monitor and schedule.validates_after(step):
        began, scores = time.perf_counter(), run_validation(trainer, store.monitor)
        if coordinator:
            coordinator.on_validation_end(step, store.monitor.data_digest, scores, time.perf_counter() - began)

    got_sigterm = any(world.gather(sigterm_event.is_set()))
    decision = world.broadcast(coordinator.decide_save_and_stop(step, got_sigterm) if coordinator else StepDecision())
    if decision.save:
        trainer.checkpointer.check_save(wait=True)
        trainer.checkpointer.save(
            store.checkpoint_dir(step),
            step,
            resumable=decision.resumable,
            final=decision.final,
            in_background=not decision.is_last,
            on_commit=coordinator.on_save_start(decision.resumable) if coordinator else lambda: None,
        )
    return decision
