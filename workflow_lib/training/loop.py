"""The train loop. It knows no task and no engine."""

import threading
import time
from pathlib import Path

from workflow_lib.training.attempts import Attempt, Ending, Orders
from workflow_lib.training.leader import Decision, Leader, RankReport
from workflow_lib.training.pulse import Pulse
from workflow_lib.training.schedule import learning_rate
from workflow_lib.training.trainer import Trainer
from workflow_lib.training.trial import rehearse
from workflow_lib.training.world import World


def run_rank(
    attempt: Attempt,
    orders: Orders,
    world: World,
    pulse: Pulse,
    staged: Path | None,
    terminated: threading.Event,
) -> Ending:
    trainer = Trainer(attempt, orders, world, pulse, staged)
    if orders.trial:
        return rehearse(trainer, attempt)
    store, done = trainer.store, orders.resume_step
    if done < store.spec.steps:
        trainer.start()
        if done:
            trainer.load(store.checkpoint(done))
    leader = Leader(store, attempt, orders) if world.leads else None
    trainer.batches.seek(done)
    if stopped := train(trainer, leader, terminated):
        return "stopped", stopped
    trainer.export(store.spec.steps)
    pulse.enter("done")
    return "finished", f"Trained all {store.spec.steps:,} steps."


def train(trainer: Trainer, leader: Leader | None, terminated: threading.Event) -> str | None:
    """Runs the remaining steps. Where it stops short of them, it saves and says why."""
    spec, world, pulse = trainer.store.spec, trainer.world, trainer.pulse
    pulse.enter("data", trainer.batches.state_dict()["step"] + 1)
    for step in trainer.batches:
        rate = learning_rate(spec.training, step.number, spec.steps)
        update = trainer.train_step(step, rate)

        pulse.enter("sync")
        report = RankReport(step.keys, step.tokens, update.loss, pulse.take_seconds(), terminated.is_set())
        reports, decision = world.gather(report), Decision()
        if leader:
            leader.record(step.number, step.targets, rate, update.grad_norm, reports)
            decision = leader.decide(step.number, reports)
        decision = world.broadcast(decision)

        if decision.save:
            began = time.perf_counter()
            if leader:
                leader.before_save()
            trainer.save(trainer.store.checkpoint(step.number), step.number)
            if leader:
                leader.after_save(time.perf_counter() - began)
        if decision.stop:
            return f"Saved step {step.number:,} of {spec.steps:,} and stopped, because {decision.stop}."
        pulse.enter("data", step.number + 1)
    return None
