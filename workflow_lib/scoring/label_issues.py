"""Ranks the gold labels that are most likely to be wrong, from predictions of models that never trained on them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from workflow_lib.core.records import Record
from workflow_lib.core.tagged_text import Span, TaggedText
from workflow_lib.scoring.entities import EntityPrediction
from workflow_lib.scoring.entity_errors import match_spans
from workflow_lib.tagging.schemes import OUTSIDE_TAG

MISSED_CONFIDENCE = 0.5
"""Stands in for the confidence that there is no entity, which predictions do not record."""

_Words = tuple[str, ...]
_Annotation = frozenset[Span]
"""The entities that overlap some words, counted from the first of those words."""


class LabelIssue(NamedTuple):
    """Describes one gold label that a model disagrees with."""

    record: Record
    text: str
    gold: str
    suggested: str
    score: float
    """From 0 to 1, and higher if the gold label is more likely to be wrong. It is a rank, and no probability."""


def find_entity_issues(pairs: Sequence[EntityPrediction]) -> Iterator[LabelIssue]:
    """Yields each disagreement on an entity.

    Its score is the model's confidence, times the share of the corpus's other occurrences of the same words that are
    annotated as suggested and not as here. Without other occurrences that share is a half.
    """
    disputes = []
    for pair in pairs:
        for kind, gold, predicted in match_spans(pair.gold.content.spans, pair.predicted.spans):
            if kind != "correct":
                sides = list(filter(None, (gold, predicted)))
                extent = Span("", min(span.start for span in sides), max(span.end for span in sides))
                disputes.append((pair, gold, predicted, extent))
    phrases = {_fold_case(pair.gold.content, extent) for pair, *_, extent in disputes}
    annotations = _count_annotations((pair.gold.content for pair in pairs), phrases)
    for (record, prediction, confidences), gold, predicted, extent in disputes:
        text = record.content
        counts = annotations[_fold_case(text, extent)]
        as_here, as_suggested = (counts[_read_annotation(spans, extent)] for spans in (text.spans, prediction.spans))
        agreement = (as_suggested + 0.5) / (as_suggested + as_here)  # `as_here` counts this occurrence too
        confidence = confidences[predicted] if predicted else MISSED_CONFIDENCE
        yield LabelIssue(record, text.text, _describe(text, gold), _describe(text, predicted), confidence * agreement)


def _count_annotations(texts: Iterable[TaggedText], phrases: set[_Words]) -> dict[_Words, Counter[_Annotation]]:
    """Counts how the occurrences of each phrase are annotated."""
    counts, widths = defaultdict[_Words, Counter[_Annotation]](Counter), defaultdict[str, set[int]](set)
    for phrase in phrases:
        widths[phrase[0]].add(len(phrase))
    for text in texts:
        words = _fold_case(text, Span("", 0, len(text.words)))
        for start, word in enumerate(words):
            for end in (start + width for width in widths.get(word, ())):
                if end <= len(words) and (phrase := words[start:end]) in phrases:
                    counts[phrase][_read_annotation(text.spans, Span("", start, end))] += 1
    return counts


def _fold_case(text: TaggedText, extent: Span) -> _Words:
    return tuple(word.casefold() for word in text.words[extent.start : extent.end])


def _read_annotation(spans: Iterable[Span], extent: Span) -> _Annotation:
    inside = filter(extent.overlaps, spans)
    return frozenset(Span(label, start - extent.start, end - extent.start) for label, start, end in inside)


def _describe(text: TaggedText, span: Span | None) -> str:
    return f"{span.label}: {text.span_text(span)}" if span else OUTSIDE_TAG
