"""Records to samples, with long text split into windows so that no word is lost."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple, Self

from tokenizers import Tokenizer

from workflow_lib.core.records import Record, Span, TaggedText
from workflow_lib.models.settings import TokenizerReceipt
from workflow_lib.shards.cache import INPUT_IDS, TARGETS, Array, Fields, Sample
from workflow_lib.shards.indexed import token_dtype
from workflow_lib.tasks.base import Encoder
from workflow_lib.tasks.ner.pieces import Pieces, WordTokenizer

WORD_STARTS = "word_starts"
"""The labelled token of each word that the sample owns, and then of each in the context after those."""
SPANS = "spans"
"""Label, start and end of each entity, counted in the owned words. One may reach beyond them."""
WORDS_AROUND = "words_around"
"""How many of the record's words come before the owned ones, and how many after."""


class Window(NamedTuple):
    seen: range
    owned: range


class Words(NamedTuple):
    """A sample's words. Only those that it owns are trained on and predicted."""

    starts: Array
    owned: int
    before: int
    after: int
    spans: list[Span]

    @classmethod
    def of(cls, sample: Sample) -> Self:
        fields = sample.fields
        spans = [Span(sample.cache.labels[label], *extent) for label, *extent in fields[SPANS].reshape(-1, 3).tolist()]
        before, after = fields[WORDS_AROUND].tolist()
        return cls(fields[WORD_STARTS], int(fields[TARGETS][0]), before, after, spans)


def plan_windows(bounds: Sequence[int], room: int, context: int) -> Iterator[Window]:
    """Each word is owned by one window. `bounds` are the words' token offsets, and the total."""
    words, start = len(bounds) - 1, 0
    while start < words:
        first = bisect_left(bounds, max(bounds[start] - context, bounds[start + 1] - room))
        last = bisect_right(bounds, bounds[first] + room) - 1
        stop = last if last == words else max(start + 1, bisect_right(bounds, bounds[last] - context) - 1)
        yield Window(range(first, last), range(start, stop))
        start = stop


class NerEncoder(Encoder):
    def __init__(
        self, tokenizer: Tokenizer, receipt: TokenizerReceipt, labels: list[str], cutoff_len: int, context: float
    ) -> None:
        self.dtypes = {INPUT_IDS: token_dtype(receipt.vocabulary)} | dict.fromkeys(
            (WORD_STARTS, SPANS, WORDS_AROUND), "int32"
        )
        self.counts = Counter()
        self._tokenizer = tokenizer
        self._words = WordTokenizer(tokenizer)
        self._unknown_id = receipt.unknown_id
        self._label_ids = {label: number for number, label in enumerate(labels)}

        probe = tokenizer.encode("a")
        content = [index for index, special in enumerate(probe.special_tokens_mask) if not special]
        self._opening, self._closing = probe.ids[: content[0]], probe.ids[content[-1] + 1 :]
        self._room = cutoff_len - len(self._opening) - len(self._closing)
        self._context = int(self._room * context)

    def encode(self, records: Sequence[Record]) -> Iterator[list[Fields]]:
        texts = [record.content for record in records]
        for text, pieces in zip(texts, self._words(texts), strict=True):
            self._fit(pieces)
            bounds = [0, *accumulate(map(len, pieces))]
            windows = list(plan_windows(bounds, self._room, self._context))
            self.counts["records split into windows"] += len(windows) > 1
            yield [self._sample(text, pieces, bounds, window) for window in windows]

    def trained_text(self, sample: Sample) -> str:
        ids, own = sample.fields[INPUT_IDS].tolist(), Words.of(sample)
        bounds = [*own.starts.tolist(), len(ids) - len(self._closing)][: own.owned + 1]
        words = [self._decode(ids[start:end]) for start, end in pairwise(bounds)]
        for label, start, end in sorted(own.spans, key=lambda span: span.end - span.start):
            first, last = max(start, 0), min(end, len(words)) - 1
            words[first] = f"[{words[first]}"
            words[last] = f"{words[last]}]({label})"
        return " ".join(words)

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False)).strip()

    def _fit(self, pieces: Pieces) -> None:
        for word in pieces:
            if not word:
                self.counts["words with no token, given the unknown token"] += 1
                word.append(self._unknown_id)
            elif len(word) > self._room:
                self.counts["words cut to cutoff_len"] += 1
                del word[self._room :]

    def _sample(self, text: TaggedText, pieces: Pieces, bounds: list[int], window: Window) -> Fields:
        seen, owned = window
        shift = len(self._opening) - bounds[seen.start]
        return {
            INPUT_IDS: [*self._opening, *chain.from_iterable(pieces[seen.start : seen.stop]), *self._closing],
            WORD_STARTS: [
                shift + bounds[word] + self._words.labelled_piece(text.words[word], pieces[word])
                for word in range(owned.start, seen.stop)
            ],
            SPANS: [
                number
                for label, start, end in text.spans
                if start < owned.stop and end > owned.start
                for number in (self._label_ids[label], start - owned.start, end - owned.start)
            ],
            WORDS_AROUND: [owned.start, len(pieces) - owned.stop],
            TARGETS: [len(owned)],
        }
