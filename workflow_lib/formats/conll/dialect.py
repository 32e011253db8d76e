"""Detects a CoNLL file's columns and tag scheme from its first sentences."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from workflow_lib.formats.conll import ConllSettings
from workflow_lib.sources.text import UnreadableFileError
from workflow_lib.tagging.schemes import OUTSIDE_TAG, SCHEMES, TagScheme, detect_scheme, is_tag

_SYNTACTIC_CHUNKS = {"NP", "VP", "PP", "ADJP", "ADVP", "SBAR", "PRT", "CONJP", "INTJ", "LST", "UCP"}
_TOKEN_ID = re.compile(r"[A-Za-z_]{0,3}\d+([-._][A-Za-z]?\d+)*")
_LABEL_STUDIO_LINE = re.compile(r"(.*) (-X-) (_) (\S.*)")
"""Label Studio separates its columns by spaces, which a word or an entity type may also hold."""
INVISIBLE_CHARS = " \t\u00a0\u3000\u200b\ufeff\x1a"
"""The invisible characters that editors leave at the end of a line."""

SentenceRows = Sequence[list[str]]
"""One sentence, as the cells of each of its lines."""


class ConllDialect(NamedTuple):
    """The layout of one CoNLL file. Columns are counted from 0."""

    num_columns: int
    word_column: int
    tag_column: int
    scheme: TagScheme
    spaced_types: frozenset[str] = frozenset()
    """The entity types with a space in them, in a file whose columns are separated by spaces too."""

    def split_line(self, line: str) -> list[str]:
        """Returns a line's cells. A line that begins with the separator and lacks a column has an empty word."""
        cells = _join_spaced_type(line, split_cells(line), self.spaced_types)
        return ["", *cells] if len(cells) == self.num_columns - 1 and line[0] == " " and not self.word_column else cells

    def is_multiword_or_empty_node(self, cells: list[str]) -> bool:
        """Returns whether a line is CoNLL-U's contraction (`3-4`) or elided word (`5.1`), which has no tag."""
        return self.word_column == 1 and cells[self.tag_column] == "_" and bool(re.fullmatch(r"\d+[-.]\d+", cells[0]))

    def __str__(self) -> str:
        tags = f"{self.scheme.name} tags in column {self.tag_column + 1} of {self.num_columns}"
        return f"{tags}, words in column {self.word_column + 1}"


def split_cells(line: str) -> list[str]:
    """Splits a line at tabs if it has any, or else at ASCII spaces, since other white space can be a word."""
    line = line.rstrip(INVISIBLE_CHARS)
    if "\t" in line:
        first, *others = line.split("\t")
        return [first.strip(" ") or first[:1], *filter(None, (cell.strip(" ") for cell in others))]
    if label_studio := _LABEL_STUDIO_LINE.fullmatch(line):
        return list(label_studio.groups())
    cells = [cell for cell in line.split(" ") if cell]
    return [" ", *cells] if len(cells) == 1 and line.startswith("  ") and is_tag(cells[0]) else cells


def detect_dialect(lines: Sequence[Sequence[str]], settings: ConllSettings, place: str) -> ConllDialect:
    """Returns the layout of the sentences, detecting what `settings` leaves open. Raises at `place` if unclear."""
    spaced_types = _find_spaced_types([line for sentence in lines for line in sentence])
    sentences = [[_join_spaced_type(line, split_cells(line), spaced_types) for line in sentence] for sentence in lines]
    widths = Counter(len(row) for rows in sentences for row in rows if any(map(is_tag, row[1:])))
    widths = widths or Counter(len(row) for rows in sentences for row in rows)
    width = widths.most_common(1)[0][0]
    if width < 2:
        raise UnreadableFileError(place, "has one column. Put a tab or a space between each word and its tag.")
    for key, column in (("word_column", settings.word_column), ("tag_column", settings.tag_column)):
        if column and column > width:
            raise UnreadableFileError(place, f"has {width} columns, but `{key}` is {column}.")

    regular = list(filter(None, ([row for row in rows if len(row) == width] for rows in sentences)))
    word_column = settings.word_column - 1 if settings.word_column else _detect_word_column(regular, width, place)
    tag_column = settings.tag_column - 1 if settings.tag_column else _detect_tag_column(regular, word_column, place)
    tags = [list(filter(is_tag, (settings.normalize_tag(row[tag_column]) for row in rows))) for rows in regular]
    has_continuation_tags = any(tag[0] in "IMEL" for sentence in tags for tag in sentence)
    if has_continuation_tags and len(sentences) > 2 and all(len(rows) == 1 for rows in sentences):
        raise UnreadableFileError(place, "has a blank line after every word. Leave one only after each sentence.")
    scheme = SCHEMES[settings.scheme] if settings.scheme else detect_scheme(tags)
    return ConllDialect(width, word_column, tag_column, scheme, spaced_types)


def _find_spaced_types(lines: Sequence[str]) -> frozenset[str]:
    """Finds types such as `Person Name`, which make a line wider than those tagged `O`.

    A stray word after a tag looks the same, so the type must occur twice, and its first word never alone.
    """
    rows = [split_cells(line) for line in lines if "\t" not in line]
    if not (widths := Counter(len(row) for row in rows if row[-1:] == [OUTSIDE_TAG])):
        return frozenset()
    last = widths.most_common(1)[0][0] - 1
    types = Counter(tag[2:] for row in rows if is_tag(tag := " ".join(row[last:])))
    return frozenset(
        name for name, count in types.items() if " " in name and count > 1 and name.split()[0] not in types
    )


def _join_spaced_type(line: str, cells: list[str], spaced_types: frozenset[str]) -> list[str]:
    for index in range(1, len(cells) - 1) if spaced_types and "\t" not in line else ():
        if is_tag(cells[index]) and (tag := " ".join(cells[index:]))[2:] in spaced_types:
            return [*cells[:index], tag]
    return cells


def _detect_word_column(sentences: Sequence[SentenceRows], width: int, place: str) -> int:
    def holds_numbers(column: int) -> bool:
        cells = [row[column] for rows in sentences for row in rows]
        return sum(bool(_TOKEN_ID.fullmatch(cell)) for cell in cells) > 0.9 * len(cells)

    if width == 2:
        return 0
    column = 1 if holds_numbers(0) else 0
    # A column that is constant within most sentences holds a sentence or document id.
    is_constant = [len({row[column] for row in rows}) == 1 for rows in sentences if len(rows) > 2]
    if holds_numbers(column) or 2 * sum(is_constant) > len(is_constant):
        message = f"has ids or numbers in column {column + 1} of {width}, not words. Set `word_column`."
        raise UnreadableFileError(place, message)
    return column


def _detect_tag_column(sentences: Sequence[SentenceRows], word_column: int, place: str) -> int:
    columns = list(zip(*(row for rows in sentences for row in rows), strict=True))
    tagged = [index for index, cells in enumerate(columns) if 2 * sum(map(is_tag, cells)) >= len(cells)]
    if tagged == [word_column]:
        raise UnreadableFileError(place, f"has its tags in column {tagged[0] + 1}. Set `word_column` and `tag_column`.")
    candidates = [index for index in tagged if index != word_column]
    # CoNLL-2003 has a column of phrase chunks next to its entities.
    candidates = [index for index in candidates if not _is_chunk_column(columns[index])] or candidates
    # A column of nothing but `O`, as for chunks that nobody annotated, has no entities to offer.
    candidates = [index for index in candidates if set(columns[index]) != {OUTSIDE_TAG}] or candidates[-1:]
    if len(candidates) > 1:
        numbers = " and ".join(str(index + 1) for index in candidates)
        raise UnreadableFileError(place, f"has tags in columns {numbers}. Choose one with `tag_column`.")
    return candidates[0] if candidates else len(columns) - 1


def _is_chunk_column(tags: Sequence[str]) -> bool:
    labels = {tag[2:] for tag in tags} - {""}
    return bool(labels) and labels <= _SYNTACTIC_CHUNKS
