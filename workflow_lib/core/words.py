"""Splits raw text into words, and infers the whitespace between words. Chinese and Japanese split by character."""

import re
import sys
import unicodedata
from collections.abc import Collection, Sequence
from itertools import pairwise

import regex

_UNSPACED = r"\p{Script_Extensions=Han}\p{Hiragana}\p{Katakana}\u30fc\uff01-\uff0f\uff1a-\uff20"
_UNSPACED_LETTER = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")
_UNSPACED_CHARACTER = regex.compile(f"[{_UNSPACED}]")
_SPACED_WORD = regex.compile(rf"[\w--[{_UNSPACED}]]+", regex.V1)
_CHARACTER = regex.compile(r"(?=\S)\X")
_WORD = regex.compile(f"{_SPACED_WORD.pattern}|{_CHARACTER.pattern}", regex.V1)
_LETTERS = regex.compile(rf"{_SPACED_WORD.pattern}|{_UNSPACED_LETTER.pattern}", regex.V1)
_ASCII_LETTERS = re.compile(r"\w+", re.ASCII)


def list_normalized_words(text: str) -> list[str]:
    """Returns a text's words in lower case and without punctuation. A Chinese or Japanese character is a word."""
    if text.isascii():  # the same words, several times faster
        return _ASCII_LETTERS.findall(text.lower())
    return _LETTERS.findall(unicodedata.normalize("NFKC", text).casefold())


def is_unspaced_script(character: str) -> bool:
    """Returns whether a character is Chinese or Japanese, and so is written without spaces around it."""
    return not character.isascii() and bool(_UNSPACED_CHARACTER.match(character))


def find_word_offsets(text: str, extra_boundaries: Collection[int] = ()) -> list[tuple[int, int]]:
    """Returns the start and end of each word: a run of letters and digits, or any other visible character alone.

    A word is also split at each offset in `extra_boundaries`. In text that is mostly Chinese or Japanese every
    character is a word, as in the tagged corpora of those languages.
    """
    by_character = not text.isascii() and len(_UNSPACED_LETTER.findall(text)) > len(_SPACED_WORD.findall(text))
    whole = [match.span() for match in (_CHARACTER if by_character else _WORD).finditer(text)]
    if not extra_boundaries:
        return whole
    offsets: list[tuple[int, int]] = []
    for start, end in whole:
        offsets += pairwise([start, *(at for at in range(start + 1, end) if at in extra_boundaries), end])
    return offsets


def infer_whitespace(words: Sequence[str]) -> list[str]:
    """Returns the likely whitespace before each word, for a file that kept only the words."""
    joined = "".join(words)
    if len(joined) == len(words) and _UNSPACED_LETTER.search(joined):
        return [""] * len(words)
    touches = (is_unspaced_script(left[-1]) and is_unspaced_script(right[0]) for left, right in pairwise(words))
    return ["", *("" if touching else " " for touching in touches)][: len(words)]


def spell_out_patterns() -> dict[str, str]:
    """Returns the patterns of `find_word_offsets` for Python's own `re`, which knows no Unicode properties."""
    every = "".join(map(chr, range(sys.maxunicode + 1)))

    def spell(one_of: str) -> str:
        runs = regex.finditer(f"(?:{one_of})+", every, regex.V1)
        return "[" + "".join(rf"\U{run.start():08x}-\U{run.end() - 1:08x}" for run in runs) + "]"

    names = ("GCB=Control", "GCB=Regional_Indicator", "Extended_Pictographic", "GCB=Extend", "GCB=SpacingMark")
    control, flag, emoji, extend, mark = (spell(rf"\p{{{name}}}") for name in names)
    # `\X`, without its rules for Indic conjuncts, Hangul jamo and prefixed signs.
    cluster = rf"{control}|(?:{flag}{{2}}|{emoji}(?:{extend}*\u200d{emoji})*|.)(?:{extend}|{mark}|\u200d)*"
    spaced_word, character = spell(_SPACED_WORD.pattern) + "+", "(?!" + spell(r"\s") + f")(?:{cluster})"
    unspaced = {"unspaced_letter": _UNSPACED_LETTER, "unspaced_character": _UNSPACED_CHARACTER}
    patterns = {"spaced_word": spaced_word, "character": character, "word": f"{spaced_word}|{character}"}
    return patterns | {name: spell(pattern.pattern) for name, pattern in unspaced.items()}
