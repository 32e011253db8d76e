"""Defines `RunSpec`, the record of a training's inputs, and the identity that is hashed from it.

The identity names the training's folder in the store, so runs with equal inputs share one training.
"""

from typing import Any

from pydantic import ConfigDict, Field

from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.digests import digest_value
from workflow_lib.core.settings import FrozenModel, VersionedModel
from workflow_lib.models.packable import explain_unpackable
from workflow_lib.models.settings import TokenizerMetadata, WeightsMetadata
from workflow_lib.shards.cache import CacheManifest
from workflow_lib.tasks.base import AnyTask, Head
from workflow_lib.training.settings import TrainingSettings

RESULT_VERSION = 1
"""A part of every identity, so that raising it makes every run train again.

Raise it when a change to the loop changes every run's numbers. tests/loss_curves.json shows when that happens.
"""


class TokenizedDataset(FrozenModel):
    """Describes one tokenized split that a training reads."""

    cache: CacheManifest
    """Lists the files of the split's tokens, and the raw files and shards that they came from."""
    content: str
    """The digest of the tokens and labels alone, whatever files they came from."""


class ParentCheckpoint(FrozenModel):
    """Describes the checkpoint of another training that `training.resume_from` names."""

    identity: str
    """The identity of the training that saved the checkpoint."""
    step: int
    consumed_samples: int
    """How many samples had been trained on by that step, with repeats."""
    files: dict[str, str]
    """The digest of each of the checkpoint's files."""


class RunLocation(FrozenModel):
    """Names the folders in which a run was planned. `results` and `store` may be relative to `project`."""

    project: str
    """The absolute path of the working directory."""
    results: str
    """The config's results folder."""
    store: str
    """The folder that holds all trainings, each in a subfolder that is named by its identity."""


class PartialRunSpec(VersionedModel):
    """Reads the fields of a stored `RunSpec` that do not need its task's plugin to be imported.

    Each field means the same as in `RunSpec`.
    """

    model_config = ConfigDict(extra="ignore")
    """Skips the stored fields that this class does not declare."""

    format_version: int = 2
    """The version of the file's format. The default is the newest that can be read, and must match `RunSpec`'s."""
    run: str
    data: list[TokenizedDataset]
    weights: WeightsMetadata
    parent: ParentCheckpoint | None
    config: dict[str, Any]


class RunSpec(VersionedModel):
    """Records everything that a training is made from. The store keeps it as `run.json`."""

    format_version: int = 2
    """The version of the file's format. A file with a higher version than this default is refused."""
    data: list[TokenizedDataset]
    """The train split of each dataset."""
    plan: str
    """The digest of the plan, which fixes the samples of every step."""
    steps: int
    """The number of planned steps, including those of `parent`."""
    longest: int
    """The number of tokens in the longest training or validation sample, and at most `cutoff_len`."""
    weights: WeightsMetadata
    """Describes the base model that training starts from: its origin, its files' digests and its config."""
    overrides: dict[str, Any]
    """The run's changes to the base model's config."""
    tokenizer: TokenizerMetadata
    task: AnyTask
    head: Head
    """Describes the task's output layer, such as its labels and whether the base model already has it."""
    training: TrainingSettings
    selection: str | None
    """The digest of the validation data and rule, if they decide when to stop or which step becomes the model."""
    parent: ParentCheckpoint | None
    """The checkpoint that `resume_from` names, or None."""
    plugin_code: str | None
    """The digests of the source of the run's task and model plugins, joined, or None if it uses neither."""
    plugin_imports: str | None = None
    """The digest of the user's other modules that those plugins import."""
    replaces: str | None = None
    """The identity of an earlier training of the same run, whose result a bug made wrong."""
    run: str
    """The name of the run that first planned this training."""
    location: RunLocation
    """The project's folders when this training was first planned."""
    config: dict[str, Any]
    """The resolved config of the run and its datasets, as it stood when this training was first planned."""

    @property
    def parent_step(self) -> int:
        """Returns the step of the checkpoint that `resume_from` named, or 0."""
        return self.parent.step if self.parent else 0

    @property
    def hf_config(self) -> dict[str, Any]:
        """Returns the base model's config, with the run's overrides applied."""
        return self.weights.config | self.overrides

    @property
    def unpackable_reason(self) -> str | None:
        """Returns why this run's micro-batches cannot be packed, or None if they can."""
        return explain_unpackable(self.hf_config, self.longest)

    def resolve_batching(self, settings: BatchingSettings) -> BatchingSettings:
        """Returns the settings, switched from packed to padded if the model cannot pack. The steps stay the same."""
        return settings.without_packing() if self.unpackable_reason else settings

    @property
    def identity(self) -> str:
        """Returns a hash of all that decides the result. Defaults are left out, so new settings change no old hash."""
        inputs: dict[str, Any] = {
            "data": [data.content for data in self.data],
            "plan": self.plan,
            "weights": self.weights.files,
            "overrides": self.overrides,
            "tokenizer": self.tokenizer.files["tokenizer.json"],
            "task": self.task.model_dump(mode="json", exclude_defaults=True),
            "head": self.head.model_dump(),
            "training": self.training.model_dump(mode="json", exclude_defaults=True, exclude={"resume_from"}),
            "selection": self.selection,
            "parent": self.parent and [self.parent.identity, self.parent.step],
            "plugin_code": self.plugin_code,
            "result_version": [RESULT_VERSION, self.task.result_version],
        }
        return digest_value(inputs | self.model_dump(include={"plugin_imports", "replaces"}, exclude_none=True))[:16]


class PlanMetadata(VersionedModel):
    """Leads from a run's name to its training in the store, and gives the plan's size. It is a run's `plan.json`."""

    identity: str
    """The name of the training's folder in the store."""
    fingerprint: str
    """A digest of the settings and raw files that the plan was made from, which shows whether it is out of date."""
    steps: int
    """The number of planned steps, including any that were done before `resume_from`."""
    samples: int
    """The number of samples in the planned steps, counted again in each epoch, without those before `resume_from`."""
    tokens: int
    """The number of tokens in the samples that `samples` counts."""
    passes: dict[str, float] = Field(default_factory=dict)
    """For each dataset, how many of those samples it gives, divided by the number of samples that it has."""
