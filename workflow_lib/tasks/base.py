"""Defines the interface between the pipeline and a task. This module does not import torch.

A record is one item of a dataset, and a sample is a tokenized model input that is made from records. A training's
identity is the digest of all that decides its result, so a change to any part of it causes a new training.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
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
    from workflow_lib.scoring.calibration import JudgedPredictions
    from workflow_lib.scoring.label_issues import LabelIssue
    from workflow_lib.scoring.scorecard import RecordScore
    from workflow_lib.shards.cache import Sample
    from workflow_lib.shards.cache_reader import CacheReader
    from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder
    from workflow_lib.tasks.learner import Learner


class HeadNeedsDataError(Exception):
    """Raised by `stand_in_head` when a task cannot describe its head without reading the training data."""


class Head(FrozenModel):
    """Describes a model's output layer. It is stored with the run, and is part of the training's identity."""

    labels: list[str]
    """The name of each output, in order. Empty for a head that predicts tokens or numbers."""
    inherited: bool
    """Whether the base model's pretrained head is kept. If not, a new one is initialised."""
    details: dict[str, Any] = Field(default_factory=dict)
    """Any other JSON values that the task's learner needs, such as statistics of the training data."""


class Scorer(ABC):
    """Computes a task's metrics on a held-out split.

    In every method, `gold` is the split's reference records, and `predictions` is a JSON Lines file with one line for
    each record, in the same order. The primary metric is the first that `headline` returns.
    """

    analysis_template: ClassVar[str | None] = None
    """The HTML template, in `report/templates`, that shows the result of `analyse`.

    With None, the report lists the records that scored worst.
    """
    breakdown_by: ClassVar[str] = "type"
    """What a row of the `breakdown` table stands for. It is the heading of the table's first column."""
    lower_is_better = False
    """Whether a lower primary metric is better."""
    exponential = False
    """Whether the primary metric is the exponential of the ratio that `terms` defines, as perplexity is."""
    counts_tokens: ClassVar[bool] = False
    """Whether the primary metric is a mean over tokens, and so cannot be compared across tokenizers."""

    @abstractmethod
    def score(self, gold: Iterable[Record], predictions: Path) -> dict[str, Any]:
        """Returns all metrics of a split, as the JSON values that go into `metrics.json`."""

    def analyse(self, gold: Iterable[Record], predictions: Path, trained_on: Iterable[Record]) -> dict[str, Any]:
        """Returns an error analysis for the report. `trained_on` is the training records.

        Quoted text must go under the key `examples`, which is emptied for a sensitive dataset.
        """
        return {}

    def find_label_issues(self, gold: Iterable[Record], predictions: Path) -> Iterator[LabelIssue]:
        """Yields the gold labels that out-of-fold predictions disagree with, each with how likely it is to be wrong."""
        return iter(())

    def judge_predictions(self, gold: Iterable[Record], predictions: Path) -> JudgedPredictions:
        """Returns each prediction's confidence and whether it is right, in a task that has confidences."""
        raise NotImplementedError

    def warnings(self, gold: Iterable[Record], predictions: Path, head: Head) -> Iterator[str]:
        """Yields each reason why the scores may mislead. Raises `ShardlineError` if they are invalid."""
        return iter(())

    def terms(self, gold: Iterable[Record], predictions: Path) -> Iterator[RecordScore]:
        """Yields each record's numerator and denominator of the primary metric, which is the ratio of their sums.

        The paired test between two runs resamples these terms. A scorer that yields none gets no paired test.
        """
        return iter(())

    def interval(self, metrics: dict[str, Any]) -> list[float] | None:
        """Returns the primary metric's confidence interval from the result of `score`, or None if there is none."""
        return None

    @abstractmethod
    def headline(self, metrics: dict[str, Any]) -> dict[str, float]:
        """Picks the few summary metrics from the result of `score`, by display name, with the primary one first."""

    def breakdown(self, metrics: dict[str, Any]) -> dict[str, dict[str, float]]:
        """Returns a table for the report from the result of `score`, as `{row name: {column name: value}}`."""
        return {}


class TaskSettings(Settings):
    """The `task` block of a run. Each task subclasses it, to add settings and build its encoder, learner and scorer.

    Overrides import their heavy modules inside the method. Reading a config then loads no torch, and editing such a
    module reruns only the stages that call the method.
    """

    reads: ClassVar[tuple[type[RecordContent], ...]]
    """The types of record content that the task accepts. A dataset of any other type is refused."""
    chats: ClassVar[bool] = False
    """Whether the task renders conversations, so that the tokenizer needs a chat template."""
    needs_baseline: ClassVar[bool] = False
    """Whether the loss needs each sample's scores under the starting model, as DPO needs reference log-probs.

    A task in which this depends on the settings overrides it with a property.
    """
    result_version: ClassVar[int] = 1
    """A part of each training's identity. Increase it when a change to the task's code changes what a model learns."""
    metrics: ClassVar[tuple[str, ...]] = ("loss",)
    """The validation metrics that can select a checkpoint, the default first: `loss` or keys of `Learner.measure`.

    The loss can always select one, even if it is not listed. Higher is better, except for the loss.
    """
    cross_validates: ClassVar[bool] = False
    """Whether the task takes `data.folds`. Every record must then give a sample, and no sample hold two records."""
    has_confidences: ClassVar[bool] = False
    """Whether the task's answers are entities or a label with a confidence, which one forward pass gives.

    Its scorer must then have `judge_predictions`, and its `Learner.answer` must use only `predict_contents`.
    """
    encoding_keys: ClassVar[tuple[str, ...]] = ()
    """The names of the settings that `encoder` reads. Runs that agree on these settings share a token cache."""
    prediction_keys: ClassVar[tuple[str, ...]] = ()
    """The names of the settings that only the `predict` stage reads. Changing one does not retrain."""

    kind: str
    """The task to train, such as `ner` or `sft`."""
    extra: dict[str, Any] = Field(default_factory=dict)
    """Free-form settings for a task that a plugin defines."""

    @property
    def modalities(self) -> list[str]:
        """The kinds of input that the model takes besides text, such as `image`."""
        return []

    @property
    def vision_source(self) -> ModelSource | None:
        """The vision model to fetch along with the base model, or None if the task needs none."""
        return None

    @property
    def num_generated_examples(self) -> int:
        """For how many of a held-out split's first records `Learner.generate_examples` is called."""
        return 0

    def takes_json(self, row: dict[str, Any]) -> bool:
        """Returns whether `Learner.answer` reads a text that is this JSON object by its fields, and not as prose."""
        return bool(self.modalities)

    def rename_labels(self, labels: Iterable[str]) -> set[str]:
        """Returns the names under which the predictions give these labels of the model."""
        return set(labels)

    def for_dataset(self, head: Head, labels: Collection[str]) -> Self:
        """Returns the settings that predict a held-out split of a training dataset, which has these labels."""
        return self

    def for_encoding(self) -> Self:
        """Returns a copy in which every setting that does not affect the token cache has its default."""
        return self.model_validate({key: getattr(self, key) for key in ("kind", "extra", *self.encoding_keys)})

    @property
    def reads_neighbours(self) -> bool:
        """Whether a sample holds text of its document's other records, so that a fold must take whole documents."""
        return False

    @property
    def passes_per_batch(self) -> int:
        """How many forward and backward passes `Learner.list_passes` makes of a micro-batch."""
        return 1

    @property
    def changes_embeddings(self) -> bool:
        """Whether the task's model computes the `inputs_embeds` of text itself, which a pipeline's stages cannot."""
        return False

    def for_training(self) -> Self:
        """Returns a copy in which the `prediction_keys`, which do not affect training, have their defaults."""
        return self.model_validate(self.model_dump(exclude=set(self.prediction_keys)))

    def for_analysis(self) -> Self:
        """Returns the settings of `for_training`, and those that `rename_labels` reads."""
        return self.for_training()

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        """Returns the object that tokenizes this task's records into samples."""
        raise NotImplementedError

    def own_tokens(self, sample: Sample) -> Array:
        """Returns the token ids by which the data diagnostics compare a sample with others: by default, all."""
        from workflow_lib.shards.cache import INPUT_IDS

        return sample.fields[INPUT_IDS]

    def trained_tokens(self, sample: Sample) -> Sequence[Array]:
        """Returns the runs of token ids that the model learns to produce for a sample, for the data diagnostics.

        A task that predicts no text, such as classification, returns none.
        """
        return []

    def data_warnings(self, data: CacheReader) -> Iterator[str]:
        """Yields a warning for each problem that these settings have with an encoded split."""
        return iter(())

    def head(self, base_config: dict[str, Any], data: Sequence[CacheReader], tokenizer: TokenizerMetadata) -> Head:
        """Chooses the output head, from the base model's `config.json` and the encoded training splits.

        With empty `data` nothing will be trained, so it describes the base model's existing head, or raises.
        """
        raise NotImplementedError

    def stand_in_head(self, base_config: dict[str, Any], tokenizer: TokenizerMetadata) -> Head:
        """Returns a placeholder head with the real head's modules, for `shardline check`, which reads no data."""
        raise HeadNeedsDataError

    def runs_in_transformers(self, head: Head) -> bool:
        """Returns whether plain transformers gets the same answers from the exported model.

        If not, the model is exported so that plain transformers refuses to load it.
        """
        return True

    def learner(self, head: Head) -> Learner:
        """Returns the object that builds the model with `head`, collates its batches and makes its predictions."""
        raise NotImplementedError

    def scorer(self) -> Scorer:
        """Returns the object that scores this task's predictions on held-out splits."""
        raise NotImplementedError


TASKS = Registry[TaskSettings]("workflow_lib.tasks", key="kind")
"""The registry from each `task.kind` to its settings class. Plugins add to it with `@TASKS.register(kind)`."""
AnyTask = Annotated[SerializeAsAny[TaskSettings], BeforeValidator(TASKS.parse)]
"""The type of a pydantic field that parses a `task` block into the settings class of its `kind`."""
