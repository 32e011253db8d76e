"""Records to samples, with long text split into windows so that no word is lost."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple, Self

from workflow_lib.core.arrays import Array
from workflow_lib.core.records import Record
from workflow_lib.core.tagged_text import Span, TaggedText
from workflow_lib.shards.cache import INPUT_IDS, NUM_TARGETS_FIELD, Sample, SampleFields
from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder, SamplePreview
from workflow_lib.tasks.ner.word_tokenizer import TokenIdsByWord, WordTokenizer

WORD_STARTS = "word_starts"
"""The labelled token of each word that the sample owns, and then of each in the context after those."""
SPANS = "spans"
"""Label, start and end of each entity, counted in the owned words. One may reach beyond them."""
WORDS_AROUND = "words_around"
"""How many of the record's words come before the owned ones, and how many after."""


class WordWindow(NamedTuple):
    input_words: range
    target_words: range


class SampleWords(NamedTuple):
    """A sample's words. Only those that it owns are trained on and predicted."""

    token_positions: Array
    num_targets: int
    num_before: int
    num_after: int
    spans: list[Span]

    @classmethod
    def from_sample(cls, sample: Sample) -> Self:
        fields = sample.fields
        spans = [Span(sample.cache.labels[label], *extent) for label, *extent in fields[SPANS].reshape(-1, 3).tolist()]
        before, after = fields[WORDS_AROUND].tolist()
        return cls(fields[WORD_STARTS], int(fields[NUM_TARGETS_FIELD][0]), before, after, spans)


def plan_windows(word_offsets: Sequence[int], max_tokens: int, context_tokens: int) -> Iterator[WordWindow]:
    """Each word is owned by one window. `bounds` are the words' token offsets, and the total."""
    words, start = len(word_offsets) - 1, 0
    while start < words:
        first = bisect_left(
            word_offsets, max(word_offsets[start] - context_tokens, word_offsets[start + 1] - max_tokens)
        )
        last = bisect_right(word_offsets, word_offsets[first] + max_tokens) - 1
        stop = (
            last
            if last == words
            else max(start + 1, bisect_right(word_offsets, word_offsets[last] - context_tokens) - 1)
        )
        yield WordWindow(range(first, last), range(start, stop))
        start = stop


class NerEncoder(SampleEncoder):
    def __init__(self, setup: EncoderSetup, context_ratio: float) -> None:
        super().__init__(setup)
        self.dtypes |= dict.fromkeys((WORD_STARTS, SPANS, WORDS_AROUND), "int32")
        self._word_tokenizer = WordTokenizer(setup.tokenizer)
        self._label_ids = {label: number for number, label in enumerate(setup.labels)}
        self._prefix_ids, self._suffix_ids = self.plain_tokenizer.prefix_ids, self.plain_tokenizer.suffix_ids
        self._max_text_tokens = setup.cutoff_len - len(self._prefix_ids) - len(self._suffix_ids)
        self._context_tokens = int(self._max_text_tokens * context_ratio)

    def encode(self, records: Sequence[Record[TaggedText]]) -> Iterator[list[SampleFields]]:
        texts = [record.content for record in records]
        for record, text, pieces in zip(records, texts, self._word_tokenizer(texts), strict=True):
            self._fix_empty_and_long_words(pieces, record)
            bounds = [0, *accumulate(map(len, pieces))]
            windows = list(plan_windows(bounds, self._max_text_tokens, self._context_tokens))
            if len(windows) > 1:
                self.report_issue("records split into windows", record)
            yield [self._build_sample(text, pieces, bounds, window) for window in windows]

    def preview(self, sample: Sample) -> SamplePreview:
        ids, own = sample.fields[INPUT_IDS].tolist(), SampleWords.from_sample(sample)
        bounds = [*own.token_positions.tolist(), len(ids) - len(self._suffix_ids)][: own.num_targets + 1]
        words = [self.decode(ids[start:end]).strip() for start, end in pairwise(bounds)]
        for label, start, end in sorted(own.spans, key=lambda span: span.end - span.start):
            first, last = max(start, 0), min(end, len(words)) - 1
            words[first] = f"[{words[first]}"
            words[last] = f"{words[last]}]({label})"
        return SamplePreview([(self.decode(ids), False)], " ".join(words))

    def _fix_empty_and_long_words(self, pieces: TokenIdsByWord, record: Record) -> None:
        for word in pieces:
            if not word:
                self.report_issue("words with no token, given the unknown token", record)
                word.append(self.setup.tokenizer_metadata.unknown_id)
            elif len(word) > self._max_text_tokens:
                self.report_issue("words cut to cutoff_len", record)
                del word[self._max_text_tokens :]

    def _build_sample(
        self, text: TaggedText, pieces: TokenIdsByWord, bounds: list[int], window: WordWindow
    ) -> SampleFields:
        seen, owned = window
        shift = len(self._prefix_ids) - bounds[seen.start]
        return {
            INPUT_IDS: [*self._prefix_ids, *chain.from_iterable(pieces[seen.start : seen.stop]), *self._suffix_ids],
            WORD_STARTS: [
                shift + bounds[word] + self._word_tokenizer.label_token_index(text.words[word], pieces[word])
                for word in range(owned.start, seen.stop)
            ],
            SPANS: [
                number
                for label, start, end in text.spans
                if start < owned.stop and end > owned.start
                for number in (self._label_ids[label], start - owned.start, end - owned.start)
            ],
            WORDS_AROUND: [owned.start, len(pieces) - owned.stop],
            NUM_TARGETS_FIELD: [len(owned)],
        }
