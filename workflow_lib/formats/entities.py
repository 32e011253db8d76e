"""The settings and annotation checks that all readers of named entities share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from workflow_lib.core.errors import did_you_mean
from workflow_lib.core.findings import Findings
from workflow_lib.core.tagged_text import UNKNOWN_LABEL, Span, TaggedText
from workflow_lib.core.words import find_word_offsets
from workflow_lib.formats.base import TextFileSettings
from workflow_lib.formats.offsets import Mention, OffsetUnit, depends_on_unit, infer_unit, mentions_from_utf16
from workflow_lib.tagging.label_maps import LabelMapSetting
from workflow_lib.tagging.schemes import OUTSIDE_TAG, TAG_PREFIXES, SchemeName, TagScheme, is_tag, normalize_scheme_name
from workflow_lib.tagging.spans import build_tagged_text, describe_invalid_tag

MAX_DETECTION_RECORDS = 5_000
"""How many of a file's first records are used to detect its columns, fields and tag scheme."""


class EntitySettings(TextFileSettings):
    """The base class of formats that can hold named entities."""

    ill_formed: Literal["repair", "fail"] = "repair"
    """What to do with an annotation such as `I-X` after `O`, or a span that ends in a space. `repair` also warns."""
    label_map: LabelMapSetting = Field(default_factory=dict)
    """Renames entity types as they are read: `{PER: person}`. `null` drops a type, and `"?"` marks its words unknown.
    `labels` has the names that the files use."""


class SpanSettings(EntitySettings):
    """The base class of formats that can give entities by their offsets in running text."""

    offsets: OffsetUnit | None = None
    """What offsets count: `characters`, as in Python, or `utf16` units, as in JavaScript, where an emoji counts twice.
    By default the entities show which."""


class TagSettings(EntitySettings):
    """The base class of formats that can give entities as one tag per word."""

    scheme: Annotated[SchemeName | None, BeforeValidator(normalize_scheme_name)] = None
    """The tag scheme, which is detected by default. With `IO`, tags may be bare types such as `PER`."""
    entity_type: Annotated[str, Field(min_length=1)] | None = None
    """The type of every entity, for files whose tags are only `B`, `I` and `O`."""

    def normalize_tag(self, tag: str) -> str:
        """Returns a tag as `PREFIX-TYPE`, adding `entity_type` to a bare prefix, or `I-` to a bare type under IO."""
        if self.entity_type and tag in TAG_PREFIXES:
            return f"{tag}-{self.entity_type}"
        return f"I-{tag}" if self.scheme == "IO" and not is_tag(tag) else tag


def name_mapped_count(label: str) -> str:
    """Returns the key in `Reader.counts` for the entities of a type that `label_map` names."""
    return f"mapped {label} entity"


def _hint_for_tag(tag: str) -> str:
    """Returns the likeliest fix for an invalid tag."""
    if tag.lower() in ("tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags"):
        return "If this line is a header, delete it."
    if tag != tag.strip('"') and is_tag(tag.strip('"')):
        return "Save the file without quotation marks around its cells."
    if tag in TAG_PREFIXES:
        return "If no tag has a type, name one with `entity_type`."
    if tag.isalpha():
        return "Correct it. If all tags are bare types, set `scheme: IO`."
    return "Correct it, or set `scheme`." if is_tag(tag) else "Correct it, so that the word has one tag."


class AnnotationValidator:
    """Checks one record's entity annotations and builds its `TaggedText`. Problems are added to `findings`."""

    def __init__(self, settings: EntitySettings, findings: Findings) -> None:
        self._settings, self._findings = settings, findings

    def parse_tags(
        self, words: list[str], tags: Sequence[str], scheme: TagScheme, place: Callable[[int], str]
    ) -> TaggedText | None:
        """Returns the words with their entities, or None if a tag is invalid. `place` locates a word by its index."""
        unknown = [Span(tag, index, index + 1) for index, tag in enumerate(tags) if tag == UNKNOWN_LABEL]
        tags = [OUTSIDE_TAG if tag == UNKNOWN_LABEL else tag for tag in tags] if unknown else tags
        valid = [self._check_tag(tag, scheme, place(index)) for index, tag in enumerate(tags) if tag != OUTSIDE_TAG]
        if not all(valid):
            return None
        for index in [index for index, word in enumerate(words) if not word.strip()]:
            self._findings.warn("word with no text", place(index), "has a tag but no word. It is read as a space.")
        text = build_tagged_text([word or " " for word in words], tags, scheme)
        for label, start, end in text.ill_formed:
            problem = f"'{' '.join(tags[start:end])}' is not a whole {scheme.name} entity"
            self.report_ill_formed(place(start), problem, f"Read as one {label}")
        return replace(text, unknown=unknown) if unknown else text

    def parse_offsets(
        self, text: str, mentions: Sequence[Mention], unit: OffsetUnit | None, file_unit: OffsetUnit | None = None
    ) -> TaggedText | None:
        """Does `parse_char_spans` for offsets in `unit`. Without one, the record or `file_unit` decides."""
        if not depends_on_unit(text, mentions):
            return self.parse_char_spans(text, mentions)
        if not (unit := unit or infer_unit(text, mentions, file_unit)):
            cause = "has an entity after an emoji or the like, which tools in a browser count twice, in UTF-16 units"
            fix = "The file does not show how it counts. Set `offsets` to `characters` or `utf16`."
            self._findings.error("bad offsets", mentions[0].place, f"{cause}. {fix}")
            return None
        return self.parse_char_spans(text, mentions_from_utf16(text, mentions) if unit == "utf16" else mentions)

    def parse_char_spans(self, text: str, mentions: Iterable[Mention]) -> TaggedText | None:
        """Returns running text as words with their entities, or None if a mention is invalid."""
        word_edges = {edge for word in find_word_offsets(text) for edge in word}
        spans: list[Span | None] = []
        for mention in mentions:
            if span := self._check_and_trim_span(text, mention):
                entity = f"the {span.label} '{text[span.start : span.end]}'"
                if span in spans:
                    self.report_ill_formed(mention.place, f"{entity} is given twice", "Read once")
                    continue
                if not {span.start, span.end} <= word_edges:
                    hint = "If many do, check that offsets count characters and that the end is exclusive."
                    message = f"{entity} starts or ends inside a word, which is split there. {hint}"
                    self._findings.warn("entity inside a word", mention.place, message)
            spans.append(span)
        return None if None in spans else TaggedText.from_raw_text(text, filter(None, spans))

    def check_label(self, label: str, place: str) -> bool:
        """Returns whether an entity type is allowed, and adds an error if it is `O` or is not among `labels`."""
        labels = self._settings.labels
        if label == OUTSIDE_TAG:
            message = "has an entity of the type O, which means none. Remove the entity."
        elif labels is not None and label not in (*labels, UNKNOWN_LABEL):
            message = f"'{label}' is not among the dataset's `labels` (or its labels.txt). "
            message += did_you_mean(label, labels)
        else:
            return True
        self._findings.error("unknown tag", place, message)
        return False

    def report_ill_formed(self, place: str, problem: str, repair: str) -> None:
        """Adds a warning that says how the entity was repaired, or an error under `ill_formed: fail`.

        `problem` says what is wrong at `place`, and `repair` how the caller has read it. Nothing is repaired here.
        """
        if self._settings.ill_formed == "fail":
            self._findings.error("ill-formed entity", place, f"{problem}. Correct it, or set `ill_formed: repair`.")
        else:
            self._findings.warn("ill-formed entity", place, f"{problem}. {repair}.")

    def _check_tag(self, tag: str, scheme: TagScheme, place: str) -> bool:
        """Returns whether a tag other than `O` is valid, and adds an error if not."""
        if problem := describe_invalid_tag(tag, scheme):
            self._findings.error("unknown tag", place, f"{problem} {_hint_for_tag(tag)}")
        return not problem and self.check_label(tag[2:], place)

    def _check_and_trim_span(self, text: str, mention: Mention) -> Span | None:
        """Returns the span without white space at its ends, or None after adding an error."""
        (label, start, end), place, surface = mention
        covered, problem = text[max(start, 0) : end], None
        if not 0 <= start < end <= len(text):
            problem = f"is empty, or lies outside the text's {len(text)} characters"
        elif surface is not None and covered.split() != surface.split():
            problem = f"covers '{covered}', not '{surface}'"
        elif not covered.strip():
            problem = "covers only white space"
        if problem:
            message = f"the {label} from {start} to {end} {problem}. Correct its offsets."
            self._findings.error("bad offsets", place, message)
            return None
        if covered != covered.strip():
            self.report_ill_formed(place, f"the {label} {covered!r} starts or ends with white space", "Read without it")
        start += len(covered) - len(covered.lstrip())
        return Span(label, start, start + len(covered.strip())) if self.check_label(label, place) else None
