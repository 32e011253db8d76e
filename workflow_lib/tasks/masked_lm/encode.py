"""Splits documents into samples for masked language modelling, and marks where each word and sentence starts.

A window is the part of a document that goes into one sample. A token's role says whether it is special, starts a
sentence, starts a word or continues one.
"""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.records import Record
from workflow_lib.models.tokenizer import TokenizedText
from workflow_lib.shards.cache import INPUT_IDS, NUM_TARGETS_FIELD, Sample, SampleFields
from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder, SamplePreview
from workflow_lib.tasks.masked_lm import MaskedLmSettings
from workflow_lib.tasks.masked_lm.masking import INSIDE_WORD, SENTENCE_START, SPECIAL, TOKEN_ROLES, WORD_START, Masker

_QUOTE_OR_SENTENCE_END = re.compile(r"\u201c[^\u201d]{0,300}\u201d|([\u3002\uff01\uff1f]+|\u2026{2}|[.!?]+(?=\s)|\n)")


class MaskedLmEncoder(SampleEncoder):
    """Stores documents unmasked, in windows that end between words. Masks are drawn later, when a batch is built.

    `dtypes` has the dtype in which each field of a sample is stored.
    """

    def __init__(self, setup: EncoderSetup, settings: MaskedLmSettings) -> None:
        super().__init__(setup)
        self.dtypes[TOKEN_ROLES] = "uint8"
        self._settings = settings
        self._masker = Masker(settings.max_ngram, **settings.tokenizer_details(self.metadata))
        self._max_window = self.max_text_tokens - (1 if settings.sentence_order else 0)  # for the second separator

    def encode(self, records: Sequence[Record]) -> Iterator[list[SampleFields]]:
        """Yields a list for each document, with a sample for each of its windows.

        A sample has the unmasked token ids, the tokens' roles and the number of tokens to mask.
        """
        texts = [record.content.input_key for record in records]
        for record, text, tokens in zip(records, texts, self.tokenize(texts, records), strict=True):
            if not tokens.ids:
                self.report_issue("documents with no token, left out", record)
            roles = self._token_roles(text, tokens)
            yield [self._build_sample(tokens.ids[part], roles[part].copy()) for part in self._split_windows(roles)]

    def preview(self, sample: Sample) -> SamplePreview:
        """Masks the sample and decodes it. The trained text is the original words under the masks."""
        masked = self._masker(sample)
        is_trained, original = np.isin(np.arange(len(masked.ids)), masked.positions), masked.ids.copy()
        original[masked.positions] = masked.labels
        targets = (text.strip() for text, trained in self.decode_segments(original, is_trained) if trained)
        return SamplePreview(self.decode_segments(masked.ids, is_trained), " | ".join(targets))

    def _token_roles(self, text: str, tokens: TokenizedText) -> Array:
        roles, starts = np.full(len(tokens.ids), WORD_START), np.array([start for start, _ in tokens.offsets])
        if self._settings.whole_words:
            roles[1:][np.diff(np.array(tokens.word_ids, dtype=float)) == 0] = INSIDE_WORD
        if self._settings.chinese_words:
            import rjieba

            words = rjieba.cut(text)
            bounds = zip(accumulate(map(len, words), initial=0), words, strict=False)
            inside = [start + n for start, word in bounds if not word.isascii() for n in range(1, len(word))]
            roles[np.isin(starts, inside)] = INSIDE_WORD
        if self._settings.sentence_order:
            ends = [match.end() for match in _QUOTE_OR_SENTENCE_END.finditer(text) if match[1]]
            is_first = np.isin(np.arange(len(roles)), np.searchsorted(starts, ends))
            roles[is_first & (roles == WORD_START)] = SENTENCE_START
        return roles

    def _split_windows(self, roles: Array) -> Iterator[slice]:
        """Yields windows of about equal length, so that the last is not a few tokens with no context."""
        start = 0
        while remaining := len(roles) - start:
            end = start + math.ceil(remaining / math.ceil(remaining / self._max_window))
            end = next((at for at in range(end, start, -1) if at == len(roles) or roles[at] != INSIDE_WORD), end)
            yield slice(start, end)
            start = end

    def _build_sample(self, ids: list[int], roles: Array) -> SampleFields:
        roles[0] = WORD_START
        spare_separator = self.suffix_ids[-1:] if (roles == SENTENCE_START).any() else []
        prefix, suffix = self.prefix_ids, self.suffix_ids + spare_separator
        shortest_word = int(np.diff(np.flatnonzero(roles != INSIDE_WORD), append=len(roles)).min())
        return {
            INPUT_IDS: [*prefix, *ids, *suffix],
            TOKEN_ROLES: np.pad(roles, (len(prefix), len(suffix)), constant_values=SPECIAL),
            NUM_TARGETS_FIELD: [max(shortest_word, round(self._settings.mask_share * len(ids)))],
        }
