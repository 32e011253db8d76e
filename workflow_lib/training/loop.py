"""The train loop. It knows no task and no engine."""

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
    trainer = Trainer(attempt, launch_spec, world, phase_tracker, staged_dir)
    if launch_spec.trial:
        return run_trial(trainer, attempt)
    store, last = trainer.store, launch_spec.resume_step
    if not store.is_final_step(last):
        trainer.setup()
        leader = Coordinator(store, attempt, launch_spec) if world.is_main_process else None
        last, stop = train(trainer, leader, sigterm_event)
        if stop:
            return "stopped", f"Saved step {last:,} of {store.spec.steps:,} and stopped, because {stop}."

    phase_tracker.enter("save")
    chosen = store.best_steps()[0] if store.monitor and store.monitor.settings.final == "best" else last
    if world.is_main_process:
        export_model(store, chosen)
    phase_tracker.enter("done")
    ending = f"Trained all {last:,} steps." if last == store.spec.steps else f"Stopped early, at step {last:,}."
    return "finished", ending + (f" The model is that of step {chosen:,}, the best." if chosen != last else "")


def train(trainer: Trainer, coordinator: Coordinator | None, sigterm_event: threading.Event) -> tuple[int, str | None]:
    """Returns the last step, which is saved, and the reason if training must go on later."""
    store, world, pulse = trainer.store, trainer.world, trainer.phase_tracker
    spec, monitor, epoch_ends = store.spec, store.monitor, store.plan.epoch_ends.tolist()
    pulse.enter("data", trainer.batches.state_dict()["step"] + 1)
    with closing(iter(trainer.batches)) as steps:
        for step in steps:
            number, rate = step.number, compute_lr(spec.training, step.number, spec.steps)
            loss, grad_norm = trainer.train_step(step, rate)

            pulse.enter("sync")
            report = RankStepReport(
                trainer.reports_metrics, step.keys, step.tokens, loss, pulse.pop_phase_seconds(), sigterm_event.is_set()
            )
            reports = world.gather(report)
            if coordinator:
                coordinator.on_step_end(number, step.targets, rate, grad_norm, reports)
            if monitor and monitor.should_validate(number, spec.steps, epoch_ends):
                scores = run_validation(trainer, monitor)
                if coordinator:
                    coordinator.on_validation_end(number, monitor.data_digest, scores)

            decision = world.broadcast(
                coordinator.decide_save_and_stop(number, reports) if coordinator else StepDecision()
            )
            if decision.save:
                trainer.save_checkpoint(
                    store.checkpoint_dir(number), number, resumable=decision.resumable, final=decision.final
                )
                if coordinator:
                    coordinator.on_save_end(decision.resumable)
            if decision.stop_reason or decision.final:
                break
            pulse.enter("data", number + 1)
    return number, decision.stop_reason
