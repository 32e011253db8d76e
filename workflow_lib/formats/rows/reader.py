"""From rows with named fields to records, wherever the rows come from and whatever they hold."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, cast

from workflow_lib.core.content import RecordContent
from workflow_lib.core.digests import canonical_json
from workflow_lib.core.findings import Findings
from workflow_lib.core.media import MediaContent
from workflow_lib.formats.base import DOCUMENT_KEY, EMPTY_RECORD, Entry, Parsed, Reader
from workflow_lib.formats.entities import MAX_DETECTION_RECORDS
from workflow_lib.formats.rows import ChatSettings, RecordKind, RowSettings
from workflow_lib.formats.rows.chat import ConversationSchema, PreferenceSchema
from workflow_lib.formats.rows.entity_fields import has_entity_fields
from workflow_lib.formats.rows.schema import BadRow, FieldFinder, Row, RowError, RowSchema, is_blank, lowercase_keys
from workflow_lib.formats.rows.tagged import EntitySchema
from workflow_lib.formats.rows.texts import InputTargetSchema, LabelledTextSchema, PlainTextSchema
from workflow_lib.media import InvalidMediaError
from workflow_lib.media.images import verify_image
from workflow_lib.sources.text import UnreadableFileError

MAX_DETECTION_CHARS = 4_000_000
_SURROGATE = re.compile("[\ud800-\udfff]")


class RowReader(Reader[Any]):
    schema: RowSchema
    """Once `entries` has given its first record."""

    def __init__(self, path: Path, name: str, settings: RowSettings) -> None:
        super().__init__(path, name)
        self.settings = settings
        self.class_labels: dict[str, list[str]] = {}
        """By field: the names of its numbers, where the file gives them."""

    def entries(self) -> Iterator[Entry[Any]]:
        rows = self._iter_nonblank_rows()
        if first := list(_take_detection_rows(rows)):
            try:
                self.schema = self._detect_schema([entry.raw for entry in first])
            except RowError as error:
                raise UnreadableFileError(self.place(first[0]), str(error)) from None
            self.scheme = self.schema.scheme
            for entry in chain(first, rows):
                if isinstance(entry.raw, BadRow):
                    yield entry
                elif reason := self.schema.get_skip_reason(entry.raw):
                    self.counts[reason] += 1
                else:
                    yield (
                        replace(entry, media_bytes=size)
                        if (size := self.schema.estimate_media_bytes(entry.raw))
                        else entry
                    )

    def parse(self, entry: Entry[Any], findings: Findings) -> Parsed | None:
        row, place = entry.raw, self.place(entry)
        try:
            if isinstance(row, BadRow):
                raise RowError(row.message)
            content = self.schema.parse_row(row, place, findings)
            if content and _has_surrogate(content.to_json()):
                raise RowError("holds half of a character (a lone surrogate, such as \\ud83d). Remove it.")
        except RowError as error:
            findings.error("bad record", place, str(error))
            return None
        facts = lowercase_keys(row) | row
        return Parsed(content, {**facts, DOCUMENT_KEY: facts.get(self.schema.document_field)}) if content else None

    def find_content_error(self, content: RecordContent) -> str | None:
        if not isinstance(content, MediaContent) or not getattr(self.settings, "check_images", False):
            return None
        for medium in content.media if content.modality == "image" else ():
            try:
                verify_image(medium.payload)
            except InvalidMediaError as error:
                return f"its image {error}. Replace it, or delete the record."
        return None

    def describe(self) -> str:
        return str(self.schema)

    def get_raw_record(self, entry: Entry[Any]) -> Any:
        return entry.raw.raw if isinstance(entry.raw, BadRow) else entry.raw

    def _iter_nonblank_rows(self) -> Iterator[Entry[Any]]:
        for entry in self.settings.read_rows(self):
            if isinstance(row := _normalize_row(entry.raw), dict) and all(map(is_blank, row.values())):
                self.counts[EMPTY_RECORD] += 1
            else:
                yield entry if row is entry.raw else replace(entry, raw=row)

    def _detect_schema(self, first: list[Any]) -> RowSchema:
        if not (rows := [row for row in first if not isinstance(row, BadRow)]):
            raise RowError(first[0].message)
        settings, fields = self.settings, FieldFinder(rows, self.settings.fields)
        if shape := settings.build_schema(fields, self):
            return cast(RowSchema, shape)
        match settings.holds or _guess_record_kind(rows, fields, is_chat=isinstance(settings, ChatSettings)):
            case "entities":
                return EntitySchema(rows, settings, self.class_labels)
            case "text":
                return PlainTextSchema(fields)
            case "labels":
                return LabelledTextSchema(fields, settings, self.class_labels)
            case "examples":
                return InputTargetSchema(fields)
            case "conversations":
                return ConversationSchema(fields, settings.roles)
            case "preferences":
                return PreferenceSchema(fields, settings.roles)


def _has_surrogate(fields: dict[str, Any]) -> bool:
    texts = (value if isinstance(value, str) else canonical_json(value) for value in fields.values() if value)
    return any(not text.isascii() and _SURROGATE.search(text) for text in texts)


def _guess_record_kind(rows: Sequence[Row], fields: FieldFinder, is_chat: bool) -> RecordKind:
    """What `fields` names comes first, and then the most telling of the usual names."""
    named = {role for role, name in fields.configured if name}
    telling: dict[RecordKind, set[str]] = {
        "preferences": {"chosen", "rejected"},
        "conversations": {"messages", "response"},
        "entities": {"words", "tags", "spans"},
        "labels": {"label"},
        "examples": {"target"},
    }
    if holds := next((holds for holds, roles in telling.items() if roles & named), None):
        return holds
    replies = fields.values("response")
    is_ranked = replies and all(isinstance(reply, list) and len(reply) == 2 for reply in replies)
    if (fields.find("chosen") and fields.find("rejected")) or (is_ranked and "instruction" in fields.keys):
        return "preferences"
    if fields.find("messages") or (replies and fields.find("prompt")):
        return "conversations"
    if not is_chat and has_entity_fields(rows):
        return "entities"
    if fields.find("target") or replies:
        return "examples"
    if is_chat:
        return "conversations"
    _reject_wrapped_records(rows)
    return "labels" if fields.find("label") else "text"


def _reject_wrapped_records(rows: Sequence[Row]) -> None:
    for key, value in rows[0].items() if len(rows) == 1 and "text" not in lowercase_keys(rows[0]) else ():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            raise RowError(f"is one object, with records inside `{key}`. Save that list alone: `jq .{key}`.")
        if isinstance(value, dict) and "0" in value:
            raise RowError("has a field for each column. In pandas, save it with `to_json(orient='records')`.")


def _take_detection_rows(rows: Iterator[Entry[Any]]) -> Iterator[Entry[Any]]:
    characters = 0
    for count, entry in enumerate(rows, start=1):
        yield entry
        characters += len(str(entry.raw))
        if count == MAX_DETECTION_RECORDS or characters > MAX_DETECTION_CHARS:
            return


def _normalize_row(row: Any) -> Any:
    match row:
        case BadRow() | dict():
            return row
        case [str(text), dict(annotations)]:  # spaCy's training tuples
            return {"text": text, **annotations}
        case [{"role": _} | {"from": _}, *_]:
            return {"messages": row}
    return BadRow(f"is {str(row)[:60]!r}, not a record with fields such as `text` or `messages`.", str(row))
