"""Opens a fetched tokenizer without importing transformers."""

from pathlib import Path

from tokenizers import Tokenizer


def open_tokenizer(folder: Path) -> Tokenizer:
    return prepare_tokenizer(Tokenizer.from_file(str(folder / "tokenizer.json")))


def prepare_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    # Some tokenizer files ask for both, and would cut text in silence.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # "[SEP]" in a user's text stays text
    return tokenizer
