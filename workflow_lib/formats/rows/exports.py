"""Recognises how a tool has laid out its labelled texts, and turns them into plain rows with a text each."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from workflow_lib.formats.base import Entry
from workflow_lib.formats.rows import RowSettings, label_studio, prodigy
from workflow_lib.formats.rows.cell_columns import decode_spans, find_span_column, find_tag_columns, split_tag_cells
from workflow_lib.formats.rows.schema import FIELD_ALIASES, BadRow, FieldFinder, Row, RowError, lowercase_keys
from workflow_lib.formats.rows.word_rows import find_word_columns, join_word_rows
from workflow_lib.tagging.schemes import OUTSIDE_TAG, is_tag

Entries = Iterator[Entry[Any]]


class Adapter(NamedTuple):
    """Converts all the rows of one file."""

    description: str
    convert: Callable[[Entries], Entries]
    fields: Mapping[str, str | None]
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
    rows, given = [entry.raw for entry in first if not isinstance(entry.raw, BadRow)], settings.fields
    if label_studio.is_export(rows):
        export = label_studio.LabelStudioExport(rows, settings.annotator, name, counts)
        fields = {"text": given.text or export.text_field, "spans": "spans"} if export.text_field else {}
        return Adapter("a Label Studio export", export.read_tasks, fields)
    if settings.annotator:
        raise RowError("is no Label Studio export, so it has no annotators. Remove `annotator`.")
    if prodigy.is_export(rows):
        prodigy.refuse_single_span_decisions(rows)
        return Adapter("a Prodigy export", partial(prodigy.read_accepted, counts=counts), {})
    if settings.holds not in (None, "entities") or given.label or given.target:
        return None
    if columns := find_tag_columns(rows, settings):
        convert = partial(_map_rows, partial(split_tag_cells, *columns))
        return Adapter("words and tags in cells", convert, {"words": columns[0], "text": None, "tags": columns[1]})
    if column := find_span_column(rows, settings):
        return Adapter("", partial(_map_rows, partial(decode_spans, column, given.words)), {"spans": column})
    return _find_word_rows(first, settings, name)


def _find_word_rows(first: Sequence[Entry[Any]], settings: RowSettings, name: str) -> Adapter | None:
    rows = [entry.raw for entry in first if not isinstance(entry.raw, BadRow)]
    if not (columns := find_word_columns(rows, settings.fields)):
        _refuse_tags_as_classes(rows, settings)
        return None
    if not columns.sentence and all(after.line == before.line + 1 for before, after in pairwise(first)):
        hint = "Name the sentences' column with `fields.sentence`, or put an empty row after each sentence."
        raise RowError(f"has a word on each row, but nothing shows where a sentence ends. {hint}")
    by = f"by `{columns.sentence}`" if columns.sentence else "between empty rows"
    fields = {"words": columns.word, "text": None, "tags": columns.tag, "document": columns.document}
    return Adapter(f"a word a row, sentences {by}", partial(join_word_rows, columns=columns, name=name), fields)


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
    if OUTSIDE_TAG in labels and len(labels) > 1 and all(map(is_tag, labels)) and _are_words(rows, text):
        entities = f"as words with entity tags (`fields: {{words: {text}}}`, and `sentence` if it has that column)"
        raise RowError(f"can be read as texts with classes (`holds: labels`), or {entities}. Choose one.")


def _are_words(rows: Sequence[Row], field: str) -> bool:
    return all(len(str(lowercase_keys(row).get(field)).split()) == 1 for row in rows)
