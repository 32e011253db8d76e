"""Scores the model on the validation data during training. Each sample counts once, at any world size."""

from typing import Any

from workflow_lib.shards.cache import TARGETS, Sample
from workflow_lib.training.monitor import LOSS, Monitor
from workflow_lib.training.trainer import Trainer


def validate(trainer: Trainer, monitor: Monitor) -> dict[str, float]:
    """The scores on the leader, and nothing on the other ranks."""
    loss, samples, results = 0.0, list[Sample](), list[Any]()
    for data, reader in zip(monitor.data, trainer.store.validation_data(monitor), strict=True):
        read = [trainer.baselines.attach(data.content, number, sample) for number, sample in enumerate(reader)]
        own_loss, own_results = trainer.evaluate(read)
        loss, samples, results = loss + own_loss, samples + read, results + own_results
    if not trainer.world.leads:
        return {}
    targets = sum(int(sample.fields[TARGETS][0]) for sample in samples)
    return {"samples": len(samples), LOSS: loss / targets, **trainer.learner.measure(samples, results)}
