"""Scores the model on the validation data during training. Each sample counts once, at any world size."""

from typing import Any

from workflow_lib.shards.cache import NUM_TARGETS_FIELD, Sample
from workflow_lib.training.trainer import Trainer
from workflow_lib.training.validation_monitor import LOSS_METRIC, ValidationMonitor


def run_validation(trainer: Trainer, monitor: ValidationMonitor) -> dict[str, float]:
    """Returns the sample count, mean loss and task metrics on rank 0, and an empty dict on the other ranks."""
    loss, samples, scores = 0.0, list[Sample](), list[Any]()
    for data, reader in zip(monitor.data, trainer.store.validation_readers(monitor), strict=True):
        split = [trainer.reference_logprobs.attach(data.content, index, sample) for index, sample in enumerate(reader)]
        split_loss, split_scores = trainer.evaluate(split)
        loss, samples, scores = loss + split_loss, samples + split, scores + split_scores
    if not trainer.world.is_main_process:
        return {}
    num_targets = sum(int(sample.fields[NUM_TARGETS_FIELD][0]) for sample in samples)
    return {"samples": len(samples), LOSS_METRIC: loss / num_targets, **trainer.learner.measure(samples, scores)}
