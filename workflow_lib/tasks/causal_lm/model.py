"""Each document's piece of a sample is a sequence of its own."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workflow_lib.batching.generator import Batch
from workflow_lib.models.rows import Rows
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.causal_lm.encode import segments_of
from workflow_lib.tasks.language.model import LanguageLearner, Lesson, collate_lessons, generate
from workflow_lib.tasks.learner import Loaded


class CausalLearner(LanguageLearner):
    def collate(self, samples: Sequence[Sample], rows: Rows) -> Batch:
        lessons = [[Lesson(ids, np.arange(len(labels)), labels) for ids, labels in segments_of(s)] for s in samples]
        return collate_lessons(lessons, rows)

    def answer(self, model: Loaded, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        plain, receipt = model.encoder.plain, model.encoder.setup.receipt
        prompts = [[*plain.opening, *tokens.ids] or [receipt.eos_id or receipt.pad_id] for tokens in plain(texts)]
        return ({"output": model.encoder.decode(ids)} for ids in generate(model, prompts))
