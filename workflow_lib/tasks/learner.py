"""The part of a task that needs torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from workflow_lib.batching.generator import Batch
from workflow_lib.core.records import Record, TaggedText
from workflow_lib.models.loading import Pretrained
from workflow_lib.models.rows import Rows
from workflow_lib.shards.cache import Sample


class Output(NamedTuple):
    loss: Tensor
    """Summed over the batch's targets, never averaged."""
    scores: tuple[Tensor, ...]
    """Detached. What predictions are made from."""


class TaskModel(nn.Module):
    """Called with one micro-batch, it returns an `Output`. All its parameters are in `net`."""

    def __init__(self, net: PreTrainedModel) -> None:
        super().__init__()
        self.net = net


class Learner(ABC):
    @abstractmethod
    def build_model(self, base: Pretrained) -> TaskModel:
        """For training: the base model with this run's head."""

    @abstractmethod
    def load_model(self, trained: Pretrained) -> TaskModel: ...

    @abstractmethod
    def collate(self, samples: Sequence[Sample], rows: Rows) -> Batch:
        """NumPy arrays. With no samples, a batch whose loss is zero."""

    @abstractmethod
    def split_scores(self, samples: Sequence[Sample], scores: Sequence[Tensor]) -> list[Any]:
        """A micro-batch's scores as one small, picklable value per sample."""

    def measure(self, samples: Sequence[Sample], results: Sequence[Any]) -> dict[str, float]:
        """The task's `metrics` during training, from samples in source order and their `split_scores`."""
        return {}

    @abstractmethod
    def write_predictions(self, results: Iterable[tuple[Record, str, list[Any]]], path: Path) -> None:
        """From each record, its source, and the values of its samples."""

    @abstractmethod
    def read_text(self, text: str) -> TaggedText:
        """New text as a record's content."""

    @abstractmethod
    def answer(self, content: TaggedText, results: list[Any]) -> dict[str, Any]:
        """What `shardline predict` says of that text, from the values of its samples."""
