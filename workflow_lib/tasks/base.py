"""What the pipeline asks of a task. Nothing here imports torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, SerializeAsAny

from workflow_lib.core.records import Record
from workflow_lib.core.registry import Registry, code_of
from workflow_lib.core.settings import Frozen, Settings

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from workflow_lib.models.settings import TokenizerReceipt
    from workflow_lib.scoring.resampling import Comparison
    from workflow_lib.shards.cache import CacheReader, Fields, Sample
    from workflow_lib.tasks.learner import Learner


class Head(Frozen):
    labels: list[str]
    """What each output means."""
    inherited: bool
    """Whether the base model's own head is kept."""
    details: dict[str, Any] = Field(default_factory=dict)
    """Whatever else the task fitted to the training data."""


class Encoder(ABC):
    """Turns records into integer fields for the token cache."""

    dtypes: dict[str, str]
    counts: Counter[str]
    """Whatever had to be split, cut or replaced so far."""

    @abstractmethod
    def encode(self, records: Sequence[Record]) -> Iterator[list[Fields]]:
        """The samples of each record. Each has `input_ids` and `targets`."""

    @abstractmethod
    def trained_text(self, sample: Sample) -> str:
        """What the loss is taken on, for a person to read."""


class Scorer(ABC):
    analysis_template: ClassVar[str | None] = None
    """In `report/templates`: shows what `analyse` gives."""

    @abstractmethod
    def score(self, gold: Iterable[Record], predictions: Path) -> dict[str, Any]: ...

    def analyse(self, gold: Iterable[Record], predictions: Path, trained_on: Iterable[Record]) -> dict[str, Any]:
        """What went wrong, for the report."""
        return {}

    def compare(self, gold: Iterable[Record], predictions: Path, others: Path) -> Comparison | None:
        """A paired test of the main number."""
        return None

    def interval(self, metrics: dict[str, Any]) -> list[float] | None:
        """The main number's confidence interval."""
        return None

    @abstractmethod
    def headline(self, metrics: dict[str, Any]) -> dict[str, float]:
        """The few numbers for a summary, the main one first."""

    @abstractmethod
    def breakdown(self, metrics: dict[str, Any]) -> dict[str, dict[str, float]]:
        """Rows of a table for the report."""


class TaskSettings(Settings):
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

    def for_encoding(self) -> Self:
        return self.model_validate({key: getattr(self, key) for key in ("kind", *self.encoding_keys)})

    def for_training(self) -> Self:
        return self.model_validate(self.model_dump(exclude=set(self.prediction_keys)))

    def code(self, *modules: str) -> list[Path]:
        """These files and folders of the task's, or all its code where it is laid out otherwise."""
        home = code_of(self)
        paths = [home / module for module in modules]
        return paths if all(path.exists() for path in paths) else [home]

    def encoder(self, tokenizer: Tokenizer, receipt: TokenizerReceipt, labels: list[str], cutoff_len: int) -> Encoder:
        raise NotImplementedError

    def data_warnings(self, data: CacheReader) -> Iterator[str]:
        """What these settings cannot do with a split."""
        return iter(())

    def head(self, base_config: dict[str, Any], data: Sequence[CacheReader]) -> Head:
        """For the training data. With none, the model's own."""
        raise NotImplementedError

    def learner(self, head: Head) -> Learner:
        raise NotImplementedError

    def scorer(self) -> Scorer:
        raise NotImplementedError


TASKS = Registry[TaskSettings]("workflow_lib.tasks", key="kind")
AnyTask = Annotated[SerializeAsAny[TaskSettings], BeforeValidator(TASKS.parse)]
