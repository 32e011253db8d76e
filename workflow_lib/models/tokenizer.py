"""Loads a fetched tokenizer without importing transformers, and keeps a user's text from becoming special tokens."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Encoding, Tokenizer

from workflow_lib.models.word_cache import WordCache, tokenizes_words_independently

ENCODE_BATCH_SIZE = 500
"""How many texts are encoded in one call. `Encoding` objects are large, so only that many are held at a time."""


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

    def encode_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns only each text's token ids, which is faster than computing the offsets too."""
        encoded = self._word_cache(texts) if self._word_cache else self._encode_uncached(texts)
        is_plain = set(self._special_tokens).isdisjoint
        return [ids if is_plain(ids) else self([text])[0].ids for text, ids in zip(texts, encoded, strict=True)]

    @cached_property
    def _word_cache(self) -> WordCache | None:
        return WordCache(self._encode_uncached) if tokenizes_words_independently(self._tokenizer) else None

    def _encode_uncached(self, texts: Sequence[str]) -> list[list[int]]:
        batches = (texts[start : start + ENCODE_BATCH_SIZE] for start in range(0, len(texts), ENCODE_BATCH_SIZE))
        encode = partial(self._tokenizer.encode_batch_fast, add_special_tokens=False)
        return [encoding.ids for batch in batches for encoding in encode(batch)]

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
