"""What the pipeline asks of a task. Nothing here imports torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, SerializeAsAny

from workflow_lib.core.content import RecordContent
from workflow_lib.core.records import Record
from workflow_lib.core.registry import Registry
from workflow_lib.core.settings import FrozenModel, Settings

if TYPE_CHECKING:
    from workflow_lib.core.arrays import Array
    from workflow_lib.models.settings import ModelSource, TokenizerMetadata
    from workflow_lib.scoring.scorecard import RecordScore
    from workflow_lib.shards.cache import Sample
    from workflow_lib.shards.cache_reader import CacheReader
    from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder
    from workflow_lib.tasks.learner import Learner


class HeadNeedsDataError(Exception):
    pass


class Head(FrozenModel):
    labels: list[str]
    """What each output means."""
    inherited: bool
    """Whether the base model's own head is kept."""
    details: dict[str, Any] = Field(default_factory=dict)
    """Whatever else the task fitted to the training data."""


class Scorer(ABC):
    analysis_template: ClassVar[str | None] = None
    """In `report/templates`: shows what `analyse` gives."""
    breakdown_by: ClassVar[str] = "type"
    lower_is_better = False
    """Of the main number."""
    exponential = False
    """Whether that is the exponential of its terms' ratio."""
    counts_tokens: ClassVar[bool] = False
    """Whether it is a mean over tokens, and so means nothing beside another tokenizer's."""

    @abstractmethod
    def score(self, gold: Iterable[Record], predictions: Path) -> dict[str, Any]: ...

    def analyse(self, gold: Iterable[Record], predictions: Path, trained_on: Iterable[Record]) -> dict[str, Any]:
        """What went wrong, for the report. Text goes under `examples`, which a sensitive dataset's report lacks."""
        return {}

    def warnings(self, gold: Iterable[Record], predictions: Path, head: Head) -> Iterator[str]:
        """Yields what makes the scores misleading. Raises a `ShardlineError` where they would mean nothing."""
        return iter(())

    def terms(self, gold: Iterable[Record], predictions: Path) -> Iterator[RecordScore]:
        """Each record's part in the main number. Without them there is no paired test."""
        return iter(())

    def interval(self, metrics: dict[str, Any]) -> list[float] | None:
        """The main number's confidence interval."""
        return None

    @abstractmethod
    def headline(self, metrics: dict[str, Any]) -> dict[str, float]:
        """The few numbers for a summary, the main one first."""

    def breakdown(self, metrics: dict[str, Any]) -> dict[str, dict[str, float]]:
        """Rows of a table for the report."""
        return {}


class TaskSettings(Settings):
    reads: ClassVar[tuple[type[RecordContent], ...]]
    """What its datasets may hold."""
    chats: ClassVar[bool] = False
    """Whether the tokenizer needs a chat template."""
    needs_baseline: ClassVar[bool] = False
    """Whether its loss measures against the untrained model's scores."""
    result_version: ClassVar[int] = 1
    """Raised when a change to the task's code changes what it learns."""
    metrics: ClassVar[tuple[str, ...]] = ("loss",)
    """What `Learner.measure` gives, the default first. Higher is better, except for the loss."""
    encoding_keys: ClassVar[tuple[str, ...]] = ()
    """The settings that `encoder` reads. Runs that agree on them share a token cache."""
    prediction_keys: ClassVar[tuple[str, ...]] = ()
    """The settings that only `predict` reads. Changing one does not retrain."""

    kind: str
    """The task."""
    extra: dict[str, Any] = Field(default_factory=dict)
    """A plugin task's own settings."""

    @property
    def modalities(self) -> list[str]:
        """What its model takes beside text."""
        return []

    @property
    def vision_source(self) -> ModelSource | None:
        """A second model, which is fetched along with the first."""
        return None

    def for_encoding(self) -> Self:
        return self.model_validate({key: getattr(self, key) for key in ("kind", "extra", *self.encoding_keys)})

    def for_training(self) -> Self:
        return self.model_validate(self.model_dump(exclude=set(self.prediction_keys)))

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        raise NotImplementedError

    def trained_tokens(self, sample: Sample) -> Sequence[Array]:
        """The stretches of text that the model learns to give, where that is what it learns."""
        return []

    def data_warnings(self, data: CacheReader) -> Iterator[str]:
        """What these settings cannot do with a split."""
        return iter(())

    def head(self, base_config: dict[str, Any], data: Sequence[CacheReader], tokenizer: TokenizerMetadata) -> Head:
        """For the training data. With none, the model's own."""
        raise NotImplementedError

    def stand_in_head(self, base_config: dict[str, Any], tokenizer: TokenizerMetadata) -> Head:
        """For `shardline check`, which reads no data: one that gives the model the same modules."""
        raise HeadNeedsDataError

    def runs_in_transformers(self, head: Head) -> bool:
        """Whether plain transformers gets the same answers from the exported model. If not, it cannot load it."""
        return True

    def learner(self, head: Head) -> Learner:
        raise NotImplementedError

    def scorer(self) -> Scorer:
        raise NotImplementedError


TASKS = Registry[TaskSettings]("workflow_lib.tasks", key="kind")
AnyTask = Annotated[SerializeAsAny[TaskSettings], BeforeValidator(TASKS.parse)]
