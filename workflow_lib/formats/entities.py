"""What the readers of entities share: their settings, and the checks on gold tags and character spans."""

from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from workflow_lib.core.errors import did_you_mean
from workflow_lib.core.findings import Findings
from workflow_lib.core.tagged_text import Span, TaggedText
from workflow_lib.core.words import find_word_offsets
from workflow_lib.formats.base import TextFileSettings
from workflow_lib.tagging.schemes import OUTSIDE_TAG, TAG_PREFIXES, SchemeName, TagScheme, is_tag, normalize_scheme_name
from workflow_lib.tagging.spans import build_tagged_text, describe_invalid_tag

MAX_DETECTION_RECORDS = 5_000


class EntitySettings(TextFileSettings):
    ill_formed: Literal["repair", "fail"] = "repair"
    """For gold such as `I-X` after `O`, or a span that ends in a space: repair it, warn and count, or stop."""


class TagSettings(EntitySettings):
    scheme: Annotated[SchemeName | None, BeforeValidator(normalize_scheme_name)] = None
    """The tag scheme. Detected by default. With `IO`, tags may be bare types such as `PER`."""
    entity_type: Annotated[str, Field(min_length=1)] | None = None
    """For tags that are only `B`, `I` and `O`: the type that they all stand for."""

    def normalize_tag(self, tag: str) -> str:
        """With `scheme: IO` a tag may be a bare type, and with `entity_type` a bare prefix."""
        if self.entity_type and tag in TAG_PREFIXES:
            return f"{tag}-{self.entity_type}"
        return f"I-{tag}" if self.scheme == "IO" and not is_tag(tag) else tag


def _hint_for_tag(tag: str) -> str:
    if tag.lower() in ("tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags"):
        return "If this line is a header, delete it."
    if tag != (bare := tag.strip('"')) and is_tag(bare):
        return "Save the file without quotation marks around its cells."
    if tag in TAG_PREFIXES:
        return "If no tag has a type, name one with `entity_type`."
    if tag.isalpha():
        return "Correct it. If all tags are bare types, set `scheme: IO`."
    return "Correct it, or set `scheme`." if is_tag(tag) else "Correct it, so that the word has one tag."


class Mention(NamedTuple):
    """A span in characters, as a file gives it."""

    span: Span
    place: str
    surface: str | None = None


class AnnotationValidator:
    """Each method gives None after adding an error to the findings."""

    def __init__(self, settings: EntitySettings, findings: Findings) -> None:
        self._settings = settings
        self._findings = findings

    def parse_tags(
        self, words: list[str], tags: Sequence[str], scheme: TagScheme, place: Callable[[int], str]
    ) -> TaggedText | None:
        known = [self.check_tag(tag, scheme, place(number)) for number, tag in enumerate(tags) if tag != OUTSIDE_TAG]
        if not all(known):
            return None
        text = build_tagged_text(words, tags, scheme)
        for label, start, end in text.ill_formed:
            fault = f"'{' '.join(tags[start:end])}' is not a whole {scheme.name} entity"
            self.report_ill_formed(place(start), fault, f"Read as one {label}")
        return text

    def parse_char_spans(self, text: str, mentions: Iterable[Mention]) -> TaggedText | None:
        edges = {edge for word in find_word_offsets(text) for edge in word}
        spans: list[Span | None] = []
        for mention in mentions:
            span = self._check_and_trim_span(text, mention)
            if span and span in spans:
                self.report_ill_formed(
                    mention.place, f"the {span.label} '{text[span.start : span.end]}' is given twice", "Read once"
                )
                continue
            if span and not {span.start, span.end} <= edges:
                message = (
                    f"the {span.label} '{text[span.start : span.end]}' starts or ends inside a word, which is split "
                    "there. If many do, check that offsets count characters and that the end is exclusive."
                )
                self._findings.warn("entity inside a word", mention.place, message)
            spans.append(span)
        return None if None in spans else TaggedText.from_raw_text(text, filter(None, spans))

    def check_tag(self, tag: str, scheme: TagScheme, place: str) -> bool:
        if problem := describe_invalid_tag(tag, scheme):
            self._findings.error("unknown tag", place, f"{problem} {_hint_for_tag(tag)}")
            return False
        return tag == OUTSIDE_TAG or self.check_label(tag[2:], place)

    def check_label(self, label: str, place: str) -> bool:
        labels = self._settings.labels
        if label == OUTSIDE_TAG:
            self._findings.error("unknown tag", place, "has an entity of the type O, which means none. Remove it.")
            return False
        if labels is not None and label not in labels:
            message = (
                f"'{label}' is not among the dataset's `labels` (or its labels.txt). {did_you_mean(label, labels)}"
            )
            self._findings.error("unknown tag", place, message)
        return labels is None or label in labels

    def report_ill_formed(self, place: str, fault: str, repair: str) -> None:
        if self._settings.ill_formed == "fail":
            self._findings.error("ill-formed entity", place, f"{fault}. Correct it, or set `ill_formed: repair`.")
        else:
            self._findings.warn("ill-formed entity", place, f"{fault}. {repair}.")

    def _check_and_trim_span(self, text: str, mention: Mention) -> Span | None:
        (label, start, end), place, surface = mention
        covered, fault = text[max(start, 0) : end], None
        if not 0 <= start < end <= len(text):
            fault = f"is empty, or lies outside the text's {len(text)} characters"
        elif surface is not None and covered.split() != surface.split():
            fault = f"covers '{covered}', not '{surface}'"
        elif not covered.strip():
            fault = "covers only white space"
        if fault:
            self._findings.error(
                "bad offsets", place, f"the {label} from {start} to {end} {fault}. Correct its offsets."
            )
            return None
        if covered != covered.strip():
            self.report_ill_formed(place, f"the {label} {covered!r} starts or ends with white space", "Read without it")
        start += len(covered) - len(covered.lstrip())
        return Span(label, start, start + len(covered.strip())) if self.check_label(label, place) else None
