"""From tags to spans and back."""

from collections.abc import Iterable, Sequence

from workflow_lib.core.records import Span, TaggedText
from workflow_lib.tagging.schemes import OUTSIDE, Scheme

_OPENERS = frozenset("BSU")
_CLOSERS = frozenset("ELSU")


def lenient_spans(tags: Sequence[str]) -> list[Span]:
    """The conlleval rule, for any scheme: every tag but O belongs to some entity."""
    spans = []
    start, label = 0, ""
    for position, tag in enumerate(tags):
        if label and (tag[2:] != label or tag[0] in _OPENERS):
            spans.append(Span(label, start, position))
            label = ""
        if tag != OUTSIDE:
            if not label:
                start, label = position, tag[2:]
            if tag[0] in _CLOSERS:
                spans.append(Span(label, start, position + 1))
                label = ""
    if label:
        spans.append(Span(label, start, len(tags)))
    return spans


def is_well_formed(span: Span, tags: Sequence[str], scheme: Scheme) -> bool:
    prefixes = [tag[0] for tag in tags[span.start : span.end]]
    if scheme.name == "IOB1" and span.start and tags[span.start - 1][2:] == span.label:
        return prefixes[0] == "B"
    return prefixes == scheme.prefixes_for(len(prefixes))


def tagged_text(words: list[str], tags: Sequence[str], scheme: Scheme) -> TaggedText:
    spans = lenient_spans(tags)
    return TaggedText(words, spans, [span for span in spans if not is_well_formed(span, tags, scheme)])


def spans_to_tags(spans: Iterable[Span], length: int, scheme: Scheme) -> list[str]:
    tags = [OUTSIDE] * length
    for label, start, end in sorted(spans, key=lambda span: span.start):
        prefixes = scheme.prefixes_for(end - start)
        if scheme.name == "IOB1" and start and tags[start - 1][2:] == label:
            prefixes[0] = "B"
        tags[start:end] = [f"{prefix}-{label}" for prefix in prefixes]
    return tags
