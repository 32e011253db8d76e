"""Gives each word its own tokens, as near to those of the running text as that allows."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tokenizers import Encoding, Tokenizer

from workflow_lib.core.tagged import TaggedText
from workflow_lib.core.words import is_unspaced

Pieces = list[list[int]]
"""The token ids of each word."""


class WordTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._bare_spaces = {tokenizer.token_to_id(mark) for mark in ("\u2581", "\u0120")}
        # Byte-level tokenizers mark a word's start by the space before it, which split words have lost.
        running = tokenizer.encode("in it").ids
        self._space = "" if tokenizer.encode(["in", "it"], is_pretokenized=True).ids == running else " "

    def __call__(self, texts: Sequence[TaggedText]) -> list[Pieces]:
        spaced = [
            [self._space * bool(gap) + word for gap, word in zip(text.spacing, text.words, strict=True)]
            for text in texts
        ]
        found = _encode(self._tokenizer, spaced)
        touching = [number for number, text in enumerate(texts) if not all(text.spacing[1:])]
        if touching and self._unspacing:
            unspaced = _encode(self._unspacing, [texts[number].words for number in touching])
            for number, pieces in zip(touching, unspaced, strict=True):
                for word, gap in enumerate(texts[number].spacing[1:], start=1):
                    if not gap:
                        found[number][word] = pieces[word]
        return found

    def labelled_piece(self, word: str, pieces: list[int]) -> int:
        """The first, as in transformers. But SentencePiece opens Chinese text with a space that is not in it."""
        return int(len(pieces) > 1 and pieces[0] in self._bare_spaces and is_unspaced(word[0]))

    @cached_property
    def _unspacing(self) -> Tokenizer | None:
        """For a word that touches the one before it, where the tokenizer would put a space before each."""
        definition = json.loads(self._tokenizer.to_str())
        changed = {stage: _without_prefix(definition[stage]) for stage in ("normalizer", "pre_tokenizer")}
        if all(definition[stage] == changed[stage] for stage in changed):
            return None
        tokenizer = Tokenizer.from_str(json.dumps(definition | changed))
        tokenizer.encode_special_tokens = True
        return tokenizer


def _without_prefix(node: Any) -> Any:
    if isinstance(node, list):
        return [_without_prefix(item) for item in node]
    if not isinstance(node, dict):
        return node
    off = {"add_prefix_space": False, "prepend_scheme": "never", "prepend": ""}
    return {key: off.get(key, _without_prefix(value)) for key, value in node.items()}


def _encode(tokenizer: Tokenizer, texts: list[list[str]]) -> list[Pieces]:
    encodings = tokenizer.encode_batch(texts, is_pretokenized=True, add_special_tokens=False)
    return [_by_word(encoding, len(words)) for words, encoding in zip(texts, encodings, strict=True)]


def _by_word(encoding: Encoding, words: int) -> Pieces:
    pieces: Pieces = [[] for _ in range(words)]
    for token, word in zip(encoding.ids, encoding.word_ids, strict=True):
        assert word is not None, "only special tokens have no word, and none was added"
        pieces[word].append(token)
    return pieces
