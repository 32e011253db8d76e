"""The train loop. It knows no task and no engine."""

import threading
from contextlib import closing
from pathlib import Path

from workflow_lib.training.attempts import Attempt, Ending, Orders
from workflow_lib.training.export import export_model
from workflow_lib.training.journal import RankReport
from workflow_lib.training.leader import Decision, Leader
from workflow_lib.training.pulse import Pulse
from workflow_lib.training.schedule import learning_rate
from workflow_lib.training.trainer import Trainer
from workflow_lib.training.trial import rehearse
from workflow_lib.training.validation import validate
from workflow_lib.training.world import World


def run_rank(
    attempt: Attempt, orders: Orders, world: World, pulse: Pulse, staged: Path | None, terminated: threading.Event
) -> Ending:
    trainer = Trainer(attempt, orders, world, pulse, staged)
    if orders.trial:
        return rehearse(trainer, attempt)
    store, last = trainer.store, orders.resume_step
    if not store.training_ended_at(last):
        trainer.start()
        leader = Leader(store, attempt, orders) if world.leads else None
        last, stop = train(trainer, leader, terminated)
        if stop:
            return "stopped", f"Saved step {last:,} of {store.spec.steps:,} and stopped, because {stop}."

    pulse.enter("save")
    chosen = store.ranking()[0] if store.monitor and store.monitor.settings.final == "best" else last
    if world.leads:
        export_model(store, chosen)
    pulse.enter("done")
    ending = f"Trained all {last:,} steps." if last == store.spec.steps else f"Stopped early, at step {last:,}."
    return "finished", ending + (f" The model is that of step {chosen:,}, the best." if chosen != last else "")


def train(trainer: Trainer, leader: Leader | None, terminated: threading.Event) -> tuple[int, str | None]:
    """Returns the last step, which is saved, and the reason if training must go on later."""
    store, world, pulse = trainer.store, trainer.world, trainer.pulse
    spec, monitor, epoch_ends = store.spec, store.monitor, store.plan.epoch_ends.tolist()
    pulse.enter("data", trainer.batches.state_dict()["step"] + 1)
    with closing(iter(trainer.batches)) as steps:
        for step in steps:
            number, rate = step.number, learning_rate(spec.training, step.number, spec.steps)
            loss, grad_norm = trainer.train_step(step, rate)

            pulse.enter("sync")
            report = RankReport(trainer.speaks, step.keys, step.tokens, loss, pulse.take_seconds(), terminated.is_set())
            reports = world.gather(report)
            if leader:
                leader.stepped(number, step.targets, rate, grad_norm, reports)
            if monitor and monitor.is_due(number, spec.steps, epoch_ends):
                scores = validate(trainer, monitor)
                if leader:
                    leader.validated(number, monitor.data_digest, scores)

            decision = world.broadcast(leader.decide(number, reports) if leader else Decision())
            if decision.save:
                trainer.save(store.checkpoint(number), number, resumable=decision.resumable, final=decision.final)
                if leader:
                    leader.saved(decision.resumable)
            if decision.stop or decision.final:
                break
            pulse.enter("data", number + 1)
    return number, decision.stop
