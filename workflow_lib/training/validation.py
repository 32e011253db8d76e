"""Scores the model on the validation data during training. Each sample counts once, at any world size."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from workflow_lib.batching.generator import to_device
from workflow_lib.batching.placement import cut, deal, level
from workflow_lib.models.rows import Rows
from workflow_lib.shards.cache import INPUT_IDS, TARGETS, Sample
from workflow_lib.training.monitor import LOSS, Monitor
from workflow_lib.training.trainer import Trainer

SAMPLES_AT_ONCE = 1024
"""For each rank. Bounds the outputs that are held, and the time between two pulses."""


def validate(trainer: Trainer, monitor: Monitor) -> dict[str, float]:
    """The scores on the leader, and nothing on the other ranks."""
    spec = trainer.store.spec
    size = SAMPLES_AT_ONCE * trainer.placement.parallel.data_ranks
    loss, samples, results = 0.0, list[Sample](), list[Any]()
    for reader in trainer.store.validation_data(monitor):
        for chunk in reader.cache.chunks:
            read = reader.read_chunk(chunk)
            for start in range(0, len(read), size):
                trainer.pulse.enter("validate")
                shares = trainer.world.gather(list(_evaluate(trainer, read[start : start + size])))
                batches = [batch for share in shares for batch in share]
                loss += sum(batch_loss for batch_loss, _ in batches)
                by_number = {number: result for _, found in batches for number, result in found.items()}
                samples += [read[start + number] for number in sorted(by_number)]
                results += [by_number[number] for number in sorted(by_number)]
    if not trainer.world.leads:
        return {}
    targets = sum(int(sample.fields[TARGETS][0]) for sample in samples)
    return {"samples": len(samples), LOSS: loss / targets, **spec.task.learner(spec.head).measure(samples, results)}


def _evaluate(trainer: Trainer, samples: list[Sample]) -> Iterator[tuple[float, dict[int, Any]]]:
    """This rank's micro-batches: the loss of each, and its samples' results by their number."""
    spec, batching = trainer.store.spec, trainer.placement.batching
    learner, rows = spec.task.learner(spec.head), Rows(batching.packed, spec.tokenizer.pad_id)
    lengths = np.array([len(sample.fields[INPUT_IDS]) for sample in samples])
    hands = deal(np.arange(len(samples)), lengths, trainer.placement.parallel.data_ranks)
    mine = level([cut(hand, lengths, batching) for hand in hands])[trainer.data_rank]
    chosen = [[samples[number] for number in numbers] for numbers in mine]
    outputs = trainer.engine.evaluate(
        [to_device(learner.collate(batch, rows), trainer.world.device) for batch in chosen]
    )
    if trainer.speaks:
        for numbers, batch, output in zip(mine, chosen, outputs, strict=True):
            if numbers:
                yield float(output.loss), dict(zip(numbers, learner.split_scores(batch, output.scores), strict=True))
