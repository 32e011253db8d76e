"""The part of a task that needs torch."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import PreTrainedModel

from workflow_lib.batching.generator import Batch
from workflow_lib.core.content import RecordContent
from workflow_lib.core.files import atomic_file
from workflow_lib.core.records import Record
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.router_loss import RouterLoss
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.encoder import SampleEncoder
from workflow_lib.tasks.predictions import SHUFFLED

REFERENCE_LOG_PROBS = "baseline"
"""A sample's field, for a task that `needs_baseline`: what `split_scores` gave for the untrained model."""


class TaskOutput(NamedTuple):
    loss: Tensor
    """Summed over the batch's targets, never averaged."""
    scores: tuple[Tensor, ...]
    """Detached. What predictions are made from."""
    expert_counts: Tensor | None = None
    """In evaluation, for a model with a router loss: how many tokens each expert was sent."""


class MediaAblation(NamedTuple):
    """What `Learner.predict` gives for a sample with media: as it is, and with another sample's media."""

    original: Any
    shuffled: Any


class TaskModel(nn.Module):
    """Called with one micro-batch, it returns an `Output`. All its parameters are in `net`."""

    def __init__(self, net: PreTrainedModel) -> None:
        super().__init__()
        self.net = net
        self.router_loss: RouterLoss | None = None

    def enable_router_loss(self, coefficient: float) -> None:
        """Adds the router loss of a mixture of experts, for the tasks in which transformers does."""

    def check_architecture(self, model_name: str) -> None:
        """Raises where this kind of model would give a wrong loss in silence."""


@dataclass(frozen=True)
class InferenceContext:
    """A trained model, for new text."""

    net: PreTrainedModel
    encoder: SampleEncoder
    predict_contents: Callable[[Sequence[RecordContent]], list[list[Any]]]
    """For each content, what `Learner.predict` gives for each of its samples."""
    max_new_tokens: int


class Learner(ABC):
    @abstractmethod
    def build_model(self, base: ModelLoader) -> TaskModel:
        """For training: the base model with this run's head."""

    def load_model(self, trained: ModelLoader) -> TaskModel:
        return self.build_model(trained)

    @abstractmethod
    def collate(self, samples: Sequence[Sample], rows: SequenceCollator) -> Batch:
        """NumPy arrays. With no samples, a batch whose loss is zero."""

    def split_scores(self, samples: Sequence[Sample], scores: Sequence[Tensor]) -> list[Any]:
        """A micro-batch's scores as one small, picklable value per sample. By default, the rows of the first."""
        return list(scores[0].float().cpu().numpy())

    def measure(self, samples: Sequence[Sample], results: Sequence[Any]) -> dict[str, float]:
        """The task's `metrics` during training, from samples in source order and their `split_scores`."""
        return {}

    def predict(self, model: TaskModel, samples: Sequence[Sample], batch: Batch, tokenizer: Tokenizer) -> list[Any]:
        """A value per sample, after training."""
        return self.split_scores(samples, model(batch).scores)

    def prediction(self, record: Record, results: list[Any]) -> dict[str, Any]:
        """A line of the predictions, from the values of a record's samples. It may have none."""
        raise NotImplementedError

    def write_predictions(self, results: Iterable[tuple[Record, str, list[Any]]], path: Path) -> None:
        """From each record, its source, and the values of its samples."""
        with atomic_file(path) as file:
            for record, source, values in results:
                control = {}
                if values and isinstance(values[0], MediaAblation):
                    control = {SHUFFLED: self.prediction(record, [each.shuffled for each in values])}
                    values = [each.original for each in values]
                line = json.dumps({"source": source, **self.prediction(record, values), **control}, ensure_ascii=False)
                file.write(f"{line}\n".encode())

    @abstractmethod
    def answer(self, model: InferenceContext, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        """What `shardline predict` says of each text."""
