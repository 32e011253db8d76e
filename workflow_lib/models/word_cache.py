"""Speeds up BERT's WordPiece, which fastokens lacks, by encoding each distinct word of a large corpus once."""

from collections.abc import Callable, Sequence
from itertools import chain

from tokenizers import Tokenizer
from tokenizers.models import WordPiece
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

from workflow_lib.models.bulk_tokenizer import CHECK_EVERY

MAX_CACHED_CHARACTERS = 4_000_000
"""The cache is emptied once its words have more characters than this in all."""


def tokenizes_words_independently(tokenizer: Tokenizer) -> bool:
    """Returns whether the tokenizer's definition shows that no word's ids depend on another word."""
    return (
        isinstance(tokenizer.model, WordPiece)
        and isinstance(tokenizer.pre_tokenizer, BertPreTokenizer)
        and isinstance(tokenizer.normalizer, BertNormalizer | None)
        and tokenizer.encode_special_tokens
        and all(token.special for token in tokenizer.get_added_tokens_decoder().values())
    )


class WordCache:
    """Wraps a function that encodes texts, and remembers the ids of each word."""

    def __init__(self, encode: Callable[[Sequence[str]], list[list[int]]]) -> None:
        self._encode = encode
        self._ids_by_word: dict[str, list[int]] = {}
        self._num_characters = 0

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's token ids."""
        if self._num_characters > MAX_CACHED_CHARACTERS:
            self._ids_by_word, self._num_characters = {}, 0
        words_by_text = [text.split(" ") for text in texts]
        unseen = list(set(chain.from_iterable(words_by_text)).difference(self._ids_by_word))
        self._ids_by_word.update(zip(unseen, self._encode(unseen), strict=True))
        self._num_characters += sum(map(len, unseen))
        ids = [list(chain.from_iterable(map(self._ids_by_word.__getitem__, words))) for words in words_by_text]
        sampled = self._encode(texts[::CHECK_EVERY])
        assert ids[::CHECK_EVERY] == sampled, "the ids of a text's words differ from those of the whole text"
        return ids
