"""Entity-level precision, recall and F1: an entity counts when type, start and end all match."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from workflow_lib.core.records import Span, TaggedText


class _Tally:
    def __init__(self) -> None:
        self.gold = Counter[str]()
        self.predicted = Counter[str]()
        self.correct = Counter[str]()

    def add(self, gold: set[Span], predicted: set[Span]) -> None:
        self.gold.update(span.label for span in gold)
        self.predicted.update(span.label for span in predicted)
        self.correct.update(span.label for span in gold & predicted)

    def scores(self) -> dict[str, Any]:
        by_type = {
            label: _scores(self.correct[label], self.predicted[label], self.gold[label])
            for label in sorted(self.gold | self.predicted)
        }
        return {
            **_scores(self.correct.total(), self.predicted.total(), self.gold.total()),
            "by_type": by_type,
        }


def _scores(correct: int, predicted: int, gold: int) -> dict[str, float]:
    return {
        "precision": correct / predicted if predicted else 0.0,
        "recall": correct / gold if gold else 0.0,
        "f1": 2 * correct / (predicted + gold) if correct else 0.0,
        "support": gold,
    }


def score_entities(pairs: Iterable[tuple[TaggedText, TaggedText]]) -> dict[str, Any]:
    """Micro-averaged over (gold, predicted) sentences. Strict leaves out ill-formed spans on both sides."""
    lenient, strict = _Tally(), _Tally()
    for gold, predicted in pairs:
        lenient.add(set(gold.spans), set(predicted.spans))
        strict.add(set(gold.spans) - set(gold.ill_formed), set(predicted.spans) - set(predicted.ill_formed))
    return {"lenient": lenient.scores(), "strict": strict.scores()}
