"""Loads a fetched tokenizer without importing transformers, and keeps a user's text from becoming special tokens."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer

from workflow_lib.core.arrays import Array, find_arrays_with
from workflow_lib.models.bulk_tokenizer import BulkTokenizer
from workflow_lib.models.word_cache import WordCache, tokenizes_words_independently

ENCODE_BATCH_SIZE = 500
"""How many texts are encoded in one call. `Encoding` objects are large, so only that many are held at a time."""
MIN_BULK_CHARS = 100_000
"""A smaller batch is tokenized sooner than a faster tokenizer is loaded."""


def load_fast_tokenizer(folder: Path) -> Tokenizer:
    """Loads the `tokenizer.json` in `folder`, configured by `configure_for_plain_text`."""
    return configure_for_plain_text(Tokenizer.from_file(str(folder / "tokenizer.json")))


def configure_for_plain_text(tokenizer: Tokenizer) -> Tokenizer:
    """Turns off the tokenizer's truncation, padding and matching of special tokens in text, and returns it."""
    # Some tokenizer files ask for truncation and padding, and would cut text silently.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # "[SEP]" in a user's text stays text
    return tokenizer


def get_special_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    """Returns the text of each special token, by its id."""
    return {index: token.content for index, token in tokenizer.get_added_tokens_decoder().items() if token.special}


def get_special_tokens_map(tokenizer: Any) -> dict[str, str]:
    """Returns the text of a transformers tokenizer's `eos_token`, `bos_token` and the like, by that name."""
    return {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}


def decode(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """Returns the text of the token ids, special tokens included."""
    return str(tokenizer.decode(list(map(int, ids)), skip_special_tokens=False))


@lru_cache(1)
def _load_bulk_encoder(tokenizer: Tokenizer) -> Callable[[Sequence[str]], Sequence[Array | list[int]]]:
    """Returns the fastest function that gives this tokenizer's ids for many texts."""
    plain = partial(_encode_in_batches, tokenizer)
    return WordCache(plain) if tokenizes_words_independently(tokenizer) else BulkTokenizer.load(tokenizer) or plain


def _encode_in_batches(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    batches = (texts[start : start + ENCODE_BATCH_SIZE] for start in range(0, len(texts), ENCODE_BATCH_SIZE))
    return [each.ids for batch in batches for each in tokenizer.encode_batch_fast(batch, add_special_tokens=False)]


class TokenizedText(NamedTuple):
    """Holds, for each token of a text, its id, its start and end in characters, and the index of its word.

    An end is exclusive. The words are those of the tokenizer's pre-tokenizer, and None marks a token that is in none.
    """

    ids: list[int]
    offsets: list[tuple[int, int]]
    word_ids: list[int | None]


class PlainTextTokenizer:
    """Tokenizes text without adding special tokens. A special token that the text spells out stays ordinary text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._special_tokens = get_special_tokens(tokenizer)
        probe = tokenizer.encode("a")
        content = [index for index, special in enumerate(probe.special_tokens_mask) if not special]
        self.prefix_ids: list[int] = probe.ids[: content[0]]
        """The ids that the tokenizer would put before a text, such as [CLS]."""
        self.suffix_ids: list[int] = probe.ids[content[-1] + 1 :]
        """The ids that the tokenizer would put after a text, such as [SEP]."""

    def __call__(self, texts: Sequence[str]) -> list[TokenizedText]:
        """Returns each text's tokens, with their offsets and words."""
        encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        return list(map(self._split_special_tokens, texts, encodings))

    def encode_ids(self, texts: Sequence[str]) -> list[Array]:
        """Returns only each text's token ids, which is faster than computing the offsets too."""
        is_large = sum(map(len, texts)) >= MIN_BULK_CHARS
        encode = _load_bulk_encoder(self._tokenizer) if is_large else partial(_encode_in_batches, self._tokenizer)
        encoded = [np.asarray(ids, dtype=np.int32) for ids in encode(texts)]
        for index in find_arrays_with(encoded, list(self._special_tokens)):
            encoded[index] = np.array(self([texts[index]])[0].ids, dtype=np.int32)
        return encoded

    def _split_special_tokens(self, text: str, encoding: Encoding) -> TokenizedText:
        """Splits special tokens that the text spells out into characters: SentencePiece finds `</s>` in any text."""
        original = TokenizedText(encoding.ids, encoding.offsets, encoding.word_ids)
        if self._special_tokens.keys().isdisjoint(original.ids):
            return original
        tokens = TokenizedText([], [], [])
        for token, (start, end), word in zip(*original, strict=True):
            is_literal = token in self._special_tokens and self._special_tokens[token] in text[start:end]
            for piece in self._encode_characters(self._special_tokens[token]) if is_literal else [token]:
                tokens.ids.append(piece)
                tokens.offsets.append((start, end))
                tokens.word_ids.append(word)
        return tokens

    def _encode_characters(self, text: str) -> list[int]:
        return [piece.id for character in text for piece in self._tokenizer.model.tokenize(character)]
