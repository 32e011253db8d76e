"""Entity-level scores. An entity counts when type, start and end all match, or for `overlap`, when it touches."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.core.tagged import Span, TaggedText
from workflow_lib.scoring.resampling import CONFIDENCE, RESAMPLES, Comparison, f1_interval, paired_test
from workflow_lib.scoring.tally import Tally

EXACT_MODES = ("lenient", "strict")


class Pair(NamedTuple):
    gold: Record
    predicted: TaggedText


class _Mode(Tally):
    """Also counts by group, which is what the bootstrap draws."""

    def __init__(self) -> None:
        super().__init__()
        self.groups = defaultdict[str | int, list[int]](lambda: [0, 0])

    def add_record(self, record: Record, gold: set[Span], predicted: set[Span], correct: Collection[Span]) -> None:
        self.add(gold, predicted, correct)
        counts = self.groups[record.number if record.group is None else record.group]
        counts[0] += len(correct)
        counts[1] += len(gold) + len(predicted)


def score_entities(pairs: Iterable[Pair]) -> dict[str, Any]:
    modes = _tally(pairs)
    scores = {
        name: {
            **mode.micro(),
            "f1_interval": f1_interval(list(mode.groups.values())),
            "macro": mode.macro(),
            "by_type": mode.by_type(),
        }
        for name, mode in modes.items()
    }
    groups = modes["lenient"].groups
    unit = "group" if any(isinstance(group, str) for group in groups) else "sentence"
    return scores | {"bootstrap": {"unit": unit, "units": len(groups), "resamples": RESAMPLES, "level": CONFIDENCE}}


def compare_entities(ours: Iterable[Pair], theirs: Iterable[Pair]) -> dict[str, Comparison]:
    """Two systems on the same gold records."""
    left, right = _tally(ours), _tally(theirs)
    return {mode: paired_test(*(list(side[mode].groups.values()) for side in (left, right))) for mode in EXACT_MODES}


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


def _tally(pairs: Iterable[Pair]) -> dict[str, _Mode]:
    """Strict leaves out ill-formed spans on both sides."""
    modes = {name: _Mode() for name in (*EXACT_MODES, "overlap")}
    for record, prediction in pairs:
        gold, predicted = set(record.content.spans), set(prediction.spans)
        modes["lenient"].add_record(record, gold, predicted, gold & predicted)
        modes["overlap"].add_record(record, gold, predicted, match_overlaps(gold, predicted))
        gold, predicted = gold - set(record.content.ill_formed), predicted - set(prediction.ill_formed)
        modes["strict"].add_record(record, gold, predicted, gold & predicted)
    return modes


def check_types(gold: Collection[str], known: Collection[str], whose: str, gold_name: str = "the gold") -> None:
    """Refuses to score entity types that have no name in common: the F1 would be 0, whatever was found."""
    if gold and known and set(gold).isdisjoint(known):
        raise ShardlineError(
            f"The entity types of {gold_name} ({_listed(gold)}) have none in common with {whose} ({_listed(known)}). "
            "Give the types the same names on both sides."
        )


def types_in(pairs: Iterable[Pair]) -> tuple[set[str], set[str]]:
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


def _listed(types: Collection[str], most: int = 12) -> str:
    return ", ".join([*sorted(types)[:most], *["..."] * (len(types) > most)])
