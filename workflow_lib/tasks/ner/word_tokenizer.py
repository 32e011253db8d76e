"""Tokenizes text word by word, keeping the tokens as near as possible to those of the running text."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from workflow_lib.core.tagged_text import TaggedText
from workflow_lib.core.words import is_unspaced_script

TokenIdsByWord = list[list[int]]
"""The token ids of each word of a text."""


class WordTokenizer:
    """Tokenizes each word separately, so that no token spans two words."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.space_token_ids = {tokenizer.token_to_id(mark) for mark in ("\u2581", "\u0120")} - {None}
        # Byte-level tokenizers mark a word's start by the space before it, which split words have lost.
        running = tokenizer.encode("in it").ids
        self.word_prefix = "" if tokenizer.encode(["in", "it"], is_pretokenized=True).ids == running else " "

    def __call__(self, texts: Sequence[TaggedText]) -> list[TokenIdsByWord]:
        """Returns the token ids of each word of each text, with no special tokens.

        A word that touches the word before it, as a comma does, is tokenized with no leading space.
        """
        ids_by_text = _encode_words(self._tokenizer, list(map(self._restore_spaces, texts)))
        touching = [index for index, text in enumerate(texts) if not all(text.leading_whitespace[1:])]
        if touching and self.no_prefix_tokenizer:
            unspaced = _encode_words(self.no_prefix_tokenizer, [texts[index].words for index in touching])
            for index, ids_by_word in zip(touching, unspaced, strict=True):
                for word, gap in enumerate(texts[index].leading_whitespace[1:], start=1):
                    if not gap:
                        ids_by_text[index][word] = ids_by_word[word]
        return ids_by_text

    def label_token_index(self, word: str, token_ids: list[int]) -> int:
        """Returns the index in `token_ids` of the token at which the model predicts for `word`: 0, as in transformers.

        The index is 1 where SentencePiece opens Chinese text with a space token that is not in the text.
        """
        return int(len(token_ids) > 1 and token_ids[0] in self.space_token_ids and is_unspaced_script(word[0]))

    def _restore_spaces(self, text: TaggedText) -> list[str]:
        gaps_and_words = zip(text.leading_whitespace, text.words, strict=True)
        return [self.word_prefix + word if gap else word for gap, word in gaps_and_words]

    @cached_property
    def no_prefix_tokenizer(self) -> Tokenizer | None:
        """A copy of the tokenizer that adds no space before a word, or None if the tokenizer adds none anyway."""
        definition = json.loads(self._tokenizer.to_str())
        changed = {stage: _disable_prefix_space(definition[stage]) for stage in ("normalizer", "pre_tokenizer")}
        if all(definition[stage] == changed[stage] for stage in changed):
            return None
        tokenizer = Tokenizer.from_str(json.dumps(definition | changed))
        tokenizer.encode_special_tokens = True
        return tokenizer


def _disable_prefix_space(node: Any) -> Any:
    if isinstance(node, list):
        return [_disable_prefix_space(item) for item in node]
    if not isinstance(node, dict):
        return node
    off = {"add_prefix_space": False, "prepend_scheme": "never", "prepend": ""}
    return {key: off.get(key, _disable_prefix_space(value)) for key, value in node.items()}


def _encode_words(tokenizer: Tokenizer, texts: list[list[str]]) -> list[TokenIdsByWord]:
    """Tokenizes each distinct word once, since a word's tokens do not depend on its neighbours."""
    ids_by_word: dict[str, list[int]] = {word: [] for words in texts for word in words}
    encoding = tokenizer.encode(list(ids_by_word), is_pretokenized=True, add_special_tokens=False)
    ids_by_index = list(ids_by_word.values())
    for token, index in zip(encoding.ids, encoding.word_ids, strict=True):
        assert index is not None, "only special tokens have no word, and none was added"
        ids_by_index[index].append(token)
    return [[ids_by_word[word].copy() for word in words] for words in texts]
