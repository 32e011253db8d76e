"""Runs a trained model over a held-out split."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch

from workflow_lib.batching.generator import to_device
from workflow_lib.batching.placement import cut
from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.models.rows import Rows
from workflow_lib.shards.cache import INPUT_IDS, CacheReader, Sample
from workflow_lib.tasks.learner import Learner, TaskModel

BATCHING = BatchingSettings(strategy="padded", micro_batch_tokens=2048)
"""Sorted by length there is little padding, and every model can run it."""


class Predictor:
    """Always in fp32, so that a score does not depend on the device."""

    def __init__(self, learner: Learner, model: TaskModel, pad_id: int, device: torch.device) -> None:
        self._learner = learner
        self._model = model.to(device).eval()
        self._rows = Rows(packed=False, pad_id=pad_id)
        self._device = device

    def by_record(self, reader: CacheReader) -> Iterator[tuple[str, list[Any]]]:
        """Each record's source, and a result for each of its samples, in source order."""
        for chunk in reader.cache.chunks:
            samples = reader.read_chunk(chunk)
            results = zip(samples, self.predict(samples), strict=True)
            for _, group in groupby(results, key=lambda pair: pair[0].origin.record):
                windows = list(group)
                yield windows[0][0].source, [result for _, result in windows]

    @torch.inference_mode()
    def predict(self, samples: Sequence[Sample]) -> list[Any]:
        lengths = np.array([len(sample.fields[INPUT_IDS]) for sample in samples])
        results: dict[int, Any] = {}
        for numbers in cut(np.argsort(-lengths, kind="stable").tolist(), lengths, BATCHING):
            chosen = [samples[number] for number in numbers]
            output = self._model(to_device(self._learner.collate(chosen, self._rows), self._device))
            results.update(zip(numbers, self._learner.split_scores(chosen, output.scores), strict=True))
        return [results[number] for number in range(len(samples))]
