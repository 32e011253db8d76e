"""A tag for each word, chosen on its own."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array, concat_arrays
from workflow_lib.tagging.schemes import OUTSIDE_TAG, TagScheme, infer_scheme_from_labels
from workflow_lib.tagging.spans import build_tagged_text, remove_overlapping_spans, spans_to_tags
from workflow_lib.tagging.transitions import allowed_transitions
from workflow_lib.tasks.learner import TaskOutput
from workflow_lib.tasks.ner.encode import SampleWords
from workflow_lib.tasks.ner.heads.base import HeadScores, NerHead
from workflow_lib.tasks.ner.heads.linear_chain import LinearChainDecoder
from workflow_lib.tasks.ner.heads.losses import multiclass_loss
from workflow_lib.tasks.ner.predictions import NerPrediction


class LinearHead(NerHead):
    @cached_property
    def scheme(self) -> TagScheme:
        return infer_scheme_from_labels(self.output_names)

    @cached_property
    def transition_mask(self) -> Array:
        return allowed_transitions(self.output_names, self.scheme)

    @cached_property
    def _tag_ids(self) -> dict[str, int]:
        return {tag: number for number, tag in enumerate(self.output_names)}

    def collate_targets(self, samples: Sequence[SampleWords]) -> Batch:
        return {"labels": concat_arrays(map(self._tag_labels, samples))}

    def forward(self, word_outputs: Tensor, batch: Batch, module: Any) -> TaskOutput:
        logits = word_outputs.float()
        return TaskOutput(
            multiclass_loss(logits, batch["labels"], self.settings.loss_type), (logits.detach().log_softmax(-1),)
        )

    def decode(self, records: Sequence[HeadScores]) -> list[NerPrediction]:
        logs = [rows for rows, *_ in records]
        if self.settings.constrained:
            paths = LinearChainDecoder(logs, np.where(self.transition_mask, 0.0, -np.inf)).best_paths()
        else:
            paths = [rows.argmax(axis=1).tolist() for rows in logs]
        return list(map(self.path_to_prediction, paths, map(np.exp, logs)))

    def path_to_prediction(self, path: list[int], probabilities: Array) -> NerPrediction:
        """An entity's confidence is the mean probability of its tags."""
        tags, chosen = [self.output_names[number] for number in path], probabilities[np.arange(len(path)), path]
        text = build_tagged_text([], tags, self.scheme)
        return NerPrediction(
            {span: float(chosen[span.start : span.end].mean()) for span in text.spans}, text.ill_formed, tags
        )

    def _tag_labels(self, words: SampleWords) -> Array:
        tags = spans_to_tags(
            remove_overlapping_spans(self.filter_known_types(words.spans)), words.num_targets, self.scheme
        )
        outside = self._tag_ids.get(OUTSIDE_TAG, 0)  # someone else's tagger may lack a tag, but is only scored
        return np.array([self._tag_ids.get(tag, outside) for tag in tags])
