"""Entity scores for a loop of your own, under the names that Chinese NER code commonly uses."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.tagged_text import Span
from workflow_lib.scoring.label_counts import LabelCounts
from workflow_lib.tagging.batch_decoder import LABEL_ROW, START_ROW, BatchTagDecoder, Id2Label


def get_entities(
    seq: Iterable[Any],
    id2label: Id2Label | None = None,
    markup: str | None = None,
    middle_prefix: str = "I-",
    *,
    strict: bool = False,
) -> list[list[Any]]:
    """`[type, first, last]` for each entity, with `last` inclusive, from tags or their ids.

    Read as conlleval does, or with `strict` only whole entities. A tag outside `markup` is an error.
    """
    reader = BatchTagDecoder(id2label, markup, middle_prefix, strict)
    return [[reader.labels[label], start, end - 1] for label, start, end in reader.decode([seq]).T.tolist()]


class EntityScore:
    """Exact matches of (type, start, end), gathered a sentence at a time."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._counts = LabelCounts()

    def update(self, true_subject: Iterable[Sequence[Any]], pred_subject: Iterable[Sequence[Any]]) -> None:
        gold, predicted = (
            {Span(label, int(start), int(end)) for label, start, end in spans} for spans in (true_subject, pred_subject)
        )
        self._counts.add(gold, predicted, gold & predicted)

    def result(self) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        """`precision`, `recall`, `f1` and `support`: over all entities, and by type."""
        return self._counts.micro_average(), self._counts.per_label()


class SeqEntityScore:
    """The same from batches of tag sequences, read by `get_entities`."""

    def __init__(
        self,
        id2label: Id2Label | None = None,
        markup: str | None = None,
        middle_prefix: str = "I-",
        *,
        strict: bool = False,
    ) -> None:
        self._decoder = BatchTagDecoder(id2label, markup, middle_prefix, strict)
        self.reset()

    def reset(self) -> None:
        self._counts = LabelCounts()

    def update(self, label_paths: Sequence[Sequence[Any]], pred_paths: Sequence[Sequence[Any]]) -> None:
        lengths = [[len(path) for path in paths] for paths in (label_paths, pred_paths)]
        if lengths[0] != lengths[1]:
            raise ShardlineError(f"The gold sequences have the lengths {lengths[0]}, but the predicted {lengths[1]}.")
        gold, predicted = self._decoder.decode(label_paths), self._decoder.decode(pred_paths)
        _, ours, theirs = np.intersect1d(gold[START_ROW], predicted[START_ROW], assume_unique=True, return_indices=True)
        correct = gold[:, ours[(gold[:, ours] == predicted[:, theirs]).all(axis=0)]]
        tally = self._counts
        for counter, spans in ((tally.gold, gold), (tally.predicted, predicted), (tally.correct, correct)):
            counter.update(map(self._decoder.labels.__getitem__, spans[LABEL_ROW].tolist()))

    def result(self) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        return self._counts.micro_average(), self._counts.per_label()
