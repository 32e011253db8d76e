"""Tokenizes each distinct word once, where that gives the ids of the whole text. The gain grows with the corpus."""

import json
import re
from collections.abc import Callable, Sequence
from itertools import chain

from tokenizers import Tokenizer

MAX_CACHED_CHARACTERS = 4_000_000
"""Of the words that are remembered. Past that it starts afresh."""

_WORD_SEPARATOR = re.compile(r" (?<=\S )(?=\S)")
"""A lone space. Other white space stays inside a word, since byte-level tokenizers join it."""
_SAFE_NORMALIZERS = {
    ("BertPreTokenizer",): (None, "BertNormalizer"),
    ("ByteLevel",): (None, "NFC"),
    ("Digits", "ByteLevel"): (None, "NFC"),
}
"""The pre-tokenizers that always cut at such a gap, each with the normalizers that leave the gap alone."""


def tokenizes_words_independently(tokenizer: Tokenizer) -> bool:
    """Whether its definition shows that no word's ids depend on another word."""
    definition = json.loads(tokenizer.to_str())
    cutter = definition["pre_tokenizer"] or {}
    steps = cutter.get("pretokenizers", [cutter])
    return (
        (definition["normalizer"] or {}).get("type")
        in _SAFE_NORMALIZERS.get(tuple(step.get("type") for step in steps), ())
        and all(step.get("use_regex", True) and not step.get("add_prefix_space") for step in steps)
        and not definition["model"].get("dropout")
        and tokenizer.encode_special_tokens
        and all(token["special"] for token in definition["added_tokens"])
    )


class WordCache:
    def __init__(self, encode: Callable[[Sequence[str]], list[list[int]]]) -> None:
        self._encode = encode
        self._ids_by_word: dict[str, list[int]] = {}
        """The ids of each word, after a space."""
        self._num_characters = 0

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        if self._num_characters > MAX_CACHED_CHARACTERS:
            self._ids_by_word, self._num_characters = {}, 0
        later = list(map(_WORD_SEPARATOR.split, texts))
        found = self._encode([words.pop(0) for words in later])
        new = list(set(chain.from_iterable(later)).difference(self._ids_by_word))
        self._ids_by_word.update(zip(new, self._encode([f" {word}" for word in new]), strict=True))
        self._num_characters += sum(map(len, new))
        for ids, words in zip(found, later, strict=True):
            ids += chain.from_iterable(map(self._ids_by_word.__getitem__, words))
        return found
