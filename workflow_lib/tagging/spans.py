"""Converts between sequences of tags and entity spans, and finds the errors in a sequence of tags."""

from collections.abc import Iterable, Sequence

from workflow_lib.core.tagged_text import Span, TaggedText, sort_spans
from workflow_lib.tagging.schemes import OUTSIDE_TAG, TagScheme, is_tag

START_PREFIXES = frozenset("BSU")
"""The prefixes that always start an entity, in any scheme."""
END_PREFIXES = frozenset("ELSU")
"""The prefixes that always end an entity, in any scheme."""


def describe_invalid_tag(tag: str, scheme: TagScheme | None) -> str | None:
    """Returns a message if `tag` is not a tag of `scheme`, or without a scheme, of any scheme. Otherwise None."""
    if tag == OUTSIDE_TAG or (is_tag(tag) and (scheme is None or tag[0] in scheme.prefixes)):
        return None
    if scheme is None:
        return f"{tag!r} is not a tag, such as B-PER or O."
    forms = ", ".join(f"{prefix}-TYPE" for prefix in sorted(scheme.prefixes))
    return f"{tag!r} is not {'an' if scheme.name[0] == 'I' else 'a'} {scheme.name} tag ({forms} or O)."


def tags_to_spans(tags: Sequence[str]) -> list[Span]:
    """Returns the entities by the conlleval rule, in any scheme: every tag but O belongs to some entity."""
    spans = []
    start, label = 0, ""
    for position, tag in enumerate(tags):
        if label and (tag[2:] != label or tag[0] in START_PREFIXES):
            spans.append(Span(label, start, position))
            label = ""
        if tag != OUTSIDE_TAG:
            if not label:
                start, label = position, tag[2:]
            if tag[0] in END_PREFIXES:
                spans.append(Span(label, start, position + 1))
                label = ""
    if label:
        spans.append(Span(label, start, len(tags)))
    return spans


def is_well_formed(span: Span, tags: Sequence[str], scheme: TagScheme) -> bool:
    """Returns whether the tags within `span` have exactly the prefixes that `scheme` requires."""
    prefixes = [tag[0] for tag in tags[span.start : span.end]]
    if scheme.name == "IOB1" and span.start and tags[span.start - 1][2:] == span.label:
        return prefixes[0] == "B"
    return prefixes == scheme.prefixes_for(len(prefixes))


def find_first_tag_error(tags: Sequence[str], scheme: TagScheme) -> tuple[int, str] | None:
    """Returns the position of the first invalid tag, or else the first misplaced one, and a message. None if valid."""
    for position, tag in enumerate(tags):
        if problem := describe_invalid_tag(tag, scheme):
            return position, problem
    for label, start, end in build_tagged_text([], tags, scheme).ill_formed:
        actual, expected = tags[start:end], spans_to_tags([Span(label, 0, end - start)], end - start, scheme)
        if actual[0][0] not in (scheme.first, scheme.single):
            return start, f"'{actual[0]}' does not open an entity in {scheme.name}, and no {label} is open."
        offset = next((at for at in range(len(actual)) if actual[at] != expected[at]), 0)
        needs = f"needs '{expected[offset]}' here in {scheme.name}, not '{actual[offset]}'"
        return start + offset, f"the {label} that opens at {start} {needs}."
    return None


def build_tagged_text(words: list[str], tags: Sequence[str], scheme: TagScheme) -> TaggedText:
    """Returns the words with all entities that the tags give, and with a list of the ill-formed ones among them."""
    spans = tags_to_spans(tags)
    return TaggedText(words, spans, [span for span in spans if not is_well_formed(span, tags, scheme)])


def remove_overlapping_spans(spans: Iterable[Span]) -> list[Span]:
    """Returns the spans in order, without any span that starts inside an earlier or a longer one."""
    disjoint: list[Span] = []
    for span in sort_spans(spans):
        if not disjoint or span.start >= disjoint[-1].end:
            disjoint.append(span)
    return disjoint


def spans_to_tags(spans: Iterable[Span], length: int, scheme: TagScheme) -> list[str]:
    """Returns `length` tags for spans that do not overlap. A span may reach beyond either end, as in a window."""
    tags = [OUTSIDE_TAG] * length
    for label, start, end in sorted(spans, key=lambda span: span.start):
        prefixes = scheme.prefixes_for(end - start)
        if scheme.name == "IOB1" and start > 0 and tags[start - 1][2:] == label:
            prefixes[0] = "B"
        for position in range(max(start, 0), min(end, length)):
            tags[position] = f"{prefixes[position - start]}-{label}"
    return tags
