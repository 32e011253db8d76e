"""Records to samples, with long text split into windows so that no word is lost."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple, Self

from workflow_lib.core.arrays import Array
from workflow_lib.core.records import Record
from workflow_lib.core.tagged import Span, TaggedText
from workflow_lib.shards.cache import INPUT_IDS, TARGETS, Fields, Sample
from workflow_lib.tasks.encoder import Encoder, EncoderSetup, Shown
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
    def __init__(self, setup: EncoderSetup, context: float) -> None:
        super().__init__(setup)
        self.dtypes |= dict.fromkeys((WORD_STARTS, SPANS, WORDS_AROUND), "int32")
        self._words = WordTokenizer(setup.tokenizer)
        self._label_ids = {label: number for number, label in enumerate(setup.labels)}
        self._opening, self._closing = self.plain.opening, self.plain.closing
        self._room = setup.cutoff_len - len(self._opening) - len(self._closing)
        self._context = int(self._room * context)

    def encode(self, records: Sequence[Record[TaggedText]]) -> Iterator[list[Fields]]:
        texts = [record.content for record in records]
        for record, text, pieces in zip(records, texts, self._words(texts), strict=True):
            self._fit(pieces, record)
            bounds = [0, *accumulate(map(len, pieces))]
            windows = list(plan_windows(bounds, self._room, self._context))
            if len(windows) > 1:
                self.note("records split into windows", record)
            yield [self._sample(text, pieces, bounds, window) for window in windows]

    def show(self, sample: Sample) -> Shown:
        ids, own = sample.fields[INPUT_IDS].tolist(), Words.of(sample)
        bounds = [*own.starts.tolist(), len(ids) - len(self._closing)][: own.owned + 1]
        words = [self.decode(ids[start:end]).strip() for start, end in pairwise(bounds)]
        for label, start, end in sorted(own.spans, key=lambda span: span.end - span.start):
            first, last = max(start, 0), min(end, len(words)) - 1
            words[first] = f"[{words[first]}"
            words[last] = f"{words[last]}]({label})"
        return Shown([(self.decode(ids), False)], " ".join(words))

    def _fit(self, pieces: Pieces, record: Record) -> None:
        for word in pieces:
            if not word:
                self.note("words with no token, given the unknown token", record)
                word.append(self.setup.receipt.unknown_id)
            elif len(word) > self._room:
                self.note("words cut to cutoff_len", record)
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
