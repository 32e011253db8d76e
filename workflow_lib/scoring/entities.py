"""Computes entity-level precision, recall and F1, in three modes.

`lenient` needs the type, start and end to match, as conlleval does. `strict` also leaves out entities whose tags are
ill-formed. `overlap` needs only the type to match and the spans to overlap.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.core.tagged_text import Span, TaggedText, drop_unjudgeable
from workflow_lib.scoring import resampling
from workflow_lib.scoring.label_counts import LabelCounts
from workflow_lib.scoring.scorecard import RecordScore

EXACT_MODES = ("lenient", "strict")
"""The modes in which an entity's boundaries must match exactly."""


class EntityPrediction(NamedTuple):
    """Pairs a gold record with the entities that were predicted for its text."""

    gold: Record
    """The record whose `content` is a `TaggedText` with the true entities."""
    predicted: TaggedText
    """The same text with the predicted entities. Its spans count the same words as the gold's."""
    confidences: Mapping[Span, float] = {}
    """The model's confidence in each predicted entity, where that is known."""


def pair_prediction(
    gold: Record[TaggedText], predicted: TaggedText, confidences: Mapping[Span, float] | None = None
) -> EntityPrediction:
    """Pairs a prediction with its gold record, without the entities that the gold's unknown words leave open."""
    if unknown := gold.content.unknown:
        predicted = replace(predicted, spans=drop_unjudgeable(predicted.spans, gold.content.spans, unknown))
    return EntityPrediction(gold, predicted, confidences or {})


class _GroupedCounts(LabelCounts):
    """Also keeps the two sums of F1 for each group, or ungrouped record, since the bootstrap resamples groups."""

    def __init__(self) -> None:
        super().__init__()
        self.groups = defaultdict[str | int, list[int]](lambda: [0, 0])
        """Maps each group, or ungrouped record's index, to its correct entities and its gold plus predicted ones."""

    def add_record(self, record: Record, gold: set[Span], predicted: set[Span], correct: Collection[Span]) -> None:
        """Adds one record's entities to the counts by type, and to the two sums of the record's group."""
        self.add(gold, predicted, correct)
        counts = self.groups[record.index if record.group is None else record.group]
        counts[0] += len(correct)
        counts[1] += len(gold) + len(predicted)


def compute_entity_metrics(pairs: Iterable[EntityPrediction]) -> dict[str, Any]:
    """Returns each mode's micro, macro and per-type scores and F1 interval, and the settings of the bootstrap.

    The bootstrap resamples records, and draws those that share a `group` together.

    The keys are the three modes and `bootstrap`. A mode's micro scores are its top-level `precision`, `recall` and
    `f1`, from 0 to 1. `f1_interval` has the two ends of that F1's 95% interval, or is None with under two groups.
    """
    modes = _count_matches(pairs)
    scores = {
        name: {
            **mode.micro_average(),
            "f1_interval": resampling.bootstrap_f1_interval(list(mode.groups.values())),
            "macro": mode.macro_average(),
            "by_type": mode.per_label(),
        }
        for name, mode in modes.items()
    }
    groups = modes["lenient"].groups
    unit = "group" if any(isinstance(group, str) for group in groups) else "sentence"
    settings = {"resamples": resampling.NUM_RESAMPLES, "level": resampling.CONFIDENCE_LEVEL}
    return scores | {"bootstrap": {"unit": unit, "units": len(groups), **settings}}


def score_record(pair: EntityPrediction) -> RecordScore:
    """Returns a record's part in F1: twice its correct entities, over its gold and predicted entities."""
    expected, predicted = set(pair.gold.content.spans), set(pair.predicted.spans)
    return RecordScore(pair.gold, 2 * len(expected & predicted), len(expected) + len(predicted))


def compare_entity_predictions(
    pairs_a: Iterable[EntityPrediction], pairs_b: Iterable[EntityPrediction]
) -> dict[str, resampling.SignificanceResult]:
    """Returns a paired test of two systems' F1 on the same gold records, for each of the `EXACT_MODES`."""
    counts = _count_matches(pairs_a), _count_matches(pairs_b)
    units = {mode: [list(system[mode].groups.values()) for system in counts] for mode in EXACT_MODES}
    return {mode: resampling.paired_permutation_test(units_a, units_b) for mode, (units_a, units_b) in units.items()}


def match_overlaps(gold: Iterable[Span], predicted: Iterable[Span]) -> list[Span]:
    """Returns the gold spans of a largest one-to-one matching between overlapping spans of the same type."""
    unmatched = sorted([*((span.end, True, span) for span in gold), *((span.end, False, span) for span in predicted)])
    matched = []
    while unmatched:
        _, is_gold, span = unmatched.pop(0)
        for index, (_, other_is_gold, other) in enumerate(unmatched):
            if other_is_gold != is_gold and other.label == span.label and other.overlaps(span):
                matched.append(span if is_gold else other)
                del unmatched[index]
                break
    return matched


def _count_matches(pairs: Iterable[EntityPrediction]) -> dict[str, _GroupedCounts]:
    """Returns the counts of each mode. `strict` leaves out ill-formed spans on both sides."""
    modes = {name: _GroupedCounts() for name in (*EXACT_MODES, "overlap")}
    for record, prediction, _ in pairs:
        gold, predicted = set(record.content.spans), set(prediction.spans)
        modes["lenient"].add_record(record, gold, predicted, gold & predicted)
        modes["overlap"].add_record(record, gold, predicted, match_overlaps(gold, predicted))
        gold, predicted = gold - set(record.content.ill_formed), predicted - set(prediction.ill_formed)
        modes["strict"].add_record(record, gold, predicted, gold & predicted)
    return modes


def check_entity_types_overlap(
    gold: Collection[str], known: Collection[str], known_name: str, gold_name: str = "the gold"
) -> None:
    """Raises if two non-empty sets of entity types share no type, since F1 would be 0 whatever was predicted.

    `known` has the types that can be predicted: those of a model, of its training data, or of a file of predictions.
    `gold_name` and `known_name` say in the message where each set comes from.
    """
    if gold and known and set(gold).isdisjoint(known):
        problem = f"{gold_name} ({_format_types(gold)}) have none in common with {known_name} ({_format_types(known)})"
        raise ShardlineError(f"The entity types of {problem}. Give the types the same names, as `label_map` can.")


def collect_entity_types(pairs: Iterable[EntityPrediction]) -> tuple[set[str], set[str]]:
    """Returns the set of gold entity types and the set of predicted entity types."""
    gold, predicted = set[str](), set[str]()
    for record, prediction, _ in pairs:
        gold.update(span.label for span in record.content.spans)
        predicted.update(span.label for span in prediction.spans)
    return gold, predicted


def entity_warnings(gold: Collection[str], predicted: Collection[str]) -> Iterator[str]:
    """Yields a warning if there are no `gold` entity types, or no `predicted` ones, since F1 is then 0."""
    if not gold:
        yield "The gold has no entity, so F1 is 0 whatever is predicted."
    elif not predicted:
        yield "No entity at all was predicted, so F1 is 0."


def _format_types(types: Collection[str], limit: int = 12) -> str:
    return ", ".join(sorted(types)[:limit]) + (", ..." if len(types) > limit else "")
