"""Words to tokens, with long text split into windows so that no word is lost."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from tokenizers import Encoding, Tokenizer

from workflow_lib.core.records import Record, Span
from workflow_lib.models.settings import TokenizerReceipt
from workflow_lib.shards.cache import INPUT_IDS, TARGETS, Fields, Sample
from workflow_lib.shards.indexed import token_dtype
from workflow_lib.tasks.base import Encoder

WORD_STARTS = "word_starts"
"""The first token of each word that the sample owns. Only those are trained on and predicted."""
SPANS = "spans"
"""Label, start and end of each entity, counted in the owned words. One may reach beyond them."""


class Window(NamedTuple):
    seen: range
    owned: range


def plan_windows(bounds: Sequence[int], room: int, context: int) -> Iterator[Window]:
    """Each word is owned by one window. `bounds` are the words' token offsets, and the total."""
    words, start = len(bounds) - 1, 0
    while start < words:
        first = bisect_left(bounds, max(bounds[start] - context, bounds[start + 1] - room))
        last = bisect_right(bounds, bounds[first] + room) - 1
        stop = last if last == words else max(start + 1, bisect_right(bounds, bounds[last] - context) - 1)
        yield Window(range(first, last), range(start, stop))
        start = stop


def sample_spans(sample: Sample) -> list[Span]:
    triples = sample.fields[SPANS].reshape(-1, 3).tolist()
    return [Span(sample.cache.labels[label], start, end) for label, start, end in triples]


class NerEncoder(Encoder):
    def __init__(
        self,
        tokenizer: Tokenizer,
        receipt: TokenizerReceipt,
        labels: list[str],
        cutoff_len: int,
        context: float,
    ) -> None:
        self.dtypes = {INPUT_IDS: token_dtype(receipt.vocabulary), WORD_STARTS: "int32", SPANS: "int32"}
        self.counts = Counter()
        self._tokenizer = tokenizer
        self._unknown_id = receipt.unknown_id
        self._label_ids = {label: number for number, label in enumerate(labels)}

        probe = tokenizer.encode("a")
        content = [index for index, special in enumerate(probe.special_tokens_mask) if not special]
        self._opening, self._closing = probe.ids[: content[0]], probe.ids[content[-1] + 1 :]
        self._room = cutoff_len - len(self._opening) - len(self._closing)
        self._context = int(self._room * context)
        # Byte-level tokenizers mark a word's start by the space before it, which split words have lost.
        running = tokenizer.encode("in it").ids
        self._space = "" if tokenizer.encode(["in", "it"], is_pretokenized=True).ids == running else " "

    def encode(self, records: Sequence[Record]) -> Iterator[list[Fields]]:
        texts = [record.content for record in records]
        spaced = [[text.words[0], *(self._space + word for word in text.words[1:])] for text in texts]
        encodings = self._tokenizer.encode_batch(spaced, is_pretokenized=True, add_special_tokens=False)
        for text, encoding in zip(texts, encodings, strict=True):
            pieces = self._pieces(encoding, len(text.words))
            bounds = [0, *accumulate(map(len, pieces))]
            windows = list(plan_windows(bounds, self._room, self._context))
            self.counts["records split into windows"] += len(windows) > 1
            yield [self._sample(pieces, bounds, text.spans, window) for window in windows]

    def trained_text(self, sample: Sample) -> str:
        ids, starts = sample.fields[INPUT_IDS].tolist(), sample.fields[WORD_STARTS].tolist()
        # Where the last owned word ends is not stored, so any context after it is shown with it.
        ends = [*starts[1:], len(ids) - len(self._closing)]
        words = [self._decode(ids[start:end]) for start, end in zip(starts, ends, strict=True)]
        words[-1] = words[-1].partition(" ")[0]
        for label, start, end in sorted(sample_spans(sample), key=lambda span: span.end - span.start):
            first, last = max(start, 0), min(end, len(words)) - 1
            words[first] = f"[{words[first]}"
            words[last] = f"{words[last]}]({label})"
        return " ".join(words)

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False)).strip()

    def _pieces(self, encoding: Encoding, words: int) -> list[list[int]]:
        pieces: list[list[int]] = [[] for _ in range(words)]
        for token, word in zip(encoding.ids, encoding.word_ids, strict=True):
            assert word is not None, "only special tokens have no word, and none was added"
            pieces[word].append(token)
        for word_pieces in pieces:
            if not word_pieces:
                self.counts["words with no token, given the unknown token"] += 1
                word_pieces.append(self._unknown_id)
            elif len(word_pieces) > self._room:
                self.counts["words cut to cutoff_len"] += 1
                del word_pieces[self._room :]
        return pieces

    def _sample(self, pieces: list[list[int]], bounds: list[int], spans: list[Span], window: Window) -> Fields:
        seen, owned = window
        shift = len(self._opening) - bounds[seen.start]
        return {
            INPUT_IDS: [*self._opening, *chain.from_iterable(pieces[seen.start : seen.stop]), *self._closing],
            WORD_STARTS: [bounds[word] + shift for word in owned],
            SPANS: [
                number
                for label, start, end in spans
                if start < owned.stop and end > owned.start
                for number in (self._label_ids[label], start - owned.start, end - owned.start)
            ],
            TARGETS: [len(owned)],
        }
