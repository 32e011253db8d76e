"""A tag for each word, chosen on its own."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array, join
from workflow_lib.tagging.schemes import OUTSIDE, Scheme, scheme_of_head
from workflow_lib.tagging.spans import outermost, spans_to_tags, tagged_text
from workflow_lib.tagging.transitions import allowed_transitions
from workflow_lib.tasks.learner import Output
from workflow_lib.tasks.ner.encode import Words
from workflow_lib.tasks.ner.heads.base import NerHead, Scores
from workflow_lib.tasks.ner.heads.chains import Chains
from workflow_lib.tasks.ner.heads.losses import choice_loss
from workflow_lib.tasks.ner.predictions import Prediction


class LinearHead(NerHead):
    @cached_property
    def scheme(self) -> Scheme:
        return scheme_of_head(self.outputs)

    @cached_property
    def allowed(self) -> Array:
        return allowed_transitions(self.outputs, self.scheme)

    @cached_property
    def _tag_ids(self) -> dict[str, int]:
        return {tag: number for number, tag in enumerate(self.outputs)}

    def targets(self, samples: Sequence[Words]) -> Batch:
        return {"labels": join(map(self._labels, samples))}

    def forward(self, rows: Tensor, batch: Batch, layer: Any) -> Output:
        logits = rows.float()
        return Output(choice_loss(logits, batch["labels"], self.settings.loss_type), (logits.detach().log_softmax(-1),))

    def decode(self, records: Sequence[Scores]) -> list[Prediction]:
        logs = [rows for rows, *_ in records]
        if self.settings.constrained:
            paths = Chains(logs, np.where(self.allowed, 0.0, -np.inf)).best_paths()
        else:
            paths = [rows.argmax(axis=1).tolist() for rows in logs]
        return list(map(self.prediction, paths, map(np.exp, logs)))

    def prediction(self, path: list[int], probabilities: Array) -> Prediction:
        """An entity's confidence is the mean probability of its tags."""
        tags, chosen = [self.outputs[number] for number in path], probabilities[np.arange(len(path)), path]
        text = tagged_text([], tags, self.scheme)
        return Prediction(
            {span: float(chosen[span.start : span.end].mean()) for span in text.spans}, text.ill_formed, tags
        )

    def _labels(self, words: Words) -> Array:
        tags = spans_to_tags(outermost(self.known(words.spans)), words.owned, self.scheme)
        outside = self._tag_ids.get(OUTSIDE, 0)  # someone else's tagger may lack a tag, but is only scored
        return np.array([self._tag_ids.get(tag, outside) for tag in tags])
