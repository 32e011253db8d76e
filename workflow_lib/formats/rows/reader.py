"""From rows with named fields to records, wherever the rows come from and whatever they hold."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, cast

from workflow_lib.core.content import Content
from workflow_lib.core.digests import canonical_json
from workflow_lib.core.findings import Findings
from workflow_lib.core.media import MediaContent
from workflow_lib.formats.base import DOCUMENT, EMPTY, Entry, Parsed, Reader
from workflow_lib.formats.entities import SENTENCES_FOR_DETECTION
from workflow_lib.formats.rows import ChatSettings, Holds, RowSettings
from workflow_lib.formats.rows.chat import ConversationShape, PreferenceShape
from workflow_lib.formats.rows.shape import BadRow, FieldFinder, Row, RowError, Shape, is_blank, lowered
from workflow_lib.formats.rows.tagged import TaggedShape
from workflow_lib.formats.rows.tagged_layouts import suggests_entities
from workflow_lib.formats.rows.texts import ExampleShape, LabelShape, TextShape
from workflow_lib.media import BadMedium
from workflow_lib.media.images import check_image
from workflow_lib.sources.text import UnreadableFile

CHARACTERS_FOR_DETECTION = 4_000_000
_SURROGATE = re.compile("[\ud800-\udfff]")


class RowReader(Reader[Any]):
    shape: Shape
    """Once `entries` has given its first record."""

    def __init__(self, path: Path, name: str, settings: RowSettings) -> None:
        super().__init__(path, name)
        self.settings = settings
        self.class_labels: dict[str, list[str]] = {}
        """By field: the names of its numbers, where the file gives them."""

    def entries(self) -> Iterator[Entry[Any]]:
        rows = self._filled_rows()
        if first := list(_first_few(rows)):
            try:
                self.shape = self._detect([entry.raw for entry in first])
            except RowError as error:
                raise UnreadableFile(self.place(first[0]), str(error)) from None
            self.scheme = self.shape.scheme
            for entry in chain(first, rows):
                if isinstance(entry.raw, BadRow):
                    yield entry
                elif reason := self.shape.reason_to_pass(entry.raw):
                    self.counts[reason] += 1
                else:
                    yield replace(entry, size=size) if (size := self.shape.media_bytes(entry.raw)) else entry

    def parse(self, entry: Entry[Any], findings: Findings) -> Parsed | None:
        row, place = entry.raw, self.place(entry)
        try:
            if isinstance(row, BadRow):
                raise RowError(row.message)
            content = self.shape.read(row, place, findings)
            if content and _has_surrogate(content.to_json()):
                raise RowError("holds half of a character (a lone surrogate, such as \\ud83d). Remove it.")
        except RowError as error:
            findings.error("bad record", place, str(error))
            return None
        facts = lowered(row) | row
        return Parsed(content, {**facts, DOCUMENT: facts.get(self.shape.document)}) if content else None

    def check(self, content: Content) -> str | None:
        if not isinstance(content, MediaContent) or not getattr(self.settings, "check_images", False):
            return None
        for medium in content.media if content.modality == "image" else ():
            try:
                check_image(medium.payload)
            except BadMedium as error:
                return f"its image {error}. Replace it, or delete the record."
        return None

    def describe(self) -> str:
        return str(self.shape)

    def as_found(self, entry: Entry[Any]) -> Any:
        return entry.raw.raw if isinstance(entry.raw, BadRow) else entry.raw

    def _filled_rows(self) -> Iterator[Entry[Any]]:
        for entry in self.settings.rows(self):
            if isinstance(row := _as_fields(entry.raw), dict) and all(map(is_blank, row.values())):
                self.counts[EMPTY] += 1
            else:
                yield entry if row is entry.raw else replace(entry, raw=row)

    def _detect(self, first: list[Any]) -> Shape:
        if not (rows := [row for row in first if not isinstance(row, BadRow)]):
            raise RowError(first[0].message)
        settings, fields = self.settings, FieldFinder(rows, self.settings.fields)
        if shape := settings.shape(fields, self):
            return cast(Shape, shape)
        match settings.holds or _guess(rows, fields, is_chat=isinstance(settings, ChatSettings)):
            case "entities":
                return TaggedShape(rows, settings, self.class_labels)
            case "text":
                return TextShape(fields)
            case "labels":
                return LabelShape(fields, settings, self.class_labels)
            case "examples":
                return ExampleShape(fields)
            case "conversations":
                return ConversationShape(fields, settings.roles)
            case "preferences":
                return PreferenceShape(fields, settings.roles)


def _has_surrogate(fields: dict[str, Any]) -> bool:
    texts = (value if isinstance(value, str) else canonical_json(value) for value in fields.values() if value)
    return any(not text.isascii() and _SURROGATE.search(text) for text in texts)


def _guess(rows: Sequence[Row], fields: FieldFinder, is_chat: bool) -> Holds:
    """What `fields` names comes first, and then the most telling of the usual names."""
    named = {role for role, name in fields.given if name}
    telling: dict[Holds, set[str]] = {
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
    if not is_chat and suggests_entities(rows):
        return "entities"
    if fields.find("target") or replies:
        return "examples"
    if is_chat:
        return "conversations"
    _refuse_wrapped(rows)
    return "labels" if fields.find("label") else "text"


def _refuse_wrapped(rows: Sequence[Row]) -> None:
    for key, value in rows[0].items() if len(rows) == 1 and "text" not in lowered(rows[0]) else ():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            raise RowError(f"is one object, with records inside `{key}`. Save that list alone: `jq .{key}`.")
        if isinstance(value, dict) and "0" in value:
            raise RowError("has a field for each column. In pandas, save it with `to_json(orient='records')`.")


def _first_few(rows: Iterator[Entry[Any]]) -> Iterator[Entry[Any]]:
    characters = 0
    for count, entry in enumerate(rows, start=1):
        yield entry
        characters += len(str(entry.raw))
        if count == SENTENCES_FOR_DETECTION or characters > CHARACTERS_FOR_DETECTION:
            return


def _as_fields(row: Any) -> Any:
    match row:
        case BadRow() | dict():
            return row
        case [str(text), dict(annotations)]:  # spaCy's training tuples
            return {"text": text, **annotations}
        case [{"role": _} | {"from": _}, *_]:
            return {"messages": row}
    return BadRow(f"is {str(row)[:60]!r}, not a record with fields such as `text` or `messages`.", str(row))
