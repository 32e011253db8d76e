"""Trains a transformers sequence classifier, on packed rows as well as on padded ones."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch.nn import functional
from transformers import AutoModelForSequenceClassification

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array
from workflow_lib.core.content import LabelledText, RecordContent
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.models.collator import IGNORE_INDEX, SequenceCollator
from workflow_lib.models.initialization import reset_head
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.packing import build_model_inputs
from workflow_lib.models.pooling import pool_first_tokens
from workflow_lib.scoring.classification import compute_classification_metrics
from workflow_lib.shards.cache import INPUT_IDS, TOKEN_TYPE_IDS, Sample
from workflow_lib.shards.sample_batch import gather_field, gather_label_names
from workflow_lib.tasks.base import Head
from workflow_lib.tasks.classification import LABEL, ClassificationSettings
from workflow_lib.tasks.learner import InferenceContext, Learner, TaskModel, TaskOutput


class SequenceClassifier(TaskModel):
    """Classifies each sequence from its first token in an encoder, or from its last token in a decoder.

    `net` is the wrapped transformers model.
    """

    def forward(self, batch: Batch) -> TaskOutput:
        """Returns the summed cross-entropy. The scores are each sample's class probabilities."""
        net, inputs = self.net, build_model_inputs(self.net, batch)
        if hasattr(net, "score"):  # a decoder, whose own forward would find the last token by the padding
            logits = net.score(net.base_model(**inputs)[0].flatten(0, 1)[batch["last_positions"]])  # type: ignore[operator]
        else:
            with pool_first_tokens(net, batch):
                logits = net(**inputs).logits[: len(batch["labels"])]
        loss = functional.cross_entropy(logits.float(), batch["labels"], reduction="sum", ignore_index=IGNORE_INDEX)
        return TaskOutput(loss, (logits.detach().float().softmax(-1),))


class ClassificationLearner(Learner):
    """The learner of the `classification` task.

    `head` is no layer, but the run's record of the class names and of whether the pretrained classifier is kept.
    """

    def __init__(self, head: Head) -> None:
        self._head = head
        self._label2id = {label: index for index, label in enumerate(head.labels)}

    def build_model(self, base: ModelLoader) -> TaskModel:
        """Loads the base model, with a newly initialised classifier unless the pretrained one is kept."""
        model = self.load_model(base)
        if not self._head.inherited:  # transformers loads a head of the same size even if its labels differ
            reset_head(model.net)
        return model

    def load_model(self, trained: ModelLoader) -> TaskModel:
        """Loads a classifier with this run's labels from the folder of `trained`, keeping its saved output layer."""
        names = {"id2label": dict(enumerate(self._head.labels)), "label2id": self._label2id}
        return SequenceClassifier(trained.load(AutoModelForSequenceClassification, **names))

    def collate(self, samples: Sequence[Sample], rows: SequenceCollator) -> Batch:
        """Builds a micro-batch. A sample whose label the head lacks adds nothing to the loss.

        `labels` has each sample's class index, and `last_positions` the position of its last token in the flattened
        input.
        """
        ids = gather_field(samples, INPUT_IDS)
        batch, starts = rows.collate(ids)
        labels = [self._label2id.get(label, IGNORE_INDEX) for label in gather_label_names(samples, LABEL)]
        batch |= rows.collate_token_types(gather_field(samples, TOKEN_TYPE_IDS))
        last_positions = starts + np.array(ids.lengths, dtype=np.int64) - 1
        return batch | {"last_positions": last_positions, "labels": np.array(labels, dtype=np.int64)}

    def measure(self, samples: Sequence[Sample], results: Sequence[Array]) -> dict[str, float]:
        """Returns the validation accuracy and macro F1."""
        predicted = (self._top_prediction(probs)["label"] for probs in results)
        scores = compute_classification_metrics(zip(gather_label_names(samples, LABEL), predicted, strict=True))
        return {name: scores[name] for name in ClassificationSettings.metrics}

    def write_predictions(self, results: Iterable[tuple[Record, str, list[Any]]], path: Path) -> None:
        """Writes the predictions file. Raises if the split and the model have no label in common.

        `results` has each record, its file and line as text, and a list that holds its class probabilities.
        """
        results = list(results)
        if not (gold := {record.content.label for record, *_ in results}) & self._label2id.keys():
            raise ShardlineError(
                f"{results[0][1]}: the split's labels ({', '.join(sorted(gold)[:9])}) are none of the model's "
                f"({', '.join(self._head.labels[:9])}). Name numeric labels with the dataset's `tag_names`."
            )
        super().write_predictions(results, path)

    def prediction(self, record: Record, results: list[Array]) -> dict[str, Any]:
        """Returns a record's line of the predictions file: the likeliest `label` and its `confidence`."""
        return self._top_prediction(results[0])

    def answer(self, model: InferenceContext, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Yields the likeliest `label` and its `confidence` for each text. A tab separates the two texts of a pair."""
        pairs = (text.partition("\t") for text in texts)
        contents = [LabelledText(first, second or None, "") for first, _, second in pairs]
        return (self._top_prediction(probs) for (probs,) in model.predict_contents(contents))

    def format_input(self, content: RecordContent) -> str:
        """Returns a record's text, in which a tab stands only between the two texts of a pair."""
        text = super().format_input(content)
        return text if isinstance(content, LabelledText) else text.replace("\t", " ")

    def _top_prediction(self, probs: Array) -> dict[str, Any]:
        return {"label": self._head.labels[int(probs.argmax())], "confidence": round(float(probs.max()), 4)}
