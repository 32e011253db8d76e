"""A transformers sequence classifier, on packed rows too."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch.nn import functional
from transformers import AutoModelForSequenceClassification

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array
from workflow_lib.core.content import LabelledText
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.models.loading import Pretrained, reset_head
from workflow_lib.models.packing import model_inputs
from workflow_lib.models.pooling import first_tokens_apart
from workflow_lib.models.rows import NO_LABEL, Rows
from workflow_lib.scoring.classes import score_classes
from workflow_lib.shards.cache import INPUT_IDS, TOKEN_TYPES, Sample
from workflow_lib.shards.selection import column, labels
from workflow_lib.tasks.base import Head
from workflow_lib.tasks.classification import LABEL, ClassificationSettings
from workflow_lib.tasks.learner import Learner, Loaded, Output, TaskModel


class Classifier(TaskModel):
    def forward(self, batch: Batch) -> Output:
        net, inputs = self.net, model_inputs(self.net, batch)
        if hasattr(net, "score"):  # a decoder, which would look for its last token by the padding
            logits = net.score(net.base_model(**inputs)[0].flatten(0, 1)[batch["last_positions"]])  # type: ignore[operator]
        else:
            with first_tokens_apart(net, batch):
                logits = net(**inputs).logits[: len(batch["labels"])]
        loss = functional.cross_entropy(logits.float(), batch["labels"], reduction="sum", ignore_index=NO_LABEL)
        return Output(loss, (logits.detach().float().softmax(-1),))


class ClassLearner(Learner):
    def __init__(self, head: Head) -> None:
        self._head = head
        self._ids = {label: number for number, label in enumerate(head.labels)}

    def build_model(self, base: Pretrained) -> TaskModel:
        model = self.load_model(base)
        if not self._head.inherited:  # a head of the same size, for other labels, would have been loaded
            reset_head(model.net)
        return model

    def load_model(self, trained: Pretrained) -> TaskModel:
        names = {"id2label": dict(enumerate(self._head.labels)), "label2id": self._ids}
        return Classifier(trained.load(AutoModelForSequenceClassification, **names))

    def collate(self, samples: Sequence[Sample], rows: Rows) -> Batch:
        batch, starts = rows.lay_out(ids := column(samples, INPUT_IDS))
        return batch | {
            **rows.token_types(column(samples, TOKEN_TYPES)),
            "last_positions": starts + np.array(ids.sizes, dtype=np.int64) - 1,
            "labels": np.array([self._ids.get(label, NO_LABEL) for label in labels(samples, LABEL)], dtype=np.int64),
        }

    def measure(self, samples: Sequence[Sample], results: Sequence[Array]) -> dict[str, float]:
        scores = score_classes(
            zip(labels(samples, LABEL), (self._best(each)["label"] for each in results), strict=True)
        )
        return {name: scores[name] for name in ClassificationSettings.metrics}

    def write_predictions(self, results: Iterable[tuple[Record, str, list[Any]]], path: Path) -> None:
        results = list(results)
        if not (gold := {record.content.label for record, *_ in results}) & self._ids.keys():
            raise ShardlineError(
                f"{results[0][1]}: the labels here ({', '.join(sorted(gold)[:9])}) are none of the model's "
                f"({', '.join(self._head.labels[:9])}). If they are numbers, name them with the dataset's `tag_names`."
            )
        super().write_predictions(results, path)

    def prediction(self, record: Record, results: list[Array]) -> dict[str, Any]:
        return self._best(results[0])

    def answer(self, model: Loaded, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        """A tab parts the two texts of a pair."""
        pairs = (text.partition("\t") for text in texts)
        for (chances,) in model.run([LabelledText(first, second or None, "") for first, _, second in pairs]):
            yield self._best(chances)

    def _best(self, chances: Array) -> dict[str, Any]:
        return {"label": self._head.labels[int(chances.argmax())], "confidence": round(float(chances.max()), 4)}
