"""Defines what an NER head does: it builds targets, computes a loss, and decodes scores into entities.

A long record is split into windows, one for each sample. A window's target words are the ones that it is trained on and
predicts, and the words around them are only context.
"""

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
"""A head's scores for one sample or record: an array with a row per word, and then any arrays that all words share."""


class NerHead(ABC):
    """Turns a token classifier's outputs into a loss and into entities. `output_names` names those outputs."""

    uses_right_context: ClassVar[bool] = False
    """Whether `forward` also gets a row for each context word after a window's target words."""

    def __init__(self, settings: NerSettings, output_names: list[str], config: NerHeadConfig) -> None:
        self.settings = settings
        """The run's `task` block."""
        self.output_names = output_names
        self.config = config
        """The head's kind, entity types and sizes. It is not the transformers config."""
        self.type_ids = {label: index for index, label in enumerate(config.types)}
        """The index of each entity type that the head knows."""

    def build_module(self) -> nn.Module | None:
        """Returns a new module with the head's parameters beyond the classifier's, or None if it has none."""
        return None

    @abstractmethod
    def collate_targets(self, samples: Sequence[SampleWords]) -> Batch:
        """Returns the arrays that `forward` needs for its loss, built from the samples' reference entities."""

    @abstractmethod
    def forward(self, word_outputs: Tensor, batch: Batch, module: Any) -> TaskOutput:
        """Returns the summed loss and the `HeadScores`, given each word's outputs and the module of `build_module`."""

    @abstractmethod
    def decode(self, records: Sequence[HeadScores]) -> list[NerPrediction]:
        """Returns the entities of each record, from scores in which the rows of the record's windows are joined."""

    @abstractmethod
    def describe_decoding(self, module: Any) -> dict[str, Any]:
        """Returns, as JSON values, the numbers that an ONNX export needs to decode the classifier's outputs."""

    def list_missing_types(self, words: SampleWords) -> list[str]:
        """Returns the types that a sample's dataset does not annotate, and that any of its words may therefore have."""
        is_partial = self.config.has_missing_types and words.split_types
        return [label for label in self.type_ids if label not in words.split_types] if is_partial else []

    def has_partial_labels(self, samples: Iterable[SampleWords]) -> bool:
        """Returns whether any of the samples has an unknown word, or a type that is not annotated."""
        return any(words.unknown or self.list_missing_types(words) for words in samples)

    def filter_known_types(self, spans: Iterable[Span]) -> list[Span]:
        """Returns the spans whose type the head has. Held-out entities of other types are no target, and are missed."""
        return [span for span in spans if span.label in self.type_ids]
