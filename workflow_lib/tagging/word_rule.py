"""Learns how a corpus splits its text into words, so that a tagger gets new text in the words that it was trained on.

`find_word_offsets` cuts text into pieces: runs of letters and digits, and single other characters. A corpus may keep
some of them together, as in `@name`, `don't` or `3.5`. A junction is a place where two pieces touch.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Self

from workflow_lib.core.settings import VersionedModel
from workflow_lib.core.tagged_text import TaggedText
from workflow_lib.core.words import find_word_offsets, is_unspaced_script

WORD_RULE_FILE = "word_rule.json"
MIN_JOINS = 3
"""A kind of junction must be inside this many words before it counts."""

Offsets = list[tuple[int, int]]


class WordRule(VersionedModel):
    """Holds the kinds of junction at which a word goes on. It holds no text of the corpus but punctuation."""

    joins: list[str]
    """Each kind is named by the characters on its two sides, with `a` for any letter and `0` for any digit. ` inside`
    is added if a letter or digit comes both before and after it, with no space between."""

    @classmethod
    def fit(cls, texts: Iterable[TaggedText]) -> Self:
        """Joins the kinds of junction that are more often inside the texts' words than between two of them."""
        inside, between = Counter[str](), Counter[str]()
        for text in texts:
            pieces = [[word[start:end] for start, end in find_word_offsets(word)] for word in text.words]
            inside.update(kind for word in pieces for kind in _name_junctions(word))
            # A file of words does not say which of them touched, so any two might have.
            pairs = ((left, right) for left, right in pairwise(pieces) if left and right)
            between.update(_name_junctions(left + right)[len(left) - 1] for left, right in pairs)
        return cls(
            joins=sorted(kind for kind, count in inside.items() if kind and count > max(between[kind], MIN_JOINS - 1))
        )

    @classmethod
    def read_for_model(cls, folder: Path) -> Self:
        """Returns the rule in a model's folder. A model without one gets the rule that joins nothing."""
        return cls.read(path) if (path := folder / WORD_RULE_FILE).exists() else cls(joins=[])

    def split(self, text: str) -> TaggedText:
        """Returns raw text as words, without entities."""
        offsets = find_word_offsets(text)
        return TaggedText.from_offsets(text, list(self._join(text, offsets)) if self.joins else offsets)

    def _join(self, text: str, pieces: Offsets) -> Iterator[tuple[int, int]]:
        joins = set(self.joins)
        breaks = [index for index, (left, right) in enumerate(pairwise(pieces), 1) if left[1] != right[0]]
        for first, stop in pairwise([0, *breaks, len(pieces)] if pieces else []):
            touching, start = pieces[first:stop], pieces[first][0]
            kinds = _name_junctions([text[begin:end] for begin, end in touching])
            for (_, end), kind in zip(touching, [*kinds, ""], strict=True):
                if kind not in joins:
                    yield start, end
                    start = end


def _name_junctions(pieces: Sequence[str]) -> list[str]:
    """Returns the kind of each junction of pieces that touch. It is empty beside Chinese or Japanese."""
    if len(pieces) < 2:
        return []
    words = [index for index, piece in enumerate(pieces) if piece[0].isalnum()] or [0]
    kinds = []
    for index, (left, right) in enumerate(pairwise(pieces)):
        sides = [_classify(left[-1]), _classify(right[0])]
        kinds.append("".join(sides) + " inside" * (words[0] <= index < words[-1]) if all(sides) else "")
    return kinds


def _classify(character: str) -> str:
    if is_unspaced_script(character):
        return ""
    return "0" if character.isdigit() else "a" if character.isalnum() else character
