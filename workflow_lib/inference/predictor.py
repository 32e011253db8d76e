"""Runs a trained model over a held-out split."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import cycle, groupby, islice
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from workflow_lib.batching.generator import to_device
from workflow_lib.batching.order import seeded_permutation
from workflow_lib.batching.placement import split_microbatches
from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.arrays import Array
from workflow_lib.core.records import Record
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.shards.cache import INPUT_IDS, Sample
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.tasks.learner import Learner, MediaAblation, TaskModel
from workflow_lib.training.reference_logprobs import with_reference_logprobs

MAX_OPEN_CHUNKS = 1024
INFERENCE_BATCHING = BatchingSettings(strategy="padded", micro_batch_tokens=2048)
"""Sorted by length there is little padding, and every model can run it."""


class Predictor:
    """Always in fp32, so that a score does not depend on the device."""

    def __init__(
        self, learner: Learner, model: TaskModel, tokenizer: Tokenizer, pad_id: int, device: torch.device
    ) -> None:
        self._learner = learner
        self._model = model.to(device).eval()
        self._tokenizer = tokenizer
        self._rows = SequenceCollator(packed=False, pad_id=pad_id)
        self._device = device

    def predict_split(
        self, reader: CacheReader, reference_logprobs: Iterable[Any] | None = None
    ) -> Iterator[tuple[int, Any]]:
        """Each sample's record and result, in source order."""
        remaining, donors = iter(reference_logprobs or ()), _iter_media_donors(reader)
        for chunk in reader.cache.chunks:
            samples = reader.read_chunk(chunk)
            if reference_logprobs:
                samples = [with_reference_logprobs(sample, next(remaining)) for sample in samples]
            results = self.predict(samples)
            if chunk.tar:
                swapped = [
                    replace(each, media=_cycle_to_length(next(donors).media, len(each.media))) for each in samples
                ]
                results = list(map(MediaAblation, results, self.predict(swapped)))
            yield from zip((sample.origin.record for sample in samples), results, strict=True)

    @torch.inference_mode()
    def predict(self, samples: Sequence[Sample]) -> list[Any]:
        lengths = np.array([len(sample.fields[INPUT_IDS]) for sample in samples])
        results: dict[int, Any] = {}
        for numbers in split_microbatches(np.argsort(-lengths, kind="stable").tolist(), lengths, INFERENCE_BATCHING):
            chosen = [samples[number] for number in numbers]
            batch = to_device(self._learner.collate(chosen, self._rows), self._device)
            results.update(
                zip(numbers, self._learner.predict(self._model, chosen, batch, self._tokenizer), strict=True)
            )
        return [results[number] for number in range(len(samples))]


def _iter_media_donors(reader: CacheReader) -> Iterator[Sample]:
    """For each sample in turn, another from anywhere in the split: neighbours often share their answer."""
    ring, opened = (
        seeded_permutation(reader.cache.num_samples, "shuffled media"),
        lru_cache(MAX_OPEN_CHUNKS)(reader.open_chunk),
    )
    starts = np.cumsum([0, *(chunk.samples for chunk in reader.cache.chunks)])
    for other in np.roll(ring, 1)[np.argsort(ring)]:
        number = int(np.searchsorted(starts, other, side="right")) - 1
        yield opened(number)[other - starts[number]]


def _cycle_to_length(media: tuple[Array, ...], count: int) -> tuple[Array, ...]:
    return tuple(islice(cycle(media), count))


def group_by_record(
    records: Iterable[Record], results: Iterable[tuple[int, Any]]
) -> Iterator[tuple[Record, list[Any]]]:
    """A record that became no sample has no results."""
    groups = ((number, [result for _, result in group]) for number, group in groupby(results, lambda pair: pair[0]))
    number, own = next(groups)
    for record in records:
        yield record, own if record.index == number else []
        if record.index == number:
            number, own = next(groups, (-1, []))
