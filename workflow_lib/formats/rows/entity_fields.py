"""Which fields of a row hold its text and its entities, and the many ways in which tools write a span."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from workflow_lib.core.errors import did_you_mean
from workflow_lib.core.tagged_text import Span
from workflow_lib.formats.rows import FieldNames
from workflow_lib.formats.rows.schema import Row, RowError, lowercase_keys

_ENTITY_FIELD_ALIASES = {
    "words": ("tokens", "words"),
    "tags": ("ner_tags", "tags", "labels", "label", "ner", "ner_labels", "predictions", "predicted", "pred_tags"),
    "text": ("text", "sentence", "data", "content"),
    "spans": ("spans", "entities", "ents", "label", "labels"),
    "document": ("document", "document_id", "doc_id", "docid", "doc_key", "id"),
}
_SPAN_FORMATS_HINT = '[start, end, "TYPE"] or {"start": 0, "end": 3, "label": "TYPE"}'


class RawSpan(NamedTuple):
    span: Span
    surface: str | None = None
    well_formed: bool = True


@dataclass(frozen=True)
class EntityFields:
    """The keys that a file uses. With `words`, spans count words; otherwise they count the characters of `text`."""

    words: str | None = None
    text: str | None = None
    tags: str | None = None
    spans: str | None = None
    document: str | None = None

    def __str__(self) -> str:
        unit = "word" if self.words else "character"
        entities = f"tags in `{self.tags}`" if self.tags else f"{unit} spans in `{self.spans}`"
        documents = f", documents by `{self.document}`" if self.document else ""
        return f"{entities}, {'words' if self.words else 'text'} in `{self.words or self.text}`{documents}"


def has_entity_fields(rows: Sequence[Row]) -> bool:
    """Whether some row has a list of words, or spans, under a usual name. Lists of class labels are neither."""
    return any(
        _matches_role("words", value)
        if name in _ENTITY_FIELD_ALIASES["words"]
        else value == [] or _matches_role("spans", value)
        for row in rows
        for name, value in lowercase_keys(row).items()
        if name in (*_ENTITY_FIELD_ALIASES["words"], *_ENTITY_FIELD_ALIASES["spans"])
    )


def detect_entity_fields(rows: Sequence[Row], configured: FieldNames) -> EntityFields:
    keys = list(dict.fromkeys(key for row in rows for key in row))

    def find(role: str) -> list[str]:
        """The keys that may have this role, those that hold something first."""
        if name := getattr(configured, role):
            if name not in keys:
                raise RowError(f"has no field `{name}`, which `fields.{role}` names. {did_you_mean(name, keys)}")
            return [name]
        named = [key for usual in _ENTITY_FIELD_ALIASES[role] for key in keys if key.strip().lower() == usual]
        fitting = [key for key in named if any(_matches_role(role, row.get(key)) for row in rows)]
        return fitting or [key for key in named if role == "spans" and not any(row.get(key) for row in rows)][:1]

    def only(role: str) -> str | None:
        if len(found := find(role)) > 1:
            raise RowError(
                f"has {role} in both `{found[0]}` and `{found[1]}`. Choose one with `fields: {{{role}: ...}}`."
            )
        return next(iter(found), None)

    words, document = only("words"), next(iter(find("document")), None)
    if words and not configured.document and (document or "").lower() == "id":
        document = None  # it numbers sentences, where doccano's numbers documents
    if words and not configured.spans and (tags := only("tags")):
        return EntityFields(words=words, tags=tags, document=document)
    text, spans = None if configured.words else only("text"), only("spans")
    if words and text and spans and not configured.text:
        raise RowError(
            f"has both `{words}` and `{text}`, so `{spans}` could count words or characters. "
            f"Say which with `fields: {{words: {words}}}` or `fields: {{text: {text}}}`."
        )
    if not spans or not (words or text):
        raise RowError(
            f"has the fields {', '.join(keys) or '(none)'}, and none of them is known to hold "
            f"{'entities' if words or text else 'text'}. Name them with `fields`: words and tags, or text and spans."
        )
    return EntityFields(words=None if text else words, text=text, spans=spans, document=document)


def _matches_role(role: str, value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    match role:
        case "words":
            return isinstance(first, str)
        case "tags":
            return isinstance(first, str | int)
        case "spans":
            return isinstance(first, list | dict) or (isinstance(value, dict) and bool(value))
        case _:
            return isinstance(value, str | int)


def parse_spans(value: Any) -> Iterator[RawSpan]:
    if isinstance(value, list):
        yield from map(_parse_span, value)
    elif isinstance(value, dict) and all(isinstance(mentions, dict) for mentions in value.values()):
        yield from _parse_cluener_spans(value)
    elif value is not None:
        raise RowError(f"has the entities {str(value)[:80]}. Give a list, each {_SPAN_FORMATS_HINT}.")


def _parse_span(item: Any) -> RawSpan:
    """doccano, spaCy, Prodigy, Label Studio, and Shardline's own predictions."""
    match item:
        case [start, end, str(name)] | [str(name), start, end] if not isinstance(end, str):
            return RawSpan(_build_span(name, start, end, item))
        case dict():
            fields = {key.lower(): value for key, value in item.items() if value is not None}
            label, start, end, surface = (
                next((fields[name] for name in names if name in fields), None)
                for names in (
                    ("label", "type", "labels", "entity", "entity_group"),
                    ("start", "start_offset", "start_char"),
                    ("end", "end_offset", "end_char"),
                    ("text",),
                )
            )
            label = label[0] if isinstance(label, list) and len(label) == 1 else label
            shown = surface if isinstance(surface, str) else None
            return RawSpan(_build_span(label, start, end, item), shown, fields.get("well_formed") is not False)
    raise RowError(f"has the entity {str(item)[:80]}. Write it as {_SPAN_FORMATS_HINT}.")


def _parse_cluener_spans(by_label: dict[str, dict[str, Any]]) -> Iterator[RawSpan]:
    """`{type: {text: [[first, last]]}}`, the one form whose end is inclusive."""
    for label, mentions in by_label.items():
        for surface, extents in mentions.items():
            for extent in extents if isinstance(extents, list) else [extents]:
                first, last = extent if isinstance(extent, list) and len(extent) == 2 else (None, None)
                span = _build_span(label, first, last, {label: {surface: extents}})
                yield RawSpan(span._replace(end=span.end + 1), surface)


def _build_span(label: Any, start: Any, end: Any, item: Any) -> Span:
    is_whole = all(type(edge) is int or (isinstance(edge, float) and edge.is_integer()) for edge in (start, end))
    if not is_whole or not isinstance(label, str) or not label.strip():
        raise RowError(f"has the entity {str(item)[:80]}, which needs a type's name and two whole numbers.")
    return Span(label.strip(), int(start), int(end))
