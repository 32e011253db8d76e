"""Documents in windows that fit `cutoff_len` once they are corrupted, and the corruption itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import INPUT_IDS, TARGETS, Fields, Sample
from workflow_lib.tasks.encoder import Encoder, EncoderSetup, Shown
from workflow_lib.tasks.language.documents import document_tokens


@dataclass(frozen=True)
class Noise:
    share: float
    mean_span: float
    sentinel_ids: list[int]
    eos_id: int

    def counts(self, length: int) -> tuple[int, int]:
        """The tokens that are hidden in a text of this length, and the spans that they form."""
        hidden = min(max(round(length * self.share), 1), length - 1)
        return hidden, min(max(round(hidden / self.mean_span), 1), length - hidden, len(self.sentinel_ids))

    def longest_text(self, cutoff_len: int) -> int:
        return next(n for n in count(2) if n - self.counts(n)[0] + self.counts(n)[1] + 1 > cutoff_len) - 1

    def __call__(self, sample: Sample) -> tuple[Array, Array]:
        """The source and the target. Kept and hidden runs alternate, a kept one first."""
        ids, random = sample.fields[INPUT_IDS].astype(np.int64), sample.random()
        hidden, spans = self.counts(len(ids))

        def lengths(total: int) -> Array:
            return np.diff(np.sort(random.permutation(total - 1)[: spans - 1] + 1), prepend=0, append=total)

        runs = np.split(ids, np.cumsum(np.column_stack([lengths(len(ids) - hidden), lengths(hidden)]))[:-1])
        sentinels = np.array(self.sentinel_ids[:spans])[:, None]
        source = [part for pair in zip(runs[::2], sentinels, strict=True) for part in pair]
        target = [part for pair in zip(sentinels, runs[1::2], strict=True) for part in pair]
        return np.concatenate([*source, [self.eos_id]]), np.concatenate([*target, [self.eos_id]])


class SpanEncoder(Encoder):
    def __init__(self, setup: EncoderSetup, noise: Noise) -> None:
        super().__init__(setup)
        self._noise = noise
        self._room = noise.longest_text(setup.cutoff_len)

    def encode(self, records: Sequence[Record]) -> Iterator[list[Fields]]:
        for record, ids in zip(records, document_tokens(self, records, ([], [])), strict=True):
            if len(ids) < 2:
                self.note("documents of one token, left out", record)
            windows = np.array_split(ids, -(-len(ids) // self._room)) if len(ids) > 1 else []
            yield [{INPUT_IDS: window, TARGETS: [sum(self._noise.counts(len(window))) + 1]} for window in windows]

    def show(self, sample: Sample) -> Shown:
        source, target = self._noise(sample)
        return Shown([(self.decode(source), False)], self.decode(target))
