"""Entity-level scores. An entity counts when type, start and end all match, or for `overlap`, when it touches."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.core.tagged_text import Span, TaggedText
from workflow_lib.scoring.label_counts import LabelCounts
from workflow_lib.scoring.resampling import (
    CONFIDENCE_LEVEL,
    NUM_RESAMPLES,
    SignificanceResult,
    bootstrap_f1_interval,
    paired_permutation_test,
)

EXACT_MODES = ("lenient", "strict")


class EntityPrediction(NamedTuple):
    gold: Record
    predicted: TaggedText


class _GroupedCounts(LabelCounts):
    """Also counts by group, which is what the bootstrap draws."""

    def __init__(self) -> None:
        super().__init__()
        self.groups = defaultdict[str | int, list[int]](lambda: [0, 0])

    def add_record(self, record: Record, gold: set[Span], predicted: set[Span], correct: Collection[Span]) -> None:
        self.add(gold, predicted, correct)
        counts = self.groups[record.index if record.group is None else record.group]
        counts[0] += len(correct)
        counts[1] += len(gold) + len(predicted)


def compute_entity_metrics(pairs: Iterable[EntityPrediction]) -> dict[str, Any]:
    modes = _count_matches(pairs)
    scores = {
        name: {
            **mode.micro_average(),
            "f1_interval": bootstrap_f1_interval(list(mode.groups.values())),
            "macro": mode.macro_average(),
            "by_type": mode.per_label(),
        }
        for name, mode in modes.items()
    }
    groups = modes["lenient"].groups
    unit = "group" if any(isinstance(group, str) for group in groups) else "sentence"
    return scores | {
        "bootstrap": {"unit": unit, "units": len(groups), "resamples": NUM_RESAMPLES, "level": CONFIDENCE_LEVEL}
    }


def compare_entity_predictions(
    pairs_a: Iterable[EntityPrediction], pairs_b: Iterable[EntityPrediction]
) -> dict[str, SignificanceResult]:
    """Two systems on the same gold records."""
    left, right = _count_matches(pairs_a), _count_matches(pairs_b)
    return {
        mode: paired_permutation_test(*(list(side[mode].groups.values()) for side in (left, right)))
        for mode in EXACT_MODES
    }


def match_overlaps(gold: Iterable[Span], predicted: Iterable[Span]) -> list[Span]:
    """The most gold spans that can each have a predicted one of their type, all to itself, that overlaps them."""
    waiting = sorted([*((span.end, True, span) for span in gold), *((span.end, False, span) for span in predicted)])
    matched = []
    while waiting:
        _, is_gold, span = waiting.pop(0)
        for number, (_, other_is_gold, other) in enumerate(waiting):
            if other_is_gold != is_gold and other.label == span.label and other.overlaps(span):
                matched.append(span if is_gold else other)
                del waiting[number]
                break
    return matched


def _count_matches(pairs: Iterable[EntityPrediction]) -> dict[str, _GroupedCounts]:
    """Strict leaves out ill-formed spans on both sides."""
    modes = {name: _GroupedCounts() for name in (*EXACT_MODES, "overlap")}
    for record, prediction in pairs:
        gold, predicted = set(record.content.spans), set(prediction.spans)
        modes["lenient"].add_record(record, gold, predicted, gold & predicted)
        modes["overlap"].add_record(record, gold, predicted, match_overlaps(gold, predicted))
        gold, predicted = gold - set(record.content.ill_formed), predicted - set(prediction.ill_formed)
        modes["strict"].add_record(record, gold, predicted, gold & predicted)
    return modes


def check_entity_types_overlap(
    gold: Collection[str], known: Collection[str], known_name: str, gold_name: str = "the gold"
) -> None:
    """Refuses to score entity types that have no name in common: the F1 would be 0, whatever was found."""
    if gold and known and set(gold).isdisjoint(known):
        raise ShardlineError(
            f"The entity types of {gold_name} ({_format_types(gold)}) have none in common with {known_name} ({_format_types(known)}). "
            "Give the types the same names on both sides."
        )


def collect_entity_types(pairs: Iterable[EntityPrediction]) -> tuple[set[str], set[str]]:
    """Returns the gold types and the predicted ones."""
    gold, predicted = set[str](), set[str]()
    for record, prediction in pairs:
        gold.update(span.label for span in record.content.spans)
        predicted.update(span.label for span in prediction.spans)
    return gold, predicted


def entity_warnings(gold: Collection[str], predicted: Collection[str]) -> Iterator[str]:
    """Yields a sentence where a side has no entity, from the types that each side has."""
    if not gold:
        yield "The gold has no entity, so F1 is 0 whatever is predicted."
    elif not predicted:
        yield "No entity at all was predicted, so F1 is 0."


def _format_types(types: Collection[str], most: int = 12) -> str:
    return ", ".join([*sorted(types)[:most], *["..."] * (len(types) > most)])
