"""Runs a trained model over tokenized samples, such as a held-out split.

A split's samples are stored in chunks. A record, one entry of the raw data, may give several samples or none.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import lru_cache
from itertools import cycle, groupby, islice
from threading import Lock
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from workflow_lib.batching.generator import to_device
from workflow_lib.batching.order import seeded_permutation
from workflow_lib.batching.placement import split_microbatches
from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.records import Record
from workflow_lib.inference.device_map import get_weight_budgets, load_for_inference
from workflow_lib.inference.settings import InferencePrecision
from workflow_lib.kernels.attention.sdpa import disable_cudnn_attention
from workflow_lib.models.autocast import autocast
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.int8 import quantize_linear_layers
from workflow_lib.models.packing import enable_packing
from workflow_lib.shards.cache import INPUT_IDS, Sample
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.tasks.encoder import SampleEncoder
from workflow_lib.tasks.learner import InferenceContext, Learner, MediaAblation, TaskModel
from workflow_lib.training.distributed import DTYPES, resolve_precision
from workflow_lib.training.reference_logprobs import with_reference_logprobs

MAX_OPEN_CHUNKS = 1024
"""At most this many chunks stay open while media are drawn from all over a split."""
MAX_EXAMPLE_TOKENS = 128
"""The most tokens of a reply that is generated for the report."""
SMALL_BATCH_TOKENS = 2048
"""The most tokens in a padded batch, so that sorted samples need little padding, and on a CPU, whose cache they fit."""
INT8_BATCH_TOKENS = 1024
"""int8 passes over its activations more often, and so gains more from the cache."""
PADDED_BATCHING = BatchingSettings(strategy="padded")
"""The default batching, which every model can run."""


class Predictor:
    """Batches samples and runs the task's `Learner.predict` on them, in the given precision.

    The constructor reads the weights that `model` has on the meta device, and puts the model in eval mode, in place.
    Samples are packed if `batching` says so and the learner can take them. `host_bytes` is the job's memory, if known.
    """

    def __init__(
        self,
        learner: Learner,
        model: TaskModel,
        tokenizer: Tokenizer,
        pad_id: int,
        device: torch.device,
        precision: InferencePrecision,
        batching: BatchingSettings = PADDED_BATCHING,
        host_bytes: float | None = None,
    ) -> None:
        self._learner = learner
        self._model = model.eval()
        self._tokenizer = tokenizer
        is_packed = batching.packed and learner.predicts_packed
        tokens = batching.micro_batch_tokens
        tokens = tokens if is_packed and device.type != "cpu" else min(tokens, SMALL_BATCH_TOKENS)
        tokens = min(tokens, INT8_BATCH_TOKENS) if precision == "int8" else tokens
        strategy = "packed" if is_packed else "padded"
        self._batching = batching.model_copy(update={"strategy": strategy, "micro_batch_tokens": tokens})
        self._collator = SequenceCollator(self._batching.packed, pad_id)
        self._device = device
        self._dtype = torch.float32 if precision == "int8" else DTYPES[resolve_precision(precision, device)]
        disable_cudnn_attention()
        if self._batching.packed:
            enable_packing(model.net)
        load_for_inference(model.net, self._dtype, get_weight_budgets(device, host_bytes))
        if precision == "int8":
            quantize_linear_layers(model.net.base_model)
        is_offloaded = any(weight.is_meta for weight in model.parameters())
        self.runs_side_by_side = device.type == "cpu" and learner.is_thread_safe and not is_offloaded
        """Whether the forward passes of two threads run at once. Otherwise they take turns."""
        self._turn: AbstractContextManager[Any] = nullcontext() if self.runs_side_by_side else Lock()

    def autocast(self) -> AbstractContextManager[Any]:
        """Returns the context in which the model must run."""
        return autocast(self._device, self._dtype)

    def predict_split(
        self, reader: CacheReader, reference_logprobs: Iterable[Any] | None = None, only: Container[int] | None = None
    ) -> Iterator[tuple[int, Any]]:
        """Yields each sample's record index and prediction, in source order, of all records or of those in `only`.

        `reference_logprobs` has the base model's log-probabilities for each sample, for a task such as DPO. A sample
        with media is predicted again with another sample's media, to show how much the model uses them. Its prediction
        is then a `MediaAblation` of both.
        """
        logprobs, donors = iter(reference_logprobs or ()), _iter_media_donors(reader)
        for chunk in reader.cache.chunks:
            samples = [sample for sample in reader.read_chunk(chunk) if only is None or sample.origin.record in only]
            if reference_logprobs:
                samples = [with_reference_logprobs(sample, next(logprobs)) for sample in samples]
            results = self.predict(samples)
            if chunk.tar:
                swapped = [_swap_media(sample, next(donors)) for sample in samples]
                results = list(map(MediaAblation, results, self.predict(swapped)))
            yield from zip((sample.origin.record for sample in samples), results, strict=True)

    def generate_examples(self, reader: CacheReader, encoder: SampleEncoder, count: int) -> None:
        """Has the learner generate text for the first `count` records that have a sample."""
        firsts = (next(group) for _, group in groupby(reader, lambda sample: sample.origin.record))
        with self.autocast():
            context = InferenceContext(self._model.net, encoder, lambda contents: [], MAX_EXAMPLE_TOKENS)
            self._learner.generate_examples(context, list(islice(firsts, count)))

    @torch.inference_mode()
    def predict(self, samples: Sequence[Sample]) -> list[Any]:
        """Returns each sample's result from `Learner.predict`, whose type depends on the task, in the order given."""
        lengths = np.array([len(sample.fields[INPUT_IDS]) for sample in samples])
        results: dict[int, Any] = {}
        for indices in split_microbatches(np.argsort(-lengths, kind="stable").tolist(), lengths, self._batching):
            batch = [samples[index] for index in indices]
            inputs = to_device(self._learner.collate(batch, self._collator), self._device)
            with self._turn, self.autocast():
                results |= zip(indices, self._learner.predict(self._model, batch, inputs, self._tokenizer), strict=True)
        return [results[index] for index in range(len(samples))]


def _iter_media_donors(reader: CacheReader) -> Iterator[Sample]:
    """Yields another sample for each sample, from anywhere in the split, since neighbours often share their answer."""
    ring = seeded_permutation(reader.cache.num_samples, "shuffled media")
    open_chunk = lru_cache(MAX_OPEN_CHUNKS)(reader.open_chunk)
    starts = np.cumsum([0, *(chunk.samples for chunk in reader.cache.chunks)])
    for donor in np.roll(ring, 1)[np.argsort(ring)]:
        chunk_index = int(np.searchsorted(starts, donor, side="right")) - 1
        yield open_chunk(chunk_index)[donor - starts[chunk_index]]


def _swap_media(sample: Sample, donor: Sample) -> Sample:
    """Returns the sample with the donor's media, repeated or cut to the same number of items."""
    return replace(sample, media=tuple(islice(cycle(donor.media), len(sample.media))))


def group_by_record(
    records: Iterable[Record], results: Iterable[tuple[int, Any]]
) -> Iterator[tuple[Record, list[Any]]]:
    """Yields each record with its samples' predictions, from `predict_split`. A record without samples gets none."""
    groups = ((index, [result for _, result in group]) for index, group in groupby(results, lambda pair: pair[0]))
    exhausted: tuple[int, list[Any]] = (-1, [])
    index, group = next(groups, exhausted)
    for record in records:
        yield record, group if record.index == index else []
        if record.index == index:
            index, group = next(groups, exhausted)
