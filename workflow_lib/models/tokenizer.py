"""Opens a fetched tokenizer without importing transformers, and keeps a user's text from becoming special tokens."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Encoding, Tokenizer

from workflow_lib.models.word_cache import WordCache, keeps_words_apart

ENCODED_AT_ONCE = 500
"""The tokenizer's own results are large, and their memory is reused only if they are let go."""


def open_tokenizer(folder: Path) -> Tokenizer:
    return prepare_tokenizer(Tokenizer.from_file(str(folder / "tokenizer.json")))


def prepare_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    # Some tokenizer files ask for both, and would cut text in silence.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # "[SEP]" in a user's text stays text
    return tokenizer


def special_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    return {number: token.content for number, token in tokenizer.get_added_tokens_decoder().items() if token.special}


def named_tokens(tokenizer: Any) -> dict[str, str]:
    """Of a transformers tokenizer: `eos_token` and the like."""
    return {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}


def decode(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    return str(tokenizer.decode(list(map(int, ids)), skip_special_tokens=False))


class Tokens(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]
    """In characters."""
    words: list[int | None]


class PlainTokenizer:
    """Text to tokens, none of them special."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._special = special_tokens(tokenizer)
        probe = tokenizer.encode("a")
        content = [index for index, special in enumerate(probe.special_tokens_mask) if not special]
        self.opening: list[int] = probe.ids[: content[0]]
        """What the tokenizer puts before a text, such as [CLS]."""
        self.closing: list[int] = probe.ids[content[-1] + 1 :]

    def __call__(self, texts: Sequence[str]) -> list[Tokens]:
        return list(map(self._spelled_out, texts, self._tokenizer.encode_batch(texts, add_special_tokens=False)))

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Faster, for want of offsets."""
        found = self._by_word(texts) if self._by_word else self._whole(texts)
        is_plain = set(self._special).isdisjoint
        return [ids if is_plain(ids) else self([text])[0].ids for text, ids in zip(texts, found, strict=True)]

    @cached_property
    def _by_word(self) -> WordCache | None:
        return WordCache(self._whole) if keeps_words_apart(self._tokenizer) else None

    def _whole(self, texts: Sequence[str]) -> list[list[int]]:
        batches = (texts[start : start + ENCODED_AT_ONCE] for start in range(0, len(texts), ENCODED_AT_ONCE))
        encode = partial(self._tokenizer.encode_batch_fast, add_special_tokens=False)
        return [each.ids for batch in batches for each in encode(batch)]

    def _spelled_out(self, text: str, encoding: Encoding) -> Tokens:
        """SentencePiece has `</s>` among its ordinary pieces too, and finds it in any text."""
        found = Tokens(encoding.ids, encoding.offsets, encoding.word_ids)
        if self._special.keys().isdisjoint(found.ids):
            return found
        tokens = Tokens([], [], [])
        for token, (start, end), word in zip(*found, strict=True):
            is_literal = token in self._special and self._special[token] in text[start:end]
            for spelled in self._by_character(self._special[token]) if is_literal else [token]:
                tokens.ids.append(spelled)
                tokens.offsets.append((start, end))
                tokens.words.append(word)
        return tokens

    def _by_character(self, text: str) -> list[int]:
        return [piece.id for character in text for piece in self._tokenizer.model.tokenize(character)]
