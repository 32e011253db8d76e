"""Between running text and words. Chinese and Japanese go by character."""

from collections.abc import Collection, Sequence
from itertools import pairwise

import regex

_UNSPACED = r"\p{Script_Extensions=Han}\p{Hiragana}\p{Katakana}\u30fc\uff01-\uff0f\uff1a-\uff20"
_UNSPACED_LETTER = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")
_UNSPACED_CHARACTER = regex.compile(f"[{_UNSPACED}]")
_SPACED_WORD = regex.compile(rf"[\w--[{_UNSPACED}]]+", regex.V1)
_CHARACTER = regex.compile(r"(?=\S)\X")
_WORD = regex.compile(f"{_SPACED_WORD.pattern}|{_CHARACTER.pattern}", regex.V1)


def is_unspaced_script(character: str) -> bool:
    return not character.isascii() and bool(_UNSPACED_CHARACTER.match(character))


def find_word_offsets(text: str, extra_boundaries: Collection[int] = ()) -> list[tuple[int, int]]:
    """Runs of letters and digits, and each other character alone. A word also ends at any of `cuts`.

    In text that is mostly Chinese or Japanese every character is a word, as in their tagged files.
    """
    by_character = not text.isascii() and len(_UNSPACED_LETTER.findall(text)) > len(_SPACED_WORD.findall(text))
    found = (match.span() for match in (_CHARACTER if by_character else _WORD).finditer(text))
    return [
        piece
        for start, end in found
        for piece in pairwise([start, *(at for at in range(start + 1, end) if at in extra_boundaries), end])
    ]


def infer_whitespace(words: Sequence[str]) -> list[str]:
    """What stood before each word, for a file that kept only the words."""
    joined = "".join(words)
    if len(joined) == len(words) and _UNSPACED_LETTER.search(joined):
        return [""] * len(words)
    inner = (
        "" if is_unspaced_script(left[-1]) and is_unspaced_script(right[0]) else " " for left, right in pairwise(words)
    )
    return ["", *inner]
