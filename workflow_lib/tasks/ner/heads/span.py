"""For each type, whether an entity starts at a word and whether one ends there. Types may nest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array, concat_arrays
from workflow_lib.tagging.spans import remove_overlapping_spans
from workflow_lib.tasks.learner import TaskOutput
from workflow_lib.tasks.ner.encode import SampleWords
from workflow_lib.tasks.ner.heads.base import HeadScores, NerHead
from workflow_lib.tasks.ner.heads.losses import binary_loss
from workflow_lib.tasks.ner.heads.span_decoding import PRIOR_LOGIT, find_positive_spans, select_non_overlapping, sigmoid
from workflow_lib.tasks.ner.predictions import NerPrediction

START, END = 0, 1


class SpanHead(NerHead):
    def collate_targets(self, samples: Sequence[SampleWords]) -> Batch:
        return {"labels": concat_arrays(map(self._boundary_labels, samples), 2, len(self.type_ids), dtype=bool)}

    def forward(self, word_outputs: Tensor, batch: Batch, module: Any) -> TaskOutput:
        logits = word_outputs.float().unflatten(1, (2, len(self.type_ids))) + PRIOR_LOGIT
        return TaskOutput(binary_loss(logits, batch["labels"], self.settings.loss_type), (logits.detach(),))

    def decode(self, records: Sequence[HeadScores]) -> list[NerPrediction]:
        return list(map(self._decode_record, records))

    def _decode_record(self, scores: HeadScores) -> NerPrediction:
        """The likeliest set of starts and ends that pair up."""
        starts, ends, widest = scores[0][:, START], scores[0][:, END], self.config.widest
        ahead = sliding_window_view(np.pad(ends, ((0, widest - 1), (0, 0))), widest, axis=0).transpose(0, 2, 1)
        gains = find_positive_spans(starts[:, None] + ahead, self.config.types)
        rivals = [gains]
        if self.config.overlapping:
            rivals = [{span: gain for span, gain in gains.items() if span.label == label} for label in self.type_ids]
        confidences = {}
        for span in (span for among in rivals for span in select_non_overlapping(among)):
            label = self.type_ids[span.label]
            confidences[span] = (sigmoid(starts[span.start, label]) + sigmoid(ends[span.end - 1, label])) / 2
        return NerPrediction(confidences)

    def _boundary_labels(self, words: SampleWords) -> Array:
        edges = np.zeros((words.num_targets, 2, len(self.type_ids)), dtype=bool)
        for label, number in self.type_ids.items():
            for span in remove_overlapping_spans(span for span in words.spans if span.label == label):
                for edge, word in ((START, span.start), (END, span.end - 1)):
                    if 0 <= word < words.num_targets:
                        edges[word, edge, number] = True
        return edges
