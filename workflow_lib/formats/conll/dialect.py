"""Works out a CoNLL file's columns and tag scheme from its first sentences."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from workflow_lib.formats.conll import ConllSettings
from workflow_lib.sources.text import UnreadableFileError
from workflow_lib.tagging.schemes import SCHEMES, TagScheme, detect_scheme, is_tag

_SYNTACTIC_CHUNKS = {"NP", "VP", "PP", "ADJP", "ADVP", "SBAR", "PRT", "CONJP", "INTJ", "LST", "UCP"}
_TOKEN_ID = re.compile(r"[A-Za-z_]{0,3}\d+([-._][A-Za-z]?\d+)*")
INVISIBLE_CHARS = " \t\u00a0\u3000\u200b\ufeff\x1a"
"""What editors leave, unseen, at the end of a line."""

SentenceRows = Sequence[list[str]]


@dataclass(frozen=True)
class ConllDialect:
    num_columns: int
    word_column: int
    tag_column: int
    scheme: TagScheme

    def is_multiword_or_empty_node(self, cells: list[str]) -> bool:
        """CoNLL-U's lines for a contraction (`3-4`) or an elided word (`5.1`), which have no tag of their own."""
        return self.word_column == 1 and cells[self.tag_column] == "_" and bool(re.fullmatch(r"\d+[-.]\d+", cells[0]))

    def __str__(self) -> str:
        return (
            f"{self.scheme.name} tags in column {self.tag_column + 1} of {self.num_columns}, "
            f"words in column {self.word_column + 1}"
        )


def split_cells(line: str) -> list[str]:
    """By tabs where there are any, else by ASCII spaces: other white space can be a word."""
    line = line.rstrip(INVISIBLE_CHARS)
    if "\t" in line:
        first, *others = line.split("\t")
        return [first.strip(" ") or first[:1], *(cell for other in others if (cell := other.strip(" ")))]
    cells = [cell for cell in line.split(" ") if cell]
    return [" ", *cells] if len(cells) == 1 and line.startswith("  ") and is_tag(cells[0]) else cells


def detect_dialect(sentences: Sequence[SentenceRows], settings: ConllSettings, place: str) -> ConllDialect:
    widths = Counter(len(row) for rows in sentences for row in rows if any(map(is_tag, row[1:])))
    widths = widths or Counter(len(row) for rows in sentences for row in rows)
    columns = widths.most_common(1)[0][0]
    if columns < 2:
        raise UnreadableFileError(place, "has one column. Put a tab or a space between each word and its tag.")
    for key, column in (("word_column", settings.word_column), ("tag_column", settings.tag_column)):
        if column and column > columns:
            raise UnreadableFileError(place, f"has {columns} columns, but `{key}` is {column}.")

    regular = [kept for rows in sentences if (kept := [row for row in rows if len(row) == columns])]
    word = settings.word_column - 1 if settings.word_column else _detect_word_column(regular, columns, place)
    tag = settings.tag_column - 1 if settings.tag_column else _detect_tag_column(regular, columns, word, place)
    tags = [list(filter(is_tag, (settings.normalize_tag(row[tag]) for row in rows))) for rows in regular]
    goes_on = any(own[0] in "IMEL" for sentence in tags for own in sentence)
    if goes_on and len(sentences) > 2 and all(len(rows) == 1 for rows in sentences):
        raise UnreadableFileError(place, "has a blank line after every word. Leave one only after each sentence.")
    return ConllDialect(columns, word, tag, SCHEMES[settings.scheme] if settings.scheme else detect_scheme(tags))


def _detect_word_column(sentences: Sequence[SentenceRows], columns: int, place: str) -> int:
    def holds_numbers(column: int) -> bool:
        cells = [row[column] for rows in sentences for row in rows]
        return sum(bool(_TOKEN_ID.fullmatch(cell)) for cell in cells) > 0.9 * len(cells)

    if columns == 2:
        return 0
    word = int(holds_numbers(0))
    longer = [{row[word] for row in rows} for rows in sentences if len(rows) > 2]
    if holds_numbers(word) or 2 * sum(len(cells) == 1 for cells in longer) > len(longer):
        raise UnreadableFileError(
            place, f"has ids or numbers in column {word + 1} of {columns}, not words. Set `word_column`."
        )
    return word


def _detect_tag_column(sentences: Sequence[SentenceRows], columns: int, word: int, place: str) -> int:
    cells = {column: [row[column] for rows in sentences for row in rows] for column in range(columns)}
    tagged = [column for column, values in cells.items() if 2 * sum(map(is_tag, values)) >= len(values)]
    if tagged == [word]:
        raise UnreadableFileError(place, f"has its tags in column {word + 1}. Set `word_column` and `tag_column`.")
    candidates = [column for column in tagged if column != word]
    if len(candidates) > 1:  # CoNLL-2003 has phrase chunks beside its entities
        candidates = [column for column in candidates if not _is_chunk_column(cells[column])] or candidates
    if len(candidates) > 1:
        numbers = " and ".join(str(column + 1) for column in candidates)
        raise UnreadableFileError(place, f"has tags in columns {numbers}. Choose one with `tag_column`.")
    return candidates[0] if candidates else columns - 1


def _is_chunk_column(tags: list[str]) -> bool:
    labels = {tag[2:] for tag in tags} - {""}
    return bool(labels) and labels <= _SYNTACTIC_CHUNKS
