"""One label for a text, or for a pair of texts."""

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
IMBALANCE_THRESHOLD = 0.9


@TASKS.register("classification")
class ClassificationSettings(TaskSettings):
    reads = (LabelledText,)
    metrics = ("accuracy", "macro_f1")

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        from workflow_lib.tasks.classification.encode import ClassificationEncoder

        return ClassificationEncoder(setup)

    def data_warnings(self, data: CacheReader) -> Iterator[str]:
        counts, cache = np.bincount(data.read_values(LABEL)), data.cache
        if (share := counts.max() / counts.sum()) >= IMBALANCE_THRESHOLD:
            label = cache.labels[counts.argmax()]
            yield f"{cache.name}: {share:.0%} are '{label}', so always saying that scores well."

    def head(self, base_config: dict[str, Any], data: Sequence[CacheReader], tokenizer: TokenizerMetadata) -> Head:
        """Keeps the model's own head where it has exactly these labels."""
        names, id2label = base_config.get("architectures") or [], base_config.get("id2label") or {}
        has_head = any(name.endswith("ForSequenceClassification") for name in names)
        own = [id2label[number] for number in sorted(id2label, key=int)] or ["LABEL_0", "LABEL_1"]
        needed = sorted({label for reader in data for label in reader.cache.labels})
        if base_config.get("is_encoder_decoder"):
            raise ShardlineError("An encoder-decoder classifies by generating. Use `kind: seq2seq`, with `choices`.")
        if has_head and (not data or set(own) == set(needed)):
            return Head(labels=own, inherited=True)
        if not data:
            raise ShardlineError(f"The model ({', '.join(names)}) is no trained classifier. Train it for some steps.")
        if len(needed) < 2:
            raise ShardlineError(f"Every training sample has the label '{needed[0]}'. Check the dataset's `fields`.")
        return Head(labels=needed, inherited=False)

    def stand_in_head(self, base_config: dict[str, Any], tokenizer: TokenizerMetadata) -> Head:
        return self.head(base_config | {"architectures": ["ForSequenceClassification"]}, [], tokenizer)

    def learner(self, head: Head) -> Learner:
        from workflow_lib.tasks.classification.model import ClassificationLearner

        return ClassificationLearner(head)

    def scorer(self) -> Scorer:
        from workflow_lib.tasks.classification.score import ClassificationScorer

        return ClassificationScorer()
