"""The tagger: its batches, its loss and its scores."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForTokenClassification

from workflow_lib.batching.generator import Batch
from workflow_lib.core.records import Record
from workflow_lib.models.loading import Pretrained, reset_head
from workflow_lib.models.packing import model_inputs
from workflow_lib.models.rows import Rows
from workflow_lib.scoring.entities import score_entities
from workflow_lib.shards.cache import INPUT_IDS, Array, Sample
from workflow_lib.tagging.schemes import OUTSIDE
from workflow_lib.tasks.base import Head
from workflow_lib.tasks.learner import Learner, Output, TaskModel
from workflow_lib.tasks.ner.decode import gold_and_predicted, write_predictions
from workflow_lib.tasks.ner.encode import WORD_STARTS, sample_spans

IGNORED = -100


class Tagger(TaskModel):
    def forward(self, batch: Batch) -> Output:
        logits = self.net(**model_inputs(self.net, batch)).logits
        scores = logits.flatten(0, 1)[batch["word_positions"]].float()
        return Output(functional.cross_entropy(scores, batch["labels"], ignore_index=IGNORED, reduction="sum"), scores)


class NerLearner(Learner):
    def __init__(self, head: Head, constrained: bool = False) -> None:
        self._head = head
        self._constrained = constrained
        self._tag_ids = {tag: number for number, tag in enumerate(head.labels)}

    def build_model(self, base: Pretrained) -> TaskModel:
        id2label = dict(enumerate(self._head.labels))
        net = base.load(AutoModelForTokenClassification, id2label=id2label, label2id=self._tag_ids)
        if not self._head.inherited:  # a head of the same size, for other tags, would have been loaded
            reset_head(net)
        return Tagger(net)

    def load_model(self, trained: Pretrained) -> TaskModel:
        return Tagger(trained.load(AutoModelForTokenClassification))

    def collate(self, samples: Sequence[Sample], rows: Rows) -> Batch:
        batch, starts = rows.lay_out([sample.fields[INPUT_IDS] for sample in samples])
        positions = [start + sample.fields[WORD_STARTS] for start, sample in zip(starts, samples, strict=True)]
        nothing = np.empty(0, dtype=np.int64)
        batch["word_positions"] = np.concatenate([nothing, *positions])
        batch["labels"] = np.concatenate([nothing, *map(self._labels, samples)])
        return batch

    def split_scores(self, samples: Sequence[Sample], scores: Tensor) -> list[Any]:
        words = [len(sample.fields[WORD_STARTS]) for sample in samples]
        return [part.numpy() for part in scores.softmax(-1).cpu().split(words)]

    def measure(self, samples: Sequence[Sample], results: Sequence[Any]) -> dict[str, float]:
        scores = score_entities(gold_and_predicted(samples, results, self._head.labels))["lenient"]
        return {name: scores[name] for name in ("f1", "precision", "recall")}

    def write_predictions(self, results: Iterable[tuple[Record, str, list[Any]]], path: Path) -> None:
        write_predictions(results, self._head.labels, self._constrained, path)

    def _labels(self, sample: Sample) -> Array:
        """Held-out data may have entities that the head lacks. They count as missed, but add no loss."""
        labels = np.full(len(sample.fields[WORD_STARTS]), self._tag_ids.get(OUTSIDE, IGNORED))
        for label, start, end in sample_spans(sample):
            labels[max(start, 0) : end] = self._tag_ids.get(f"I-{label}", IGNORED)
            if start >= 0:
                labels[start] = self._tag_ids.get(f"B-{label}", IGNORED)
        return labels
