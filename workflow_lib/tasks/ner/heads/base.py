"""What a head does: targets from gold spans, a loss from the classifier's outputs, and spans from its scores."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array
from workflow_lib.core.tagged import Span
from workflow_lib.tasks.learner import Output
from workflow_lib.tasks.ner import NerSettings
from workflow_lib.tasks.ner.encode import Words
from workflow_lib.tasks.ner.head import HeadShape
from workflow_lib.tasks.ner.predictions import Prediction

Scores = tuple[Array, ...]


class NerHead(ABC):
    reads_context: ClassVar[bool] = False
    """Whether it also gets a row for each word in the context after a window's own."""

    def __init__(self, settings: NerSettings, outputs: list[str], shape: HeadShape) -> None:
        self.settings = settings
        self.outputs = outputs
        self.shape = shape
        self.type_ids = {label: number for number, label in enumerate(shape.types)}

    def layer(self) -> nn.Module | None:
        """Its own parameters, beyond the classifier's."""
        return None

    @abstractmethod
    def targets(self, samples: Sequence[Words]) -> Batch: ...

    @abstractmethod
    def forward(self, rows: Tensor, batch: Batch, layer: Any) -> Output:
        """The first of its scores has a row for each owned word. Any others hold for all words."""

    @abstractmethod
    def decode(self, records: Sequence[Scores]) -> list[Prediction]:
        """For whole records, whose windows' rows are joined."""

    def known(self, spans: Iterable[Span]) -> list[Span]:
        """Held-out data may have types that the head lacks. They are no target, and count as missed."""
        return [span for span in spans if span.label in self.type_ids]
