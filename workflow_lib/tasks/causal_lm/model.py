"""Each document's piece of a sample is a sequence of its own."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workflow_lib.batching.generator import Batch
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.causal_lm.encode import split_segments
from workflow_lib.tasks.language.model import (
    LabelledSequence,
    LanguageLearner,
    collate_labelled_sequences,
    generate_greedy,
)
from workflow_lib.tasks.learner import InferenceContext


class CausalLmLearner(LanguageLearner):
    def collate(self, samples: Sequence[Sample], rows: SequenceCollator) -> Batch:
        lessons = [
            [LabelledSequence(ids, np.arange(len(labels)), labels) for ids, labels in split_segments(s)]
            for s in samples
        ]
        return collate_labelled_sequences(lessons, rows)

    def answer(self, model: InferenceContext, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        plain, receipt = model.encoder.plain_tokenizer, model.encoder.setup.tokenizer_metadata
        prompts = [[*plain.prefix_ids, *tokens.ids] or [receipt.eos_id or receipt.pad_id] for tokens in plain(texts)]
        return ({"output": model.encoder.decode(ids)} for ids in generate_greedy(model, prompts))
