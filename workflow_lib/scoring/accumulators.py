"""Entity scorers for a user's own evaluation loop, under the names that Chinese NER code commonly uses."""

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
    """Returns `[type, first, last]` for each entity in a sequence of tags or tag ids, with `last` inclusive.

    Tags are read as conlleval reads them. With `strict`, only well-formed entities are returned. `markup` names the
    tag scheme, such as "bio", and a tag outside that scheme is an error. `middle_prefix` marks an entity's inner words.
    """
    decoder = BatchTagDecoder(id2label, markup, middle_prefix, strict)
    return [[decoder.labels[label], start, end - 1] for label, start, end in decoder.decode([seq]).T.tolist()]


class EntityScore:
    """Accumulates precision, recall and F1 over exact matches of (type, start, end), a sentence at a time."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forgets all counts."""
        self._counts = LabelCounts()

    def update(self, true_subject: Iterable[Sequence[Any]], pred_subject: Iterable[Sequence[Any]]) -> None:
        """Counts one sentence's gold entities and predicted entities, each given as (type, start, end)."""
        gold = {Span(label, int(start), int(end)) for label, start, end in true_subject}
        predicted = {Span(label, int(start), int(end)) for label, start, end in pred_subject}
        self._counts.add(gold, predicted, gold & predicted)

    def result(self) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        """Returns two dicts: `precision`, `recall`, `f1` and `support` over all entities, and the same by type."""
        return self._counts.micro_average(), self._counts.per_label()


class SeqEntityScore:
    """Accumulates entity precision, recall and F1 from batches of tag sequences. See `get_entities` for the options."""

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
        """Forgets all counts."""
        self._counts = LabelCounts()

    def update(self, label_paths: Sequence[Sequence[Any]], pred_paths: Sequence[Sequence[Any]]) -> None:
        """Counts a batch of gold sequences and the predicted sequences, which must have the same lengths."""
        lengths = [[len(path) for path in paths] for paths in (label_paths, pred_paths)]
        if lengths[0] != lengths[1]:
            raise ShardlineError(f"The gold sequences have the lengths {lengths[0]}, but the predicted {lengths[1]}.")
        gold, predicted = self._decoder.decode(label_paths), self._decoder.decode(pred_paths)
        # Pair the entities that start at the same position, and keep the pairs whose type and end agree too.
        _, left, right = np.intersect1d(gold[START_ROW], predicted[START_ROW], assume_unique=True, return_indices=True)
        correct, counts = gold[:, left[(gold[:, left] == predicted[:, right]).all(axis=0)]], self._counts
        for counter, spans in ((counts.gold, gold), (counts.predicted, predicted), (counts.correct, correct)):
            counter.update(map(self._decoder.labels.__getitem__, spans[LABEL_ROW].tolist()))

    def result(self) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        """Returns two dicts: `precision`, `recall`, `f1` and `support` over all entities, and the same by type."""
        return self._counts.micro_average(), self._counts.per_label()
