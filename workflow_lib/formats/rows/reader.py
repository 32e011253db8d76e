"""The reader of every row format. It gets rows from the format's settings, detects their schema, and parses them.

A schema turns each row into one kind of record, such as a conversation or a labelled text.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from workflow_lib.core.content import RecordContent
from workflow_lib.core.digests import canonical_json
from workflow_lib.core.findings import Findings
from workflow_lib.core.media import MediaContent
from workflow_lib.formats.base import DOCUMENT_KEY, EMPTY_RECORD, Entry, Parsed, Reader, TextColumns, TextFields
from workflow_lib.formats.entities import MAX_DETECTION_RECORDS
from workflow_lib.formats.rows import ChatSettings, RecordKind, RowSettings
from workflow_lib.formats.rows.chat import ConversationSchema, PreferenceSchema
from workflow_lib.formats.rows.entity_fields import has_entity_fields
from workflow_lib.formats.rows.exports import find_adapter, unwrap_pairs
from workflow_lib.formats.rows.schema import (
    WARNING_KEY,
    BadRow,
    FieldFinder,
    Row,
    RowError,
    RowSchema,
    is_blank,
    lowercase_keys,
)
from workflow_lib.formats.rows.tagged import EntitySchema
from workflow_lib.formats.rows.texts import InputTargetSchema, LabelledTextSchema, PlainTextSchema
from workflow_lib.formats.rows.unlabelled import find_unlabelled_schema
from workflow_lib.media import InvalidMediaError
from workflow_lib.media.images import verify_image
from workflow_lib.sources.text import UnreadableFileError

MAX_DETECTION_CHARS = 4_000_000
"""Schema detection stops collecting rows after this many characters, to bound its memory."""
MIN_BATCH_ROWS = 1000
"""Fewer rows are parsed sooner than pyarrow is imported."""
_SURROGATE = re.compile("[\ud800-\udfff]")
_ROLES_BY_KIND: dict[RecordKind, tuple[str, ...]] = {
    "preferences": ("chosen", "rejected"),
    "conversations": ("messages", "response"),
    "entities": ("words", "tags", "spans"),
    "labels": ("label",),
    "examples": ("target",),
}
"""The keys of `fields` that decide the kind of record when the config sets one. The first match wins."""


class RowReader(Reader[Any]):
    """Reads one file of rows with the schema that its first rows suggest. Blank rows are counted and skipped.

    `scheme` is the detected tag scheme, such as BIO, or None for rows without tags. `counts` tallies the rows that were
    skipped or treated specially, by a noun.
    """

    schema: RowSchema
    """The detected schema. It is set once `entries` has yielded its first entry."""

    def __init__(self, path: Path, name: str, settings: RowSettings) -> None:
        super().__init__(path, name)
        self.settings, self._layout = settings, ""
        self.class_labels: dict[str, list[str]] = {}
        """The class names of each `ClassLabel` field, which an Arrow or Parquet file fills in."""
        self.rows_have_spans = False
        """Whether the settings' `read_rows` can limit itself to `span`, as it says on opening the file."""
        self._last_head_line: int | None = None

    @property
    def text_fields(self) -> TextFields | None:
        """The fields from which `read_rows` may yield `TextColumns`. None until the rows are known to be plain text."""
        return self.schema.text_fields if self.may_yield_columns and self._last_head_line is not None else None

    def read_head(self) -> int | None:
        """Detects the schema. A file that needs an adapter is read whole, since its rows may depend on each other."""
        with suppress(UnreadableFileError):  # which reading the whole file reports
            self._detect_layout(self._iter_nonblank_rows())
        return self._last_head_line if self.rows_have_spans else None

    def _detect_layout(self, rows: Iterator[Entry[Any]]) -> Iterator[Entry[Any]]:
        """Sets `schema` from the first rows. Returns all the rows, converted by an adapter if they need one."""
        if not (first := list(_take_detection_rows(rows))):
            return iter(())
        try:
            if adapter := find_adapter(first, self.settings, self.name, self.counts):
                fields = self.settings.fields.model_copy(update=adapter.fields)
                self.settings, self._layout = self.settings.model_copy(update={"fields": fields}), adapter.description
                rows = adapter.convert(chain(first, rows))
                if not (first := list(_take_detection_rows(rows))):
                    return iter(())
            self.schema = self._detect_schema([entry.raw for entry in first])
        except RowError as error:
            raise UnreadableFileError(self.place(first[0]), str(error)) from None
        self.scheme, following = self.schema.scheme, list(islice(rows, 1))
        if not adapter and not any(entry.item for entry in first):
            self._last_head_line = first[-1].line if following else sys.maxsize
        return chain(self._batch_texts(first), following, rows)

    def _batch_texts(self, entries: list[Entry[Any]]) -> Iterator[Entry[Any]]:
        """Yields the entries, as one that holds `TextColumns` if they are many and all regular plain text."""
        columns = None
        if (fields := self.text_fields) and len(entries) >= MIN_BATCH_ROWS:
            from workflow_lib.formats.text_columns import read_row_texts

            columns = read_row_texts(entries, fields, self.counts)
        yield from [Entry(entries[0].line, columns)] if columns else entries

    def entries(self) -> Iterator[Entry[Any]]:
        """Detects the schema, and yields each row that it does not skip. Raises `UnreadableFileError` if none fits."""
        rows = self._iter_nonblank_rows()
        for entry in rows if self.span else self._detect_layout(rows):
            if isinstance(entry.raw, BadRow | TextColumns):
                yield entry
            elif reason := self.schema.get_skip_reason(entry.raw):
                self.counts[reason] += 1
            else:
                media_bytes = self.schema.estimate_media_bytes(entry.raw)
                yield replace(entry, media_bytes=media_bytes) if media_bytes else entry

    def parse(self, entry: Entry[Any], findings: Findings) -> Parsed | None:
        """Returns a row's content, with its fields as metadata, or None after adding an error to `findings`."""
        row, place = entry.raw, self.place(entry)
        try:
            if isinstance(row, BadRow):
                raise RowError(row.message)
            if isinstance(warning := row.get(WARNING_KEY), tuple):
                row = {key: value for key, value in row.items() if key != WARNING_KEY}
                findings.warn(warning[0], place, warning[1])
            content = self.schema.parse_row(row, place, findings)
            if content and _has_surrogate(content.to_json()):
                raise RowError("holds half of a character (a lone surrogate, such as \\ud83d). Remove it.")
        except RowError as error:
            findings.error("bad record", place, str(error))
            return None
        fields = lowercase_keys(row) | row
        return Parsed(content, {**fields, DOCUMENT_KEY: fields.get(self.schema.document_field)}) if content else None

    def find_content_error(self, content: RecordContent) -> str | None:
        """Decodes the record's images in full if `check_images` is set, and returns the error for a damaged one."""
        check_images = getattr(self.settings, "check_images", False)
        if check_images and isinstance(content, MediaContent) and content.modality == "image":
            try:
                for image in content.media:
                    verify_image(image.payload)
            except InvalidMediaError as error:
                return f"its image {error}. Replace the image, or delete the record."
        return None

    def describe(self) -> str:
        """Returns a phrase on the kind of record that was detected, and on the fields that are read."""
        return ", ".join(filter(None, [self._layout, str(self.schema)]))

    def get_raw_record(self, entry: Entry[Any]) -> Any:
        """Returns what `rejects.jsonl` stores for a rejected entry: the row, or its text if it could not be decoded."""
        return entry.raw.raw if isinstance(entry.raw, BadRow) else entry.raw

    def _iter_nonblank_rows(self) -> Iterator[Entry[Any]]:
        for entry in unwrap_pairs(self.settings.read_rows(self), self.counts):
            if isinstance(row := _normalize_row(entry.raw), dict) and all(map(is_blank, row.values())):
                self.counts[EMPTY_RECORD] += 1
            else:
                yield entry if row is entry.raw else replace(entry, raw=row)

    def _detect_schema(self, first: list[Any]) -> RowSchema:
        if not (rows := [row for row in first if not isinstance(row, BadRow)]):
            raise RowError(first[0].message)
        settings, fields = self.settings, FieldFinder(rows, self.settings.fields)
        if schema := settings.build_schema(fields, self):
            return schema
        kind = settings.holds or _guess_record_kind(fields, is_chat=isinstance(settings, ChatSettings))
        if settings.unlabelled and (schema := find_unlabelled_schema(fields, kind)):
            return schema
        match kind:
            case "entities":
                return EntitySchema(rows, settings, self.class_labels)
            case "text":
                return PlainTextSchema(fields)
            case "labels":
                return LabelledTextSchema(fields, settings, self.class_labels)
            case "examples":
                return InputTargetSchema(fields)
            case "conversations":
                return ConversationSchema(fields, settings.roles, needs_reply=not settings.unlabelled)
            case "preferences":
                return PreferenceSchema(fields, settings.roles)


def _has_surrogate(fields: dict[str, Any]) -> bool:
    texts = (value if isinstance(value, str) else canonical_json(value) for value in fields.values() if value)
    return any(not text.isascii() and _SURROGATE.search(text) for text in texts)


def _guess_record_kind(fields: FieldFinder, is_chat: bool) -> RecordKind:
    """Guesses from the roles that the config names, and then from the most distinctive field names in the rows."""
    for kind, roles in _ROLES_BY_KIND.items():
        if any(getattr(fields.configured, role) for role in roles):
            return kind
    replies = fields.values("response")
    is_ranked = replies and all(isinstance(reply, list) and len(reply) == 2 for reply in replies)
    if (fields.find("chosen") and fields.find("rejected")) or (is_ranked and "instruction" in fields.keys):
        return "preferences"
    if fields.find("messages") or (replies and fields.find("prompt")):
        return "conversations"
    if not is_chat and has_entity_fields(fields.rows):
        return "entities"
    if fields.find("target") or replies:
        return "examples"
    if is_chat:
        return "conversations"
    if len(fields.rows) == 1 and "text" not in fields.keys:
        _reject_wrapped_records(fields.rows[0])
    return "labels" if fields.find("label") else "text"


def _reject_wrapped_records(row: Row) -> None:
    """Raises `RowError` if a file's only row is really a whole table."""
    for key, value in row.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            raise RowError(f"is one object, with records inside `{key}`. Save that list alone: `jq .{key}`.")
        if isinstance(value, dict) and "0" in value:
            raise RowError("has a field for each column. In pandas, save the table with `to_json(orient='records')`.")


def _take_detection_rows(rows: Iterator[Entry[Any]]) -> Iterator[Entry[Any]]:
    num_chars = 0
    for entry in islice(rows, MAX_DETECTION_RECORDS):
        yield entry
        num_chars += len(str(entry.raw))
        if num_chars > MAX_DETECTION_CHARS:
            return


def _normalize_row(row: Any) -> Any:
    """Returns a decoded value as a dict of fields, or as a `BadRow` if it cannot be a record."""
    match row:
        case dict() | BadRow() | TextColumns():
            return row
        case [str(text), dict(annotations)]:  # spaCy's training tuples
            return {"text": text, **annotations}
        case [{"role": _} | {"from": _}, *_]:
            return {"messages": row}
    return BadRow(f"is {str(row)[:60]!r}, not a record with fields such as `text` or `messages`.", str(row))
