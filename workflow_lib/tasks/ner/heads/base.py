"""What a head does: targets from gold spans, a loss from the classifier's outputs, and spans from its scores."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array
from workflow_lib.core.tagged_text import Span
from workflow_lib.tasks.learner import TaskOutput
from workflow_lib.tasks.ner import NerSettings
from workflow_lib.tasks.ner.encode import SampleWords
from workflow_lib.tasks.ner.head_config import NerHeadConfig
from workflow_lib.tasks.ner.predictions import NerPrediction

HeadScores = tuple[Array, ...]


class NerHead(ABC):
    uses_right_context: ClassVar[bool] = False
    """Whether it also gets a row for each word in the context after a window's own."""

    def __init__(self, settings: NerSettings, output_names: list[str], config: NerHeadConfig) -> None:
        self.settings = settings
        self.output_names = output_names
        self.config = config
        self.type_ids = {label: number for number, label in enumerate(config.types)}

    def build_module(self) -> nn.Module | None:
        """Its own parameters, beyond the classifier's."""
        return None

    @abstractmethod
    def collate_targets(self, samples: Sequence[SampleWords]) -> Batch: ...

    @abstractmethod
    def forward(self, word_outputs: Tensor, batch: Batch, module: Any) -> TaskOutput:
        """The first of its scores has a row for each owned word. Any others hold for all words."""

    @abstractmethod
    def decode(self, records: Sequence[HeadScores]) -> list[NerPrediction]:
        """For whole records, whose windows' rows are joined."""

    def filter_known_types(self, spans: Iterable[Span]) -> list[Span]:
        """Held-out data may have types that the head lacks. They are no target, and count as missed."""
        return [span for span in spans if span.label in self.type_ids]
