"""Error analysis for entities: what kind each mistake is, which types are confused, and what was new."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from workflow_lib.core.tagged_text import Span, TaggedText, sort_spans
from workflow_lib.scoring.entities import EntityPrediction
from workflow_lib.scoring.label_counts import LabelCounts

ERROR_KINDS = ("wrong type", "wrong boundary", "missed", "spurious")
NO_ENTITY = ""
"""In the confusion matrix: no entity on that side."""
EXAMPLES_PER_KIND = 25
CONTEXT_CHARACTERS = 90

_MATCH_RULES: list[tuple[str, Callable[[Span, Span], bool]]] = [
    ("correct", lambda gold, found: gold == found),
    ("wrong type", lambda gold, found: gold[1:] == found[1:]),
    ("wrong boundary", lambda gold, found: gold.label == found.label and gold.overlaps(found)),
    ("wrong type", Span.overlaps),
]
"""Closest first. Each span is paired once."""


class SpanMatch(NamedTuple):
    kind: str
    gold: Span | None
    predicted: Span | None


def match_spans(gold: Iterable[Span], predicted: Iterable[Span]) -> Iterator[SpanMatch]:
    expected, found = sort_spans(set(gold)), sort_spans(set(predicted))
    for kind, belong_together in _MATCH_RULES:
        for span in list(expected):
            if partner := next((other for other in found if belong_together(span, other)), None):
                expected.remove(span)
                found.remove(partner)
                yield SpanMatch(kind, span, partner)
    yield from (SpanMatch("missed", span, None) for span in expected)
    yield from (SpanMatch("spurious", None, span) for span in found)


def analyze_entity_errors(pairs: Iterable[EntityPrediction], train_texts: Iterable[TaggedText]) -> dict[str, Any]:
    known = {_normalized_mention(text, span) for text in train_texts for span in text.spans}
    kinds, confusion = Counter(dict.fromkeys(("correct", *ERROR_KINDS), 0)), Counter[tuple[str, str]]()
    examples: dict[str, list[dict[str, Any]]] = {kind: [] for kind in ERROR_KINDS}
    novelty = {"seen": LabelCounts(), "unseen": LabelCounts()}
    for record, prediction in pairs:
        text = record.content
        for outcome in match_spans(text.spans, prediction.spans):
            kind, gold, predicted = outcome
            kinds[kind] += 1
            confusion[gold.label if gold else NO_ENTITY, predicted.label if predicted else NO_ENTITY] += 1
            if kind in examples and len(examples[kind]) < EXAMPLES_PER_KIND:
                examples[kind].append({"file": record.file_index, "line": record.line, **_excerpts(text, outcome)})
        for name, tally in novelty.items():
            expected, found = (
                {span for span in spans if (_normalized_mention(text, span) in known) == (name == "seen")}
                for spans in (text.spans, prediction.spans)
            )
            tally.add(expected, found, expected & found)
    labels = [*sorted({label for cell in confusion for label in cell} - {NO_ENTITY}), NO_ENTITY]
    return {
        "kinds": dict(kinds),
        "confusion": {gold: {predicted: confusion[gold, predicted] for predicted in labels} for gold in labels},
        "novelty": {name: tally.micro_average() for name, tally in novelty.items()} if known else {},
        "examples": examples,
    }


def _normalized_mention(text: TaggedText, span: Span) -> str:
    """Whatever its type, case or division into words."""
    return "".join(text.words[span.start : span.end]).casefold()


def _excerpts(text: TaggedText, outcome: SpanMatch) -> dict[str, Any]:
    """The same stretch of the sentence for each side that has a span, cut into before, inside and after it."""
    sides = {"gold": outcome.gold, "predicted": outcome.predicted}
    marked = {side: text.to_char_span(span) for side, span in sides.items() if span}
    first = max(0, min(span.start for span in marked.values()) - CONTEXT_CHARACTERS)
    last = max(span.end for span in marked.values()) + CONTEXT_CHARACTERS
    return {
        side: {
            "before": "…" * (first > 0) + text.text[first:start],
            "text": text.text[start:end],
            "after": text.text[end:last] + "…" * (last < len(text.text)),
            "label": label,
        }
        for side, (label, start, end) in marked.items()
    }
