"""Documents in windows that fit `cutoff_len` once they are corrupted, and the corruption itself."""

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
    noise_density: float
    mean_span_length: float
    sentinel_ids: list[int]
    eos_id: int

    def count_noise(self, length: int) -> tuple[int, int]:
        """The tokens that are hidden in a text of this length, and the spans that they form."""
        hidden = min(max(round(length * self.noise_density), 1), length - 1)
        return hidden, min(max(round(hidden / self.mean_span_length), 1), length - hidden, len(self.sentinel_ids))

    def max_raw_length(self, cutoff_len: int) -> int:
        return next(n for n in count(2) if n - self.count_noise(n)[0] + self.count_noise(n)[1] + 1 > cutoff_len) - 1

    def __call__(self, sample: Sample) -> tuple[Array, Array]:
        """The source and the target. Kept and hidden runs alternate, a kept one first."""
        ids, random = sample.fields[INPUT_IDS].astype(np.int64), sample.make_rng()
        hidden, spans = self.count_noise(len(ids))

        def lengths(total: int) -> Array:
            return np.diff(np.sort(random.permutation(total - 1)[: spans - 1] + 1), prepend=0, append=total)

        runs = np.split(ids, np.cumsum(np.column_stack([lengths(len(ids) - hidden), lengths(hidden)]))[:-1])
        sentinels = np.array(self.sentinel_ids[:spans])[:, None]
        source = [part for pair in zip(runs[::2], sentinels, strict=True) for part in pair]
        target = [part for pair in zip(sentinels, runs[1::2], strict=True) for part in pair]
        return np.concatenate([*source, [self.eos_id]]), np.concatenate([*target, [self.eos_id]])


class SpanCorruptionEncoder(SampleEncoder):
    def __init__(self, setup: EncoderSetup, corruptor: SpanCorruptor) -> None:
        super().__init__(setup)
        self._corruptor = corruptor
        self._max_text_tokens = corruptor.max_raw_length(setup.cutoff_len)

    def encode(self, records: Sequence[Record]) -> Iterator[list[SampleFields]]:
        for record, ids in zip(records, tokenize_documents(self, records, ([], [])), strict=True):
            if len(ids) < 2:
                self.report_issue("documents of one token, left out", record)
            windows = np.array_split(ids, -(-len(ids) // self._max_text_tokens)) if len(ids) > 1 else []
            yield [
                {INPUT_IDS: window, NUM_TARGETS_FIELD: [sum(self._corruptor.count_noise(len(window))) + 1]}
                for window in windows
            ]

    def preview(self, sample: Sample) -> SamplePreview:
        source, target = self._corruptor(sample)
        return SamplePreview([(self.decode(source), False)], self.decode(target))
