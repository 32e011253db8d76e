"""Defines the span head, which predicts for each word and type whether an entity starts or ends there."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.nn import functional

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
"""The indices of an entity's first and last word along axis 1 of the logits and labels, `(words, 2, types)`."""
CLEAN_SCORES_WEIGHT = 0.6
"""The share of a perturbed pass's loss that has the clean pass's probabilities as targets, in place of the labels."""


class SpanHead(NerHead):
    """Pairs up predicted starts and ends. Entities of different types may nest, but those of one type may not.

    `settings` is the run's `task` block, and `type_ids` has the index of each entity type. `config` holds the types,
    the most words in an entity (`widest`), and whether entities may overlap.
    """

    def collate_targets(self, samples: Sequence[SampleWords]) -> Batch:
        """Returns, as `labels`, whether each word starts and ends an entity of each type, as `(words, 2, types)`.

        Words that a sample has only as context are left out. Where labels are partial, `known` says which count.
        """
        labels = concat_arrays(map(self._boundary_labels, samples), 2, len(self.type_ids), dtype=bool)
        if not self.has_partial_labels(samples):
            return {"labels": labels}
        return {"labels": labels, "known": labels | np.concatenate(list(map(self._mask_known, samples)))[:, None]}

    def forward(self, word_outputs: Tensor, batch: Batch, module: Any) -> TaskOutput:
        """Returns the summed binary loss of the starts and ends. The scores are their logits, `(words, 2, types)`.

        `word_outputs` has the token classifier's outputs, one row for each word. `module` is None, since this head has
        no weights beyond that classifier. In adversarial training, the perturbed pass has `clean_scores` in its batch.
        """
        logits = word_outputs.float().unflatten(1, (2, len(self.type_ids))) + PRIOR_LOGIT
        loss = binary_loss(logits, batch["labels"], self.settings.loss_type, mask=batch.get("known"))
        if (clean := batch.get("clean_scores")) is not None:
            losses = functional.binary_cross_entropy_with_logits(logits, clean.sigmoid(), reduction="none")
            loss = torch.lerp(loss, (losses * batch.get("known", True)).sum(), CLEAN_SCORES_WEIGHT)
        return TaskOutput(loss, (logits.detach(),))

    def decode(self, records: Sequence[HeadScores]) -> list[NerPrediction]:
        """Returns each record's likeliest set of starts and ends that pair up into entities.

        `records` has each record's scores from `forward`. An entity's confidence is the mean of its start's and its
        end's probability.
        """
        return list(map(self._decode_record, records))

    def describe_decoding(self, module: Any) -> dict[str, Any]:
        """Returns the `span_bias` that each start's and end's logit gets."""
        return {"span_bias": PRIOR_LOGIT}

    def _decode_record(self, scores: HeadScores) -> NerPrediction:
        starts, ends, max_width = scores[0][:, START], scores[0][:, END], self.config.widest
        ends_by_width = sliding_window_view(np.pad(ends, ((0, max_width - 1), (0, 0))), max_width, axis=0)
        logits = find_positive_spans(starts[:, None] + ends_by_width.transpose(0, 2, 1), self.config.types)
        groups = [logits]
        if self.config.overlapping:
            groups = [{span: logit for span, logit in logits.items() if span.label == label} for label in self.type_ids]
        confidences = {}
        for span in (span for group in groups for span in select_non_overlapping(group)):
            label = self.type_ids[span.label]
            confidences[span] = (sigmoid(starts[span.start, label]) + sigmoid(ends[span.end - 1, label])) / 2
        return NerPrediction(confidences)

    def _mask_known(self, words: SampleWords) -> Array:
        is_missing = np.isin(self.config.types, self.list_missing_types(words))
        return np.asarray(~(words.mask_unknown()[: words.num_targets, None] | is_missing))

    def _boundary_labels(self, words: SampleWords) -> Array:
        edges = np.zeros((words.num_targets, 2, len(self.type_ids)), dtype=bool)
        for label, type_id in self.type_ids.items():
            for span in remove_overlapping_spans(span for span in words.spans if span.label == label):
                for edge, word in ((START, span.start), (END, span.end - 1)):
                    if 0 <= word < words.num_targets:
                        edges[word, edge, type_id] = True
        return edges
