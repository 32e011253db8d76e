"""Tells whether a file's offsets count characters, as Python does, or UTF-16 units, as JavaScript and Java do.

The two differ only after a character that takes two UTF-16 units, such as an emoji.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from workflow_lib.core.tagged_text import Span
from workflow_lib.core.words import find_word_offsets

OffsetUnit = Literal["characters", "utf16"]
_TWO_UNITS = re.compile("[\U00010000-\U0010ffff]")


class Mention(NamedTuple):
    """An entity as a file gives it, with offsets that have not been checked yet."""

    span: Span
    """The entity's type, with its start and exclusive end in the record's text."""
    place: str
    """The annotation's location, for messages."""
    surface: str | None = None
    """The text that the file says the span covers, or None if that is not to be checked."""


def from_utf16(text: str, offsets: Iterable[int]) -> list[int]:
    """Converts offsets in UTF-16 units to characters. An offset in the middle of a character gives -1."""
    starts = [match.start() + index for index, match in enumerate(_TWO_UNITS.finditer(text))]
    middles = {start + 1 for start in starts}
    return [-1 if offset in middles else offset - bisect_left(starts, offset) for offset in offsets]


def mentions_from_utf16(text: str, mentions: Sequence[Mention]) -> list[Mention]:
    """Returns the mentions with their offsets converted to characters."""
    edges = iter(from_utf16(text, (edge for mention in mentions for edge in mention.span[1:])))
    return [mention._replace(span=Span(mention.span.label, next(edges), next(edges))) for mention in mentions]


def depends_on_unit(text: str, mentions: Sequence[Mention]) -> bool:
    """Returns whether the two units would give these mentions different places."""
    first = None if text.isascii() else _TWO_UNITS.search(text)
    return first is not None and any(mention.span.end > first.start() for mention in mentions)


def infer_unit(text: str, mentions: Sequence[Mention], of_file: OffsetUnit | None = None) -> OffsetUnit | None:
    """Returns the unit that one record's offsets are in, or None if nothing shows it.

    The entities' own text and the text's end decide first, then `of_file`, and then which unit gives whole words.
    """
    readings: dict[OffsetUnit, Sequence[Mention]] = {
        "characters": mentions,
        "utf16": mentions_from_utf16(text, mentions),
    }
    possible = [unit for unit, read in readings.items() if all(_fits(text, mention) for mention in read)]
    if len(possible) < 2:
        return possible[0] if possible else of_file or "characters"  # whose error then names the entity
    if of_file:
        return of_file
    starts, ends = ({word[edge] for word in find_word_offsets(text)} for edge in (0, 1))
    whole = [
        unit for unit, read in readings.items() if all(m.span.start in starts and m.span.end in ends for m in read)
    ]
    return whole[0] if len(whole) == 1 else None


def infer_file_unit(records: Iterable[tuple[str, Sequence[Mention]]]) -> OffsetUnit | None:
    """Returns the unit of all the records that show theirs, or None if none does or they disagree."""
    units = {infer_unit(text, mentions) for text, mentions in records if depends_on_unit(text, mentions)} - {None}
    return units.pop() if len(units) == 1 else None


def _fits(text: str, mention: Mention) -> bool:
    (_, start, end), _, surface = mention
    return 0 <= start < end <= len(text) and (surface is None or text[start:end].split() == surface.split())
