"""Analyzes entity errors: their kinds, the types that are confused, and the scores on entities unseen in training."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from workflow_lib.core.tagged_text import Span, TaggedText, sort_spans
from workflow_lib.scoring.entities import EntityPrediction
from workflow_lib.scoring.label_counts import LabelCounts

ERROR_KINDS = ("wrong type", "wrong boundary", "missed", "spurious")
"""The kinds of error: an overlapping prediction of another type, an overlapping one of the right type, a gold entity
with no prediction, and a prediction with no gold entity.
"""
NO_ENTITY = ""
"""The label in the confusion matrix for the side that has no entity."""
EXAMPLES_PER_KIND = 250
"""The most groups of errors that are quoted for each kind. A group is the errors with the same texts and types."""
MAX_OTHER_LOCATIONS = 5
"""How many more of a group's errors are located, besides the one that is quoted."""
CONTEXT_CHARACTERS = 90
"""How many characters of the sentence an example quotes on each side of its entities."""

_MATCH_RULES: list[tuple[str, Callable[[Span, Span], bool]]] = [
    ("correct", lambda gold, pred: gold == pred),
    ("wrong type", lambda gold, pred: gold[1:] == pred[1:]),
    ("wrong boundary", lambda gold, pred: gold.label == pred.label and gold.overlaps(pred)),
    ("wrong type", Span.overlaps),
]
"""The rules that pair a gold span with a predicted one, the closest match first."""


class SpanMatch(NamedTuple):
    """Holds a gold span and its predicted span. One of them is None if the entity was missed or is spurious."""

    kind: str
    """Either "correct" or one of `ERROR_KINDS`."""
    gold: Span | None
    predicted: Span | None


def match_spans(gold: Iterable[Span], predicted: Iterable[Span]) -> Iterator[SpanMatch]:
    """Pairs one sentence's gold and predicted spans, each at most once, and then yields the unpaired spans."""
    gold_left, predicted_left = sort_spans(set(gold)), sort_spans(set(predicted))
    for kind, is_match in _MATCH_RULES:
        for span in list(gold_left):
            if partner := next((other for other in predicted_left if is_match(span, other)), None):
                gold_left.remove(span)
                predicted_left.remove(partner)
                yield SpanMatch(kind, span, partner)
    yield from (SpanMatch("missed", span, None) for span in gold_left)
    yield from (SpanMatch("spurious", None, span) for span in predicted_left)


def analyze_entity_errors(pairs: Iterable[EntityPrediction], train_texts: Iterable[TaggedText]) -> dict[str, Any]:
    """Returns the count of each kind of match, the confusion matrix of types, and examples of each kind of error.

    `novelty` scores the entities whose text is an entity in `train_texts` (`seen`) apart from the others (`unseen`).
    It is empty if `train_texts` has no entity. `confusion` is keyed by the gold type, and then by the predicted type.
    """
    known = {_normalized_mention(text, span) for text in train_texts for span in text.spans}
    kinds, confusion = Counter(dict.fromkeys(("correct", *ERROR_KINDS), 0)), Counter[tuple[str, str]]()
    groups: dict[str, dict[object, dict[str, Any]]] = {kind: {} for kind in ERROR_KINDS}
    novelty = {"seen": LabelCounts(), "unseen": LabelCounts()}
    for record, prediction, confidences in pairs:
        text = record.content
        for match in match_spans(text.spans, prediction.spans):
            kind, gold, predicted = match
            kinds[kind] += 1
            confusion[gold.label if gold else NO_ENTITY, predicted.label if predicted else NO_ENTITY] += 1
            if kind in groups:
                key = tuple(span and (span.label, _normalized_mention(text, span)) for span in (gold, predicted))
                if group := groups[kind].get(key):
                    group["others"] = [*group["others"], [record.file_index, record.line]][:MAX_OTHER_LOCATIONS]
                else:
                    place = {"kind": kind, "file": record.file_index, "line": record.line, "others": []}
                    group = groups[kind][key] = {**place, **_excerpts(text, match), "count": 0, "confidence": 0.0}
                group["count"] += 1
                if predicted and predicted in confidences:  # a running mean
                    group["confidence"] += (confidences[predicted] - group["confidence"]) / group["count"]
        all_spans = {*text.spans, *prediction.spans}
        seen = {span for span in all_spans if _normalized_mention(text, span) in known}
        for name, spans in (("seen", seen), ("unseen", all_spans - seen)):
            gold_spans, predicted_spans = spans & set(text.spans), spans & set(prediction.spans)
            novelty[name].add(gold_spans, predicted_spans, gold_spans & predicted_spans)
    rank = itemgetter("count", "confidence")
    labels = [*sorted({label for cell in confusion for label in cell} - {NO_ENTITY}), NO_ENTITY]
    return {
        "kinds": dict(kinds),
        "confusion": {gold: {predicted: confusion[gold, predicted] for predicted in labels} for gold in labels},
        "novelty": {name: counts.micro_average() for name, counts in novelty.items()} if known else {},
        "examples": {kind: heapq.nlargest(EXAMPLES_PER_KIND, found.values(), rank) for kind, found in groups.items()},
    }


def _normalized_mention(text: TaggedText, span: Span) -> str:
    """Returns an entity's text without its case and its division into words."""
    return "".join(text.words[span.start : span.end]).casefold()


def _excerpts(text: TaggedText, match: SpanMatch) -> dict[str, Any]:
    """Quotes the same part of the sentence for the gold and the predicted span, split at that span's boundaries."""
    sides = {"gold": match.gold, "predicted": match.predicted}
    marked = {side: text.to_char_span(span) for side, span in sides.items() if span}
    first = max(0, min(span.start for span in marked.values()) - CONTEXT_CHARACTERS)
    last = max(span.end for span in marked.values()) + CONTEXT_CHARACTERS
    return {
        side: {
            "before": ("…" if first else "") + text.text[first:start],
            "text": text.text[start:end],
            "after": text.text[end:last] + ("…" if last < len(text.text) else ""),
            "label": label,
        }
        for side, (label, start, end) in marked.items()
    }
