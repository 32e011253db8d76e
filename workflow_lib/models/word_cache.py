"""Speeds up tokenizing a large corpus by encoding each distinct word once, where that gives the same ids."""

import json
import re
from collections.abc import Callable, Sequence
from itertools import chain

from tokenizers import Tokenizer

MAX_CACHED_CHARACTERS = 4_000_000
"""The cache is emptied once its words have more characters than this in all."""

_WORD_SEPARATOR = re.compile(r" (?<=\S )(?=\S)")
"""Matches a lone space. Other white space stays inside a word, since byte-level tokenizers merge it."""
_SAFE_NORMALIZERS = {
    ("BertPreTokenizer",): (None, "BertNormalizer"),
    ("ByteLevel",): (None, "NFC"),
    ("Digits", "ByteLevel"): (None, "NFC"),
}
"""The pre-tokenizers that always split at a lone space, each with the normalizers that leave that space alone."""


def tokenizes_words_independently(tokenizer: Tokenizer) -> bool:
    """Returns whether the tokenizer's definition shows that no word's ids depend on another word."""
    definition = json.loads(tokenizer.to_str())
    pre_tokenizer, normalizer = definition["pre_tokenizer"] or {}, definition["normalizer"] or {}
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    return (
        normalizer.get("type") in _SAFE_NORMALIZERS.get(tuple(step.get("type") for step in steps), ())
        and all(step.get("use_regex", True) and not step.get("add_prefix_space") for step in steps)
        and not definition["model"].get("dropout")
        and tokenizer.encode_special_tokens
        and all(token["special"] for token in definition["added_tokens"])
    )


class WordCache:
    """Wraps a function that encodes texts, and remembers the ids of each word that follows a space."""

    def __init__(self, encode: Callable[[Sequence[str]], list[list[int]]]) -> None:
        self._encode = encode
        self._ids_by_word: dict[str, list[int]] = {}
        self._num_characters = 0

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's token ids. A text's first word follows no space, and so is never cached."""
        if self._num_characters > MAX_CACHED_CHARACTERS:
            self._ids_by_word, self._num_characters = {}, 0
        later_words = list(map(_WORD_SEPARATOR.split, texts))
        encoded = self._encode([words.pop(0) for words in later_words])
        unseen = list(set(chain.from_iterable(later_words)).difference(self._ids_by_word))
        self._ids_by_word.update(zip(unseen, self._encode([f" {word}" for word in unseen]), strict=True))
        self._num_characters += sum(map(len, unseen))
        for ids, words in zip(encoded, later_words, strict=True):
            ids += chain.from_iterable(map(self._ids_by_word.__getitem__, words))
        return encoded
