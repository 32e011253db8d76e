"""Searches records, token caches and other files for a text, whatever its case, accents and spacing."""

import html
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np
import regex
from tokenizers import Tokenizer

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import INPUT_IDS, Sample
from workflow_lib.shards.cache_reader import CacheReader

TEXT_FIELDS = (INPUT_IDS, "labels")
"""The fields of a sample that may hold token ids. `labels` has the target of an encoder-decoder."""
MAX_MARKUP = 80
"""The most characters, such as tags or HTML, that may stand between two words of the text in a file."""
BLOCK_CHARS = 2**22

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}"
_LETTER = rf"[^\W_{_UNSPACED}]"
_WORD = regex.compile(rf"{_LETTER}+|\S")
_SAMPLE_END = "\0"
_IGNORED = regex.compile(r"[\p{Mn}\p{Cf}]+| ##")
_JSON_ESCAPES = regex.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\[nrt]")
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def _fold(text: str) -> str:
    """Drops what a tokenizer or an editor may change: case, accents, invisible characters and curly quotes."""
    if text.isascii():
        return text.lower().replace(" ##", "")
    return _IGNORED.sub("", unicodedata.normalize("NFKD", text).casefold()).translate(_QUOTES)


def _compile(text: str, gap: str, between_letters: str = "") -> regex.Pattern[str]:
    """Returns a pattern of the text's whole words and punctuation marks, with `gap` between any two."""
    pieces = []
    for word in _WORD.findall(_fold(text)):
        piece = between_letters.join(map(regex.escape, word))
        pieces.append(f"(?<!{_LETTER}){piece}(?!{_LETTER})" if regex.match(_LETTER, word) else piece)
    return regex.compile(gap.join(pieces), regex.DOTALL)


class TextSearch:
    """Finds one text, as whole words. Any spaces may stand between its words and punctuation marks."""

    def __init__(self, text: str) -> None:
        if not (words := _WORD.findall(_fold(text))):
            raise ShardlineError("The text to search for is blank. Give some words.")
        self._text, self._pattern = text, _compile(text, r"\s*")
        self._with_markup = _compile(text, f".{{0,{MAX_MARKUP}}}?")
        self._overlap = len(text) * 6 + len(words) * MAX_MARKUP

    def is_in_text(self, text: str) -> bool:
        """Returns whether a string holds the text."""
        return bool(self._pattern.search(_fold(text)))

    def is_in_record(self, record: Record) -> bool:
        """Returns whether any field of the record holds the text."""
        fields = record.to_json()
        del fields["kind"]
        return self.is_in_value(fields)

    def is_in_value(self, value: object) -> bool:
        """Returns whether any string in a JSON value holds the text."""
        return any(map(self.is_in_text, _iter_strings(value)))

    def iter_samples(
        self, reader: CacheReader, tokenizer: Tokenizer, with_unknown: bool
    ) -> Iterator[tuple[int, Sample]]:
        """Yields each sample whose tokens hold the text, or a part that the next sample completes, with its index.

        `with_unknown` also finds the text where the tokenizer has made some of it the unknown token. Other texts may
        have the same tokens then.
        """
        spellings, ids, first = [self._text], tokenizer.encode(self._text, add_special_tokens=False).ids, 0
        if with_unknown and regex.search(r"\w", tokenizer.decode(ids)):  # or else it is all unknown
            spellings.append(tokenizer.decode(ids, skip_special_tokens=False))
        patterns = {_compile(text, rf"[\s{_SAMPLE_END}]*", f"{_SAMPLE_END}?") for text in spellings}
        for chunk in reader.cache.chunks:
            samples, found = reader.read_chunk(chunk), set[int]()
            for field in (field for field in TEXT_FIELDS if samples and field in samples[0].fields):
                rows = [np.maximum(sample.fields[field], 0).astype(np.int64).tolist() for sample in samples]
                texts = [_fold(text) + _SAMPLE_END for text in tokenizer.decode_batch(rows, skip_special_tokens=False)]
                ends = list(accumulate(map(len, texts)))
                for match in (match for pattern in patterns for match in pattern.finditer("".join(texts))):
                    found.update(range(bisect_right(ends, match.start()), bisect_right(ends, match.end() - 1) + 1))
            yield from ((first + index, samples[index]) for index in sorted(found))
            first += chunk.samples

    def is_in_file(self, path: Path) -> bool:
        """Returns whether a file has the text's words in order and close together, as JSON, HTML or CoNLL would."""
        with path.open(encoding="utf-8", errors="replace") as file:
            block = ""
            while more := file.read(BLOCK_CHARS):
                block = block[-self._overlap :] + more
                if self._with_markup.search(_fold(html.unescape(_JSON_ESCAPES.sub(_unescape_json, block)))):
                    return True
        return False


def _unescape_json(match: regex.Match[str]) -> str:
    if not match[0].startswith("\\u"):
        return " "
    return bytes.fromhex(match[0].replace("\\u", "")).decode("utf-16-be", "replace")


def _iter_strings(value: object) -> Iterator[str]:
    """Yields the strings in a JSON value. A list of strings, such as a sentence's words, gives one."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        yield " ".join(value)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item)
