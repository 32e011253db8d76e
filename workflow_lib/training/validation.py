"""Scores the model on the validation data during training. Each sample counts once, at any world size."""

from typing import Any

from workflow_lib.shards.cache import NUM_TARGETS_FIELD, Sample
from workflow_lib.training.trainer import Trainer
from workflow_lib.training.validation_monitor import LOSS_METRIC, ValidationMonitor


def run_validation(trainer: Trainer, monitor: ValidationMonitor) -> dict[str, float]:
    """The scores on the leader, and nothing on the other ranks."""
    loss, samples, results = 0.0, list[Sample](), list[Any]()
    for data, reader in zip(monitor.data, trainer.store.validation_readers(monitor), strict=True):
        read = [trainer.reference_logprobs.attach(data.content, number, sample) for number, sample in enumerate(reader)]
        own_loss, own_results = trainer.evaluate(read)
        loss, samples, results = loss + own_loss, samples + read, results + own_results
    if not trainer.world.is_main_process:
        return {}
    targets = sum(int(sample.fields[NUM_TARGETS_FIELD][0]) for sample in samples)
    return {"samples": len(samples), LOSS_METRIC: loss / targets, **trainer.learner.measure(samples, results)}
