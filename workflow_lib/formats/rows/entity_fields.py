"""Detects which fields of a row hold its text and its entities, and parses spans as annotation tools write them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from workflow_lib.core.errors import did_you_mean
from workflow_lib.core.tagged_text import Span
from workflow_lib.formats.rows import FieldNames
from workflow_lib.formats.rows.schema import FIELD_ALIASES, Row, RowError, as_list, get_first, is_blank, lowercase_keys

ALIASES = {
    "words": ("tokens", "words"),
    "tags": (
        *("ner_tags", "tags", "labels", "label", "ner", "ner_labels", "tag", "ner_tag", "ner tags", "word_labels"),
        *("predictions", "predicted", "pred_tags"),
    ),
    "text": ("text", "sentence", "data", "content"),
    "spans": ("spans", "entities", "ents", "label", "labels"),
    "document": ("document", "document_id", "doc_id", "docid", "doc_key", "id"),
}
"""The usual field names for each role in a row of entities."""
_SPAN_FORMATS_HINT = '[start, end, "TYPE"] or {"start": 0, "end": 3, "label": "TYPE"}'


class RawSpan(NamedTuple):
    """A span as a row gives it, before it is checked against the text."""

    span: Span
    surface: str | None = None
    """The text that the row says the span covers."""
    well_formed: bool = True
    """False for a predicted span whose tags broke their scheme."""


class EntityFields(NamedTuple):
    """The names of the fields that one file uses. Spans count words if `words` is set, or else characters of `text`.

    Either `words` (a list) or `text` (a string) is set, and either `tags` (one for each word) or `spans`. `document` is
    the field with the document's id, if there is one.
    """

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
    """Returns whether a row has a list of words or spans under a usual name.

    An empty list counts as spans, unless the rows have classes.
    """
    fields = [field for row in rows for field in lowercase_keys(row).items()]
    if any(
        name in ALIASES[role] and _matches_role(role, value) for name, value in fields for role in ("words", "spans")
    ):
        return True
    has_classes = any(name in FIELD_ALIASES["label"] and not is_blank(value) for name, value in fields)
    return not has_classes and any(name in ALIASES["spans"] and value == [] for name, value in fields)


def detect_entity_fields(rows: Sequence[Row], configured: FieldNames) -> EntityFields:
    """Returns the fields that hold the text and entities of `rows`. Raises `RowError` if missing or ambiguous."""
    keys = list(dict.fromkeys(key for row in rows for key in row))

    def find_all(role: str) -> list[str]:
        """Returns the configured key, or the usual keys whose values fit the role. Spans may be empty in all rows."""
        if name := getattr(configured, role):
            matches = [name] if name in keys else [key for key in keys if key.strip().lower() == name.strip().lower()]
            if not matches:
                raise RowError(f"has no field `{name}`, which `fields.{role}` names. {did_you_mean(name, keys)}")
            return matches
        named = [key for alias in ALIASES[role] for key in keys if key.strip().lower() == alias]
        matches = [key for key in named if any(_matches_role(role, row.get(key)) for row in rows)]
        return matches or [key for key in named if role == "spans" and not any(row.get(key) for row in rows)][:1]

    def find_one(role: str) -> str | None:
        names = find_all(role)
        if len(names) > 1:
            raise RowError(f"has {role} in both `{names[0]}` and `{names[1]}`. Choose with `fields: {{{role}: ...}}`.")
        return next(iter(names), None)

    words, document = find_one("words"), next(iter(find_all("document")), None)
    if words and not configured.document and (document or "").lower() == "id":
        document = None  # next to words, `id` numbers sentences; only doccano's `id` numbers documents
    if words and not configured.spans and (tags := find_one("tags")):
        return EntityFields(words=words, tags=tags, document=document)
    text, spans = None if configured.words else find_one("text"), find_one("spans")
    if words and text and spans and not configured.text:
        hint = f"Say which with `fields: {{words: {words}}}` or `fields: {{text: {text}}}`."
        raise RowError(f"has both `{words}` and `{text}`, so `{spans}` could count words or characters. {hint}")
    if not spans or not (words or text):
        missing = "entities" if words or text else "text"
        message = f"has the fields {', '.join(keys) or '(none)'}, and none of them is known to hold {missing}."
        raise RowError(f"{message} Set `fields`: words and tags, or text and spans. For other records, set `holds`.")
    return EntityFields(words=None if text else words, text=text, spans=spans, document=document)


def _matches_role(role: str, value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    if role == "words":
        return isinstance(first, str)
    if role == "spans":
        return isinstance(first, list | dict) or (isinstance(value, dict) and bool(value))
    return isinstance(first if role == "tags" else value, str | int)


def parse_spans(value: Any) -> Iterator[RawSpan]:
    """Yields the spans in a field that holds a list of spans, CLUENER's nested dict, or None. Raises `RowError`."""
    if isinstance(value, list):
        yield from (_parse_span(item) for item in value if not is_unaccepted(item))
    elif isinstance(value, dict) and all(isinstance(mentions, dict) for mentions in value.values()):
        yield from _parse_cluener_spans(value)
    elif value is not None:
        raise RowError(f"has the entities {str(value)[:80]}. Give a list, each {_SPAN_FORMATS_HINT}.")


def is_unaccepted(item: Any) -> bool:
    """Returns whether Prodigy's annotator rejected or ignored this record or span."""
    return isinstance(item, dict) and item.get("answer") in ("reject", "ignore")


def _parse_span(item: Any) -> RawSpan:
    """Parses a span from doccano, spaCy, Prodigy, Label Studio or Shardline's predictions."""
    match item:
        case [start, end, str(name)] if _as_offset(start) is not None:
            return RawSpan(_build_span(name, start, end, item))
        case [str(name), start, end]:
            return RawSpan(_build_span(name, start, end, item))
        case dict():
            fields = {key.lower(): value for key, value in item.items() if value is not None}
            label = get_first(fields, "label", "type", "labels", "entity", "entity_group")
            label = label[0] if isinstance(label, list) and len(label) == 1 else label
            start, end = (get_first(fields, edge, f"{edge}_offset", f"{edge}_char") for edge in ("start", "end"))
            surface = fields["text"] if isinstance(fields.get("text"), str) else None
            return RawSpan(_build_span(label, start, end, item), surface, fields.get("well_formed") is not False)
    raise RowError(f"has the entity {str(item)[:80]}. Write it as {_SPAN_FORMATS_HINT}.")


def _parse_cluener_spans(by_label: dict[str, dict[str, Any]]) -> Iterator[RawSpan]:
    """Parses `{type: {text: [[first, last]]}}`, the only form whose end is inclusive."""
    for label, mentions in by_label.items():
        for surface, extents in mentions.items():
            for extent in as_list(extents):
                first, last = extent if isinstance(extent, list) and len(extent) == 2 else (None, None)
                span = _build_span(label, first, last, {label: {surface: extents}})
                yield RawSpan(span._replace(end=span.end + 1), surface)


def _build_span(label: Any, start: Any, end: Any, item: Any) -> Span:
    first, last = _as_offset(start), _as_offset(end)
    if first is None or last is None or not isinstance(label, str) or not label.strip():
        raise RowError(f"has the entity {str(item)[:80]}, which needs a type's name and two whole numbers.")
    return Span(label.strip(), first, last)


def _as_offset(value: Any) -> int | None:
    """Takes a whole number, also as text: NumPy and Arrow turn `[0, 3, "PER"]` into three strings."""
    is_whole = type(value) is int or (isinstance(value, float) and value.is_integer())
    return int(value) if is_whole or (isinstance(value, str) and value.isdecimal() and len(value) < 10) else None
