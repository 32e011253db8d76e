"""Registers the `classification` task: one label for a text, or for a pair of texts.

`encode` builds the samples, `model` has the loss and the predictions, and `score` has the metrics.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from workflow_lib.core.content import LabelledText
from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.tasks.base import TASKS, Head, Scorer, TaskSettings

if TYPE_CHECKING:
    from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder
    from workflow_lib.tasks.learner import Learner

LABEL = "label"
"""The sample field with the label's index in its own dataset's list of labels."""
IMBALANCE_THRESHOLD = 0.9
"""A split gets a warning if one label has at least this share of its samples."""


@TASKS.register("classification")
class ClassificationSettings(TaskSettings):
    """The settings of sequence classification, which has no options."""

    reads = (LabelledText,)
    """The types of record that the task accepts. A dataset of any other type is refused."""
    has_confidences = True
    """The predicted label has a confidence."""
    cross_validates = True
    """The task takes `data.folds`."""
    metrics = ("accuracy", "macro_f1")
    """The validation metrics that can select a checkpoint besides the loss, the default first.

    The scorer reports more than these.
    """

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        """Returns the encoder that turns each text or pair into one sample."""
        from workflow_lib.tasks.classification.encode import ClassificationEncoder

        return ClassificationEncoder(setup)

    def data_warnings(self, data: CacheReader) -> Iterator[str]:
        """Yields a warning if nearly all of a split's samples have the same label."""
        cache = data.cache
        counts = np.sum([np.bincount(ids, minlength=len(cache.labels)) for ids in data.iter_values(LABEL)], axis=0)
        if (share := counts.max() / counts.sum()) >= IMBALANCE_THRESHOLD:
            label = cache.labels[counts.argmax()]
            yield f"{cache.name}: {share:.0%} are '{label}', so always saying that scores well."

    def head(self, base_config: dict[str, Any], data: Sequence[CacheReader], tokenizer: TokenizerMetadata) -> Head:
        """Keeps the base model's classifier if it has exactly the data's labels, and otherwise describes a new one."""
        names, id2label = base_config.get("architectures") or [], base_config.get("id2label") or {}
        has_head = any(name.endswith("ForSequenceClassification") for name in names)
        pretrained = [id2label[index] for index in sorted(id2label, key=int)] or ["LABEL_0", "LABEL_1"]
        labels = sorted({label for reader in data for label in reader.cache.labels})
        if base_config.get("is_encoder_decoder"):
            raise ShardlineError("An encoder-decoder classifies by generating. Use `kind: seq2seq`, with `choices`.")
        if has_head and (not data or set(pretrained) == set(labels)):
            return Head(labels=pretrained, inherited=True)
        if not data:
            raise ShardlineError(f"The model ({', '.join(names)}) is not a trained classifier. Train it first.")
        if len(labels) < 2:
            raise ShardlineError(f"Every training sample has the label '{labels[0]}'. Check the dataset's `fields`.")
        return Head(labels=labels, inherited=False)

    def stand_in_head(self, base_config: dict[str, Any], tokenizer: TokenizerMetadata) -> Head:
        """Returns a placeholder head for `shardline check`, with the labels of the base model's config."""
        return self.head(base_config | {"architectures": ["ForSequenceClassification"]}, [], tokenizer)

    def learner(self, head: Head) -> Learner:
        """Returns the learner that trains a transformers sequence classifier."""
        from workflow_lib.tasks.classification.model import ClassificationLearner

        return ClassificationLearner(head)

    def scorer(self) -> Scorer:
        """Returns the scorer of accuracy and F1."""
        from workflow_lib.tasks.classification.score import ClassificationScorer

        return ClassificationScorer()
