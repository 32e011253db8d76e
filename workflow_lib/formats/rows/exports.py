"""Recognises how a tool has laid out its labelled texts, and turns them into plain rows with a text each."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from workflow_lib.formats.base import Entry
from workflow_lib.formats.rows import RowSettings, label_studio
from workflow_lib.formats.rows.cells import decode_cell
from workflow_lib.formats.rows.entity_fields import ALIASES, has_entity_fields
from workflow_lib.formats.rows.schema import FIELD_ALIASES, BadRow, FieldFinder, Row, RowError, is_blank, lowercase_keys
from workflow_lib.formats.rows.word_rows import find_word_columns, join_word_rows
from workflow_lib.tagging.schemes import OUTSIDE_TAG, is_tag

Entries = Iterator[Entry[Any]]
_WORD = re.compile(r"[^ \t\r\n]+")
_TAG = re.compile(r"[^\s,]+")


class Adapter(NamedTuple):
    """Converts all the rows of one file."""

    description: str
    convert: Callable[[Entries], Entries]
    fields: dict[str, str]
    """The roles that the adapter has found fields for, as in the `fields` setting."""


def unwrap_pairs(entries: Entries, counts: Counter[str]) -> Entries:
    """Replaces an object that holds a list of spaCy's `[text, annotations]` pairs by those, numbered from 1.

    NER Annotator saves such an object, with null for a text that was skipped.
    """
    number = 0
    for entry in entries:
        items = entry.raw.items() if isinstance(entry.raw, dict) and "text" not in entry.raw else ()
        key = next((key for key, value in items if isinstance(value, list) and any(map(_is_pair, value))), None)
        if key is None:
            yield entry
            continue
        for index, pair in enumerate(entry.raw[key]):
            number += 1
            if pair is None:
                counts["skipped text"] += 1
            else:
                yield Entry(number, pair, item=f"{key}[{index}]")


def _is_pair(value: Any) -> bool:
    match value:
        case [str(), {"entities": _} | {"spans": _}]:
            return True
    return False


def find_adapter(first: Sequence[Entry[Any]], settings: RowSettings, name: str, counts: Counter[str]) -> Adapter | None:
    """Returns the adapter for a file that begins with these entries, or None if its rows are plain. Raises `RowError`.

    `name` is the file's name in messages, and `counts` gets what the adapter leaves out.
    """
    rows, configured = [entry.raw for entry in first if not isinstance(entry.raw, BadRow)], settings.fields
    if label_studio.is_export(rows):
        export = label_studio.LabelStudioExport(rows, settings.annotator, counts)
        fields = {"text": configured.text or export.text_field, "spans": "spans"} if export.text_field else {}
        return Adapter("a Label Studio export", export.read_tasks, {role: str(name) for role, name in fields.items()})
    if settings.annotator:
        raise RowError("is no Label Studio export, so it has no annotators. Remove `annotator`.")
    if settings.holds not in (None, "entities") or configured.label or configured.target:
        return None
    if adapter := _find_list_cells(rows, settings) or _find_spaced_tags(rows, settings):
        return adapter
    if columns := find_word_columns(rows, configured, bool(settings.tag_names)):
        if not columns.sentence and all(after.line == before.line + 1 for before, after in pairwise(first)):
            hint = "Name the sentences' column with `fields.sentence`, or put an empty row after each sentence."
            raise RowError(f"has a word on each row, but nothing shows where a sentence ends. {hint}")
        by = f"by `{columns.sentence}`" if columns.sentence else "between empty rows"
        fields = {"words": columns.word, "tags": columns.tag} | (
            {"document": columns.document} if columns.document else {}
        )
        return Adapter(f"a word a row, sentences {by}", partial(join_word_rows, columns=columns, name=name), fields)
    _refuse_tags_as_classes(rows, settings)
    return None


def _find_list_cells(rows: Sequence[Row], settings: RowSettings) -> Adapter | None:
    """Finds the columns of words, tags or spans whose lists are written as text."""
    given = (getattr(settings.fields, role) for role in ("words", "tags", "spans"))
    names = {*ALIASES["words"], *ALIASES["tags"], *ALIASES["spans"], *(name.lower() for name in given if name)}
    columns = []
    for key in dict.fromkeys(key for row in rows for key in row if str(key).strip().lower() in names):
        cells = [row[key] for row in rows if not is_blank(row.get(key))]
        if 2 * sum(
            isinstance(cell, str) and bool(re.fullmatch(r"\[.*\]|\{.*\}", cell.strip(), re.DOTALL)) for cell in cells
        ) > len(cells):
            columns.append(key)

    def decode(row: Row) -> Row:
        decoded: dict[str, Any] = {
            key: [] if is_blank(cell) else decode_cell(cell) for key in columns if isinstance(cell := row.get(key), str)
        }
        if key := next((key for key, value in decoded.items() if value is None), None):
            hint = "NumPy shortens a long list with `...`. Save the table as JSON Lines or Parquet."
            raise RowError(f"has {row[key][:60]!r} in `{key}`, which is not a whole list. {hint}")
        spacy = {
            key: value["entities"] for key, value in decoded.items() if isinstance(value, dict) and "entities" in value
        }
        return {**row, **decoded, **spacy}

    convert = partial(_map_rows, decode)
    decoded = [entry.raw for entry in convert(Entry(0, row) for row in rows) if not isinstance(entry.raw, BadRow)]
    if not columns or not (
        settings.holds or settings.fields.words or settings.fields.spans or has_entity_fields(decoded)
    ):
        return None
    return Adapter("lists in cells", convert, {})


def _find_spaced_tags(rows: Sequence[Row], settings: RowSettings) -> Adapter | None:
    """Finds a column of tags that spaces or commas separate, beside one of words that spaces separate."""
    given, keys = settings.fields, {str(key).strip().lower(): key for row in rows for key in row}

    def find(*names: str | None) -> list[str]:
        found = (keys[name.lower()] for name in names if name and name.lower() in keys)
        return [key for key in found if any(isinstance(row.get(key), str) for row in rows)]

    def holds_tags(key: str, text: str) -> bool:
        cells = [(_TAG.findall(str(row.get(key))), len(_WORD.findall(str(row.get(text))))) for row in rows]
        fitting = [
            tags for tags, n in cells if all(map(is_tag, tags)) or (len(tags) == n and "".join(tags).isdecimal())
        ]
        return 2 * len(fitting) > len(cells) and any(len(tags) > 1 for tags in fitting)

    for text in find(
        *([given.words or given.text] if given.words or given.text else ALIASES["words"] + ALIASES["text"])
    )[:1]:
        if tags := [key for key in find(*([given.tags] if given.tags else ALIASES["tags"])) if holds_tags(key, text)]:
            convert = partial(_map_rows, partial(_split_cells, {text: _WORD} | dict.fromkeys(tags, _TAG)))
            return Adapter("words and tags separated by spaces", convert, {"words": text})
    return None


def _split_cells(patterns: dict[str, re.Pattern[str]], row: Row) -> Row:
    return {
        **row,
        **{key: pattern.findall(str(row[key])) for key, pattern in patterns.items() if row.get(key) is not None},
    }


def _map_rows(convert: Callable[[Row], Row], entries: Entries) -> Entries:
    for entry in entries:
        try:
            yield entry if isinstance(entry.raw, BadRow) else replace(entry, raw=convert(entry.raw))
        except RowError as error:
            yield replace(entry, raw=BadRow(str(error), str(entry.raw)))


def _refuse_tags_as_classes(rows: Sequence[Row], settings: RowSettings) -> None:
    """Raises if every text is one word and every label a tag, which is how a table of entities may look too."""
    fields = FieldFinder(rows, settings.fields)
    if settings.holds or not set(fields.keys) & set(FIELD_ALIASES["label"]) or not (text := fields.find("text")):
        return
    labels = {str(label).strip() for label in fields.values("label")}
    are_words = all(len(str(lowercase_keys(row).get(text)).split()) == 1 for row in rows)
    if are_words and OUTSIDE_TAG in labels and len(labels) > 1 and all(map(is_tag, labels)):
        entities = f"as words with entity tags (`fields: {{words: {text}}}`, and `sentence` if it has that column)"
        raise RowError(f"can be read as texts with classes (`holds: labels`), or {entities}. Choose one.")
