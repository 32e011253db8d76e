"""Trains next-token prediction on packed documents, none of which attends to another."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workflow_lib.batching.generator import Batch
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.causal_lm.encode import split_segments
from workflow_lib.tasks.language.model import GREEDY, LabelledSequence, LanguageLearner, generate
from workflow_lib.tasks.learner import InferenceContext


class CausalLmLearner(LanguageLearner):
    """The learner of the `causal_lm` task."""

    decoding = GREEDY

    def collate(self, samples: Sequence[Sample], rows: SequenceCollator) -> Batch:
        """Builds a micro-batch in which the part of each document that lies in a sample is a separate sequence."""
        segments = map(split_segments, samples)
        groups = [[LabelledSequence(ids, np.arange(len(labels)), labels) for ids, labels in segs] for segs in segments]
        return self.collate_labelled(groups, rows)

    def answer(self, model: InferenceContext, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Yields the continuation of each text as `output`. An empty prompt becomes the end-of-text token."""
        encoder = model.encoder
        prompts = [[*encoder.prefix_ids, *tokens.ids] or [encoder.end_id] for tokens in encoder.plain_tokenizer(texts)]
        return ({"output": encoder.decode(ids)} for ids in generate(model, prompts, **self.decoding))
