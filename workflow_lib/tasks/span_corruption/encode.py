"""Implements T5's span corruption, and splits documents into windows that fit `cutoff_len` once corrupted."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import INPUT_IDS, NUM_TARGETS_FIELD, Sample, SampleFields
from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder, SamplePreview
from workflow_lib.tasks.language.documents import tokenize_documents


@dataclass(frozen=True)
class SpanCorruptor:
    """Replaces random spans of a sample by sentinel tokens. The replaced tokens are called noise, as in T5."""

    noise_density: float
    """The share of a text's tokens that are replaced."""
    mean_span_length: float
    """The mean number of tokens in a replaced span."""
    sentinel_ids: list[int]
    """The ids of `<extra_id_0>`, `<extra_id_1>` and so on. A sample has at most this many spans."""
    eos_id: int
    """The token that ends both the encoder's input and the decoder's target."""

    def count_noise(self, length: int) -> tuple[int, int]:
        """Returns the number of noise tokens in a text of `length` tokens, and the number of spans that they form."""
        noise = min(max(round(length * self.noise_density), 1), length - 1)
        return noise, min(max(round(noise / self.mean_span_length), 1), length - noise, len(self.sentinel_ids))

    def target_length(self, length: int) -> int:
        """Returns the length of the target for a text of `length` tokens: the noise tokens, sentinels and EOS."""
        return sum(self.count_noise(length)) + 1

    def max_raw_length(self, cutoff_len: int) -> int:
        """Returns the length of the longest text whose corrupted form, with EOS, fits in `cutoff_len` tokens."""
        return next(n for n in count(2) if n - self.count_noise(n)[0] + self.count_noise(n)[1] + 1 > cutoff_len) - 1

    def __call__(self, sample: Sample) -> tuple[Array, Array]:
        """Returns the encoder's input and the decoder's target. Kept and noise runs alternate, a kept run first."""
        ids, rng = sample.fields[INPUT_IDS].astype(np.int64), sample.make_rng()
        noise, spans = self.count_noise(len(ids))

        def draw_lengths(total: int) -> Array:
            return np.diff(np.sort(rng.permutation(total - 1)[: spans - 1] + 1), prepend=0, append=total)

        runs = np.split(ids, np.cumsum(np.column_stack([draw_lengths(len(ids) - noise), draw_lengths(noise)]))[:-1])
        sentinels = np.array(self.sentinel_ids[:spans])[:, None]
        source = [part for pair in zip(runs[::2], sentinels, strict=True) for part in pair]
        target = [part for pair in zip(sentinels, runs[1::2], strict=True) for part in pair]
        return np.concatenate([*source, [self.eos_id]]), np.concatenate([*target, [self.eos_id]])


class SpanCorruptionEncoder(SampleEncoder):
    """Stores documents uncorrupted, in windows of about equal length. The noise is drawn when a batch is built."""

    def __init__(self, setup: EncoderSetup, corruptor: SpanCorruptor) -> None:
        super().__init__(setup)
        self._corruptor = corruptor
        self._max_window = corruptor.max_raw_length(setup.cutoff_len)

    def encode(self, records: Sequence[Record]) -> Iterator[list[SampleFields]]:
        """Yields a list for each document, with a sample for each window, or none if it has fewer than two tokens."""
        for record, ids in zip(records, tokenize_documents(self, records), strict=True):
            if len(ids) < 2:
                self.report_issue("documents of one token, left out", record)
            windows = np.array_split(ids, math.ceil(len(ids) / self._max_window)) if len(ids) > 1 else []
            yield [{INPUT_IDS: part, NUM_TARGETS_FIELD: [self._corruptor.target_length(len(part))]} for part in windows]

    def preview(self, sample: Sample) -> SamplePreview:
        """Corrupts the sample, and decodes the encoder's input and the decoder's target."""
        source, target = self._corruptor(sample)
        return SamplePreview([(self.decode(source), False)], self.decode(target))
