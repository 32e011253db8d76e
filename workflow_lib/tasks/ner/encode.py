"""Encodes tagged text as samples. Long text is split into overlapping windows, so that no word is lost.

A window's target words are the ones that it is trained on and predicts. The words around them are only context. A
word's labelled token is the one at which the model predicts for that word, usually its first. With
`task.context`, a sample also has tokens of the neighbouring records in its document.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import partial
from itertools import accumulate, chain, groupby, pairwise
from typing import NamedTuple, Self

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.records import Record
from workflow_lib.core.tagged_text import UNKNOWN_LABEL, Span, TaggedText
from workflow_lib.shards.cache import INPUT_IDS, LETTER_CASE_IDS, NUM_TARGETS_FIELD, Sample, SampleFields
from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder, SamplePreview
from workflow_lib.tasks.ner.word_tokenizer import TokenIdsByWord, WordTokenizer

WORD_STARTS = "word_starts"
"""The sample field with the position of the labelled token of each target word, and of each context word after them.

A position is an index into the sample's `input_ids`, special tokens included.
"""
SPANS = "spans"
"""The sample field with three numbers for each entity that overlaps the target words, flattened.

They are its type's index in the split's labels, its start and its exclusive end, in words from the first target word.
An entity may start before the target words, so that its start is negative, or end after them.
"""
UNKNOWN_ID = -1
"""Stands in `SPANS` for the type of a run of unknown words."""
CONTEXT_AFTER = "context_after"
"""The sample field with the number of tokens from later records. A cache has it only with `task.context`."""
WORDS_AROUND = "words_around"
"""The sample field with the numbers of the record's words that come before and after the target words."""
MAX_DOCUMENT_RECORDS = 1000
_LONG_DOCUMENT = (
    f"records with `context` from a document of over {MAX_DOCUMENT_RECORDS:,}, which may lack -DOCSTART- lines"
)


class LetterCase(IntEnum):
    """How a word is capitalised. Models store an embedding for each value, so the values must not change."""

    NONE, LOWER, UPPER, CAPITALISED, MIXED = range(5)

    @classmethod
    def of(cls, word: str) -> "LetterCase":
        """Returns the case of a word's letters. Digits, punctuation and scripts without case have `NONE`."""
        if word.islower() or word.isupper():
            return cls.LOWER if word.islower() else cls.UPPER
        if word.lower() == word.upper():
            return cls.NONE
        return cls.CAPITALISED if word[1:].islower() else cls.MIXED


class WordWindow(NamedTuple):
    """The words of a record that one sample feeds to the model, and the target words among them."""

    input_words: range
    """The indices, in the record, of all the words in the sample: the target words and their context."""
    target_words: range
    """The indices, in the record, of the words that the sample is trained on and predicts."""


class SampleWords(NamedTuple):
    """The word-level fields of a sample. Only its target words are trained on and predicted."""

    token_positions: Array
    """The position of the labelled token of each target word, and then of each context word after the targets."""
    num_targets: int
    """The number of target words."""
    num_before: int
    """The number of the record's words before the targets, so 0 in the record's first window."""
    num_after: int
    """The number of the record's words after the targets, so 0 in the record's last window."""
    spans: list[Span]
    """The entities that overlap the target words, in words from the first target word."""
    unknown: Sequence[Span] = ()
    """The runs of words that may or may not be in an entity, counted likewise."""
    split_types: Sequence[str] = ()
    """The entity types that occur in the sample's split."""

    @classmethod
    def from_sample(cls, sample: Sample) -> Self:
        """Reads the word-level fields of an encoded sample."""
        fields, types, rows = sample.fields, sample.cache.labels, sample.fields[SPANS].reshape(-1, 3).tolist()
        spans = [Span(types[label], *extent) for label, *extent in rows if label != UNKNOWN_ID]
        unknown = [Span(UNKNOWN_LABEL, *extent) for label, *extent in rows if label == UNKNOWN_ID]
        before, after = fields[WORDS_AROUND].tolist()
        return cls(fields[WORD_STARTS], int(fields[NUM_TARGETS_FIELD][0]), before, after, spans, unknown, types)

    def mask_unknown(self) -> Array:
        """Returns whether each word of `token_positions` is unknown."""
        is_unknown = np.zeros(len(self.token_positions), dtype=bool)
        for _, start, end in self.unknown:
            is_unknown[max(start, 0) : end] = True
        return is_unknown


def find_word_bounds(sample: Sample, num_suffix_tokens: int) -> Array:
    """Returns the position of each word of `WORD_STARTS`, and then the position after the last word's tokens."""
    num_after = num_suffix_tokens + int(sum(sample.fields.get(CONTEXT_AFTER, ())))
    return np.append(sample.fields[WORD_STARTS], len(sample.fields[INPUT_IDS]) - num_after)


def plan_windows(offsets: Sequence[int], max_tokens: int, context_tokens: int) -> Iterator[WordWindow]:
    """Yields windows of at most `max_tokens` tokens, such that each word is a target in exactly one window.

    `offsets` is each word's first token, and then the total number of tokens. A window has about `context_tokens` of
    context on each side where the record continues.
    """
    num_words, start = len(offsets) - 1, 0
    while start < num_words:
        first = bisect_left(offsets, max(offsets[start] - context_tokens, offsets[start + 1] - max_tokens))
        last = bisect_right(offsets, offsets[first] + max_tokens) - 1
        stop = last if last == num_words else max(start + 1, bisect_right(offsets, offsets[last] - context_tokens) - 1)
        yield WordWindow(range(first, last), range(start, stop))
        start = stop


_Neighbours = tuple[list[int], list[int]]
"""The tokens, or their letter cases, that come before and after a record in its document."""


def _trim_neighbours(before: list[int], after: list[int], room: int) -> _Neighbours:
    """Keeps the nearest tokens, `room` in all. Each side gets half, and whatever the other does not need."""
    num_before = min(len(before), max(room // 2, room - len(after)))
    return before[len(before) - num_before :], after[: room - num_before]


def _list_letter_cases(text: TaggedText, tokens: TokenIdsByWord) -> TokenIdsByWord:
    """Returns the words' tokens, each replaced by its word's letter case."""
    return [[LetterCase.of(word)] * len(ids) for word, ids in zip(text.words, tokens, strict=True)]


def _group_by_document(records: Sequence[Record]) -> Iterator[list[int]]:
    """Yields the indices of each run of records that have the same document, or that have none."""
    runs = groupby(range(len(records)), key=lambda index: (records[index].file_index, records[index].document))
    return (list(indices) for _, indices in runs)


class NerEncoder(SampleEncoder):
    """Tokenizes tagged text word by word. `context_ratio` is the share of a window that is context, on each side.

    `max_neighbour_tokens` is how many tokens of the document's other records a sample may have on each side.
    `dtypes` has the dtype in which each field of a sample is stored.
    """

    def __init__(
        self, setup: EncoderSetup, context_ratio: float, max_neighbour_tokens: int = 0, letter_case: bool = False
    ) -> None:
        super().__init__(setup)
        self.dtypes |= dict.fromkeys((WORD_STARTS, SPANS, WORDS_AROUND), "int32")
        self.dtypes |= {CONTEXT_AFTER: "int32"} if max_neighbour_tokens else {}
        self.dtypes |= {LETTER_CASE_IDS: "uint8"} if letter_case else {}
        self._max_neighbour_tokens = max_neighbour_tokens
        self._label_ids = self.index_labels(SPANS, stride=3) | {UNKNOWN_LABEL: UNKNOWN_ID}
        self.word_tokenizer = WordTokenizer(setup.tokenizer)
        self.window_context_tokens = int(self.max_text_tokens * context_ratio)

    def encode(self, records: Sequence[Record[TaggedText]]) -> Iterator[list[SampleFields]]:
        """Yields a list for each record, with a sample for each of its windows."""
        texts = [record.content for record in records]
        tokenized = self.word_tokenizer(texts)
        for record, tokens in zip(records, tokenized, strict=True):
            self._fix_empty_and_long_words(tokens, record)
        self._report_missing_context(records)
        neighbours = self._iter_neighbours(records, tokenized)
        cases = list(map(_list_letter_cases, texts, tokenized)) if LETTER_CASE_IDS in self.dtypes else []
        neighbours_cases = self._iter_neighbours(records, cases)
        for index, (record, tokens, around) in enumerate(zip(records, tokenized, neighbours, strict=True)):
            bounds = [0, *accumulate(map(len, tokens))]
            windows = list(plan_windows(bounds, self.max_text_tokens, self.window_context_tokens))
            if len(windows) > 1:
                self.report_issue("records split into windows", record)
            samples = [self._build_sample(record.content, tokens, bounds, window, around) for window in windows]
            if cases:
                add_cases = partial(self._add_letter_cases, cases[index], next(neighbours_cases))
                samples = list(map(add_cases, windows, samples))
            yield samples

    def preview(self, sample: Sample) -> SamplePreview:
        """Decodes the input. The trained text is the target words, with each entity as `[words](LABEL)`."""
        ids, layout = sample.fields[INPUT_IDS].tolist(), SampleWords.from_sample(sample)
        bounds = find_word_bounds(sample, len(self.suffix_ids))[: layout.num_targets + 1].tolist()
        words = [self.decode(ids[start:end]).strip() for start, end in pairwise(bounds)]
        unknown = [span for span in layout.unknown if span.start < len(words)]
        for label, start, end in sorted([*layout.spans, *unknown], key=lambda span: span.end - span.start):
            first, last = max(start, 0), min(end, len(words)) - 1
            words[first] = f"[{words[first]}"
            words[last] = f"{words[last]}]({label})"
        return SamplePreview([(self.decode(ids), False)], " ".join(words))

    def _fix_empty_and_long_words(self, tokens: TokenIdsByWord, record: Record) -> None:
        """Gives every word, in place, at least one token and at most as many as fit in a sample."""
        limit = self.max_text_tokens
        for word in tokens:
            if not word:
                self.report_issue("words with no token, given the unknown token", record)
                word.append(self.metadata.unknown_id)
            elif len(word) > limit:
                self.report_issue("words cut to cutoff_len", record)
                del word[limit:]

    def _report_missing_context(self, records: Sequence[Record]) -> None:
        for indices in _group_by_document(records) if self._max_neighbour_tokens else ():
            for record in (records[index] for index in indices):
                if record.document is None:
                    self.report_issue("records in no document, which get no `context`", record)
                elif len(indices) > MAX_DOCUMENT_RECORDS:
                    self.report_issue(_LONG_DOCUMENT, record)

    def _iter_neighbours(self, records: Sequence[Record], tokenized: Sequence[TokenIdsByWord]) -> Iterator[_Neighbours]:
        """Yields the tokens before and after each record in its document, up to `max_neighbour_tokens` of each."""
        limit = self._max_neighbour_tokens
        for indices in _group_by_document(records):
            if not limit or records[indices[0]].document is None:
                yield from (([], []) for _ in indices)
                continue
            ids = [token for index in indices for word in tokenized[index] for token in word]
            for start, end in pairwise(accumulate((sum(map(len, tokenized[index])) for index in indices), initial=0)):
                yield ids[max(start - limit, 0) : start], ids[end : end + limit]

    def _select_tokens(self, tokens: TokenIdsByWord, window: WordWindow, around: _Neighbours) -> tuple[list[int], ...]:
        """Returns a sample's tokens in three parts: of earlier records, of its own record, and of later records."""
        inputs = window.input_words
        own = list(chain.from_iterable(tokens[inputs.start : inputs.stop]))
        adjacent = around[0] if inputs.start == 0 else [], around[1] if inputs.stop == len(tokens) else []
        before, after = _trim_neighbours(*adjacent, self.max_text_tokens - len(own))
        return before, own, after

    def _build_sample(
        self, text: TaggedText, tokens: TokenIdsByWord, bounds: list[int], window: WordWindow, around: _Neighbours
    ) -> SampleFields:
        inputs, targets = window
        before, own, after = self._select_tokens(tokens, window, around)
        shift = len(self.prefix_ids) + len(before) - bounds[inputs.start]
        overlapping = [span for span in text.spans if span.start < targets.stop and span.end > targets.start]
        overlapping += [span for span in text.unknown if span.start < inputs.stop and span.end > targets.start]
        spans = [
            (self._label_ids[label], start - targets.start, end - targets.start) for label, start, end in overlapping
        ]
        return {
            **({CONTEXT_AFTER: [len(after)]} if self._max_neighbour_tokens else {}),
            INPUT_IDS: self.add_special_tokens([*before, *own, *after]),
            WORD_STARTS: [
                shift + bounds[word] + self.word_tokenizer.label_token_index(text.words[word], tokens[word])
                for word in range(targets.start, inputs.stop)
            ],
            SPANS: list(chain.from_iterable(spans)),
            WORDS_AROUND: [targets.start, len(tokens) - targets.stop],
            NUM_TARGETS_FIELD: [len(targets)],
        }

    def _add_letter_cases(
        self, cases: TokenIdsByWord, around: _Neighbours, window: WordWindow, sample: SampleFields
    ) -> SampleFields:
        prefix, suffix = ([LetterCase.NONE] * len(ids) for ids in (self.prefix_ids, self.suffix_ids))
        return {**sample, LETTER_CASE_IDS: [*prefix, *chain(*self._select_tokens(cases, window, around)), *suffix]}
