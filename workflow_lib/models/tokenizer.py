"""Opens a fetched tokenizer without importing transformers, and keeps a user's text from becoming special tokens."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Encoding, Tokenizer

from workflow_lib.models.word_cache import WordCache, tokenizes_words_independently

ENCODE_BATCH_SIZE = 500
"""The tokenizer's own results are large, and their memory is reused only if they are let go."""


def load_fast_tokenizer(folder: Path) -> Tokenizer:
    return configure_for_plain_text(Tokenizer.from_file(str(folder / "tokenizer.json")))


def configure_for_plain_text(tokenizer: Tokenizer) -> Tokenizer:
    # Some tokenizer files ask for both, and would cut text in silence.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # "[SEP]" in a user's text stays text
    return tokenizer


def get_special_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    return {number: token.content for number, token in tokenizer.get_added_tokens_decoder().items() if token.special}


def get_special_tokens_map(tokenizer: Any) -> dict[str, str]:
    """Of a transformers tokenizer: `eos_token` and the like."""
    return {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}


def decode(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    return str(tokenizer.decode(list(map(int, ids)), skip_special_tokens=False))


class TokenizedText(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]
    """In characters."""
    word_ids: list[int | None]


class PlainTextTokenizer:
    """Text to tokens, none of them special."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._special_tokens = get_special_tokens(tokenizer)
        probe = tokenizer.encode("a")
        content = [index for index, special in enumerate(probe.special_tokens_mask) if not special]
        self.prefix_ids: list[int] = probe.ids[: content[0]]
        """What the tokenizer puts before a text, such as [CLS]."""
        self.suffix_ids: list[int] = probe.ids[content[-1] + 1 :]

    def __call__(self, texts: Sequence[str]) -> list[TokenizedText]:
        return list(
            map(self._split_special_tokens, texts, self._tokenizer.encode_batch(texts, add_special_tokens=False))
        )

    def encode_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Faster, for want of offsets."""
        found = self._word_cache(texts) if self._word_cache else self._encode_uncached(texts)
        is_plain = set(self._special_tokens).isdisjoint
        return [ids if is_plain(ids) else self([text])[0].ids for text, ids in zip(texts, found, strict=True)]

    @cached_property
    def _word_cache(self) -> WordCache | None:
        return WordCache(self._encode_uncached) if tokenizes_words_independently(self._tokenizer) else None

    def _encode_uncached(self, texts: Sequence[str]) -> list[list[int]]:
        batches = (texts[start : start + ENCODE_BATCH_SIZE] for start in range(0, len(texts), ENCODE_BATCH_SIZE))
        encode = partial(self._tokenizer.encode_batch_fast, add_special_tokens=False)
        return [each.ids for batch in batches for each in encode(batch)]

    def _split_special_tokens(self, text: str, encoding: Encoding) -> TokenizedText:
        """SentencePiece has `</s>` among its ordinary pieces too, and finds it in any text."""
        found = TokenizedText(encoding.ids, encoding.offsets, encoding.word_ids)
        if self._special_tokens.keys().isdisjoint(found.ids):
            return found
        tokens = TokenizedText([], [], [])
        for token, (start, end), word in zip(*found, strict=True):
            is_literal = token in self._special_tokens and self._special_tokens[token] in text[start:end]
            for spelled in self._encode_characters(self._special_tokens[token]) if is_literal else [token]:
                tokens.ids.append(spelled)
                tokens.offsets.append((start, end))
                tokens.word_ids.append(word)
        return tokens

    def _encode_characters(self, text: str) -> list[int]:
        return [piece.id for character in text for piece in self._tokenizer.model.tokenize(character)]
