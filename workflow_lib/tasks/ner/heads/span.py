"""For each type, whether an entity starts at a word and whether one ends there. Types may nest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array, join
from workflow_lib.tagging.spans import outermost
from workflow_lib.tasks.learner import Output
from workflow_lib.tasks.ner.encode import Words
from workflow_lib.tasks.ner.heads.base import NerHead, Scores
from workflow_lib.tasks.ner.heads.candidates import PRIOR, best_disjoint, positive, sigmoid
from workflow_lib.tasks.ner.heads.losses import decision_loss
from workflow_lib.tasks.ner.predictions import Prediction

START, END = 0, 1


class SpanHead(NerHead):
    def targets(self, samples: Sequence[Words]) -> Batch:
        return {"labels": join(map(self._edges, samples), 2, len(self.type_ids), dtype=bool)}

    def forward(self, rows: Tensor, batch: Batch, layer: Any) -> Output:
        logits = rows.float().unflatten(1, (2, len(self.type_ids))) + PRIOR
        return Output(decision_loss(logits, batch["labels"], self.settings.loss_type), (logits.detach(),))

    def decode(self, records: Sequence[Scores]) -> list[Prediction]:
        return list(map(self._spans, records))

    def _spans(self, scores: Scores) -> Prediction:
        """The likeliest set of starts and ends that pair up."""
        starts, ends, widest = scores[0][:, START], scores[0][:, END], self.shape.widest
        ahead = sliding_window_view(np.pad(ends, ((0, widest - 1), (0, 0))), widest, axis=0).transpose(0, 2, 1)
        gains = positive(starts[:, None] + ahead, self.shape.types)
        rivals = [gains]
        if self.shape.overlapping:
            rivals = [{span: gain for span, gain in gains.items() if span.label == label} for label in self.type_ids]
        confidences = {}
        for span in (span for among in rivals for span in best_disjoint(among)):
            label = self.type_ids[span.label]
            confidences[span] = (sigmoid(starts[span.start, label]) + sigmoid(ends[span.end - 1, label])) / 2
        return Prediction(confidences)

    def _edges(self, words: Words) -> Array:
        edges = np.zeros((words.owned, 2, len(self.type_ids)), dtype=bool)
        for label, number in self.type_ids.items():
            for span in outermost(span for span in words.spans if span.label == label):
                for edge, word in ((START, span.start), (END, span.end - 1)):
                    if 0 <= word < words.owned:
                        edges[word, edge, number] = True
        return edges
