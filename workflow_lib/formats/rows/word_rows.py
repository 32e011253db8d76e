"""Joins a table that has a word on each row into a row for each sentence."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from workflow_lib.core import limits
from workflow_lib.formats.base import Entry
from workflow_lib.formats.rows import FieldNames
from workflow_lib.formats.rows.entity_fields import ALIASES
from workflow_lib.formats.rows.schema import BadRow, FieldFinder, Row, RowError, as_text, is_blank, lowercase_keys
from workflow_lib.sources.text import UnreadableFileError, record_too_long_error
from workflow_lib.tagging.schemes import is_tag

SENTENCE_COLUMNS = tuple(
    f"{noun}{suffix}" for suffix in (" #", "#", "_id", " id", "id", "_idx", "_no", "_num", "_number", "")
    for noun in ("sentence", "sent")
)  # fmt: skip
"""The usual names of the column that says which sentence a word is in."""
WORD_COLUMNS = ("word", "words", "token", "tokens")


class WordColumns(NamedTuple):
    """Names the columns of a table with a word on each row, in lower case."""

    word: str
    tag: str
    sentence: str | None
    """Without this column, an empty row ends a sentence."""
    document: str | None


def find_word_columns(rows: Sequence[Row], configured: FieldNames) -> WordColumns | None:
    """Returns the columns if each row holds one word and its tag, or else None."""
    fields = FieldFinder(rows, configured)

    def find(role: str, names: Sequence[str]) -> list[str]:
        given = getattr(configured, role)
        return [name for name in ([given.strip().lower()] if given else names) if name in fields.keys]

    sentences = [fields.require("sentence")] if configured.sentence else find("sentence", SENTENCE_COLUMNS)
    if not (words := find("words", [*WORD_COLUMNS, *(["text"] if sentences else [])])):
        return None
    lowered = list(map(lowercase_keys, rows))
    cells = {key: [value for row in lowered if not is_blank(value := row.get(key))] for key in fields.keys}
    texts = {key: [str(value).strip() for value in values] for key, values in cells.items()}
    is_word = [not isinstance(word, list | dict) and len(str(word).split()) == 1 for word in cells[words[0]]]
    tags = [key for key in find("tags", ALIASES["tags"]) if not any(isinstance(v, list | dict) for v in cells[key])]
    tagged = [
        key for key in tags or fields.keys if key != words[0] and 2 * sum(map(is_tag, texts[key])) > len(texts[key])
    ]
    sentence = next((key for key in sentences if cells[key]), None)
    # Beside columns of words and of sentences, bare types and numbers are tags too. Their errors then name the setting.
    if sentence and words[0] != "text":
        tagged = tagged or tags
    if not tagged or 2 * sum(is_word) <= len(is_word):
        return None
    if len(tagged) > 1:
        raise RowError(f"has tags in both `{tagged[0]}` and `{tagged[1]}`. Choose with `fields: {{tags: ...}}`.")
    documents = find("document", [name for name in ALIASES["document"] if name != "id"])
    return WordColumns(words[0], tagged[0], sentence, next(iter(documents), None))


def join_word_rows(entries: Iterator[Entry[Any]], columns: WordColumns, name: str) -> Iterator[Entry[Any]]:
    """Yields each sentence as its first row, with lists of words and tags. `name` is the file's name in messages."""
    for first, *others in _group_sentences(entries, columns, name):
        rows = [first.raw, *(entry.raw for entry in others)]
        if bad := next((entry for entry in (first, *others) if isinstance(entry.raw, BadRow)), None):
            yield bad
            continue
        try:
            lists = {column: [_cell_text(row, column) for row in rows] for column in (columns.word, columns.tag)}
            yield replace(first, raw=first.raw | lists)
        except RowError as error:
            yield replace(first, raw=BadRow(str(error), str(rows)))


def _group_sentences(entries: Iterator[Entry[Any]], columns: WordColumns, name: str) -> Iterator[list[Entry[Any]]]:
    """A blank id continues the sentence, since many tables name a sentence only on its first row."""
    group, seen, key, last_line = list[Entry[Any]](), dict[tuple[str, str], None](), ("", ""), 0
    for entry in entries:
        starts_sentence = not columns.sentence and entry.line > last_line + 1
        if not isinstance(entry.raw, BadRow):
            entry = replace(entry, raw=lowercase_keys(entry.raw))
            cells = (entry.raw.get(column) for column in (columns.document, columns.sentence))
            document, sentence = (
                old if is_blank(cell) else str(cell).strip() for old, cell in zip(key, cells, strict=True)
            )
            if (document, sentence) != key:
                starts_sentence, key = True, (document, sentence)
                if key == next(iter(seen), None) and len(group) > 1:  # the numbers start again, as in a joined file
                    seen.clear()
                elif key in seen:
                    message = f"goes back to the sentence {sentence!r}. Sort the rows by sentence and then by word"
                    raise UnreadableFileError(f"{name}:{entry.line}", f"{message}, or name `fields.document`.")
                seen[key] = None
        if group and starts_sentence:
            yield group
            group = []
        group.append(entry)
        last_line = entry.line
        if len(group) > limits.MAX_RECORD_LINES:
            raise record_too_long_error(f"{name}:{group[0].line}", "Name the sentences' column with `fields.sentence`.")
    if group:
        yield group


def _cell_text(row: Row, column: str) -> str:
    return "" if is_blank(value := row.get(column)) else as_text(value, column).strip()
