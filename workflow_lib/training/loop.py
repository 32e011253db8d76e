"""Runs the train loop on one rank. The loop knows no task and no engine.

An attempt is one launch of a training's processes, and a trial is a short attempt that only measures memory and speed.
The store is the training's folder.
"""

import threading
from contextlib import closing
from pathlib import Path

from workflow_lib.training.attempts import Attempt, AttemptResult, LaunchSpec
from workflow_lib.training.coordinator import Coordinator, StepDecision
from workflow_lib.training.distributed import DistributedContext
from workflow_lib.training.export import export_model
from workflow_lib.training.metrics_logger import RankStepReport
from workflow_lib.training.phase_tracker import PhaseTracker
from workflow_lib.training.schedule import compute_lr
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
        return run_trial(trainer, attempt)
    store, last = trainer.store, launch_spec.resume_step
    if not store.is_final_step(last):
        trainer.setup()
        coordinator = Coordinator(store, attempt, launch_spec) if world.is_main_process else None
        last, stop_reason = train(trainer, coordinator, sigterm_event)
        if stop_reason:
            return "stopped", f"Saved step {last:,} of {store.spec.steps:,} and stopped, because {stop_reason}."
        trainer.release_model()

    phase_tracker.enter("save")
    exported = store.best_steps()[0] if store.exports_best_step else last
    if world.is_main_process:
        export_model(store, exported, world.device, lambda: phase_tracker.enter("save"))
    phase_tracker.enter("done")
    summary = f"Trained all {last:,} steps." if last == store.spec.steps else f"Stopped early, at step {last:,}."
    return "finished", summary + (f" The model is from step {exported:,}, the best." if exported != last else "")


def train(trainer: Trainer, coordinator: Coordinator | None, sigterm_event: threading.Event) -> tuple[int, str | None]:
    """Trains, validates and saves until rank 0 decides to stop. `coordinator` is None on the other ranks.

    Returns the last step, which is saved, and the reason for stopping if training is unfinished.
    """
    store, world, phases = trainer.store, trainer.world, trainer.phase_tracker
    spec, monitor, epoch_ends = store.spec, store.monitor, store.plan.epoch_ends.tolist()
    phases.enter("data", trainer.batches.state_dict()["step"] + 1)
    with closing(iter(trainer.batches)) as steps:
        for step in steps:
            number, lr = step.number, compute_lr(spec.training, step.number, spec.steps)
            sums, grad_norm = trainer.train_step(step, lr)

            phases.enter("sync")
            times, stop = phases.pop_phase_seconds(), sigterm_event.is_set()
            reports = world.gather(RankStepReport(trainer.reports_metrics, step.keys, step.tokens, sums, times, stop))
            if coordinator:
                coordinator.on_step_end(step, lr, grad_norm, reports)
            if monitor and monitor.should_validate(number, spec.steps, epoch_ends):
                scores = run_validation(trainer, monitor)
                if coordinator:
                    coordinator.on_validation_end(number, monitor.data_digest, scores)

            decision = coordinator.decide_save_and_stop(number, reports) if coordinator else StepDecision()
            save, resumable, final, stop_reason = world.broadcast(decision)
            if save:
                trainer.save_checkpoint(store.checkpoint_dir(number), number, resumable=resumable, final=final)
                if coordinator:
                    coordinator.on_save_end(resumable)
            if stop_reason or final:
                break
            phases.enter("data", number + 1)
    return number, stop_reason
