"""What a run is, and the identity that follows from it."""

from typing import Any

from pydantic import ConfigDict

from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.digests import digest_value
from workflow_lib.core.settings import FrozenModel, VersionedModel
from workflow_lib.models.packable import explain_unpackable
from workflow_lib.models.settings import TokenizerMetadata, WeightsMetadata
from workflow_lib.shards.cache import CacheManifest
from workflow_lib.tasks.base import AnyTask, Head
from workflow_lib.training.settings import TrainingSettings

RESULT_VERSION = 1
"""Raised when a change to the loop changes its numbers. The stored loss curves in the tests say when."""


class TokenizedDataset(FrozenModel):
    cache: CacheManifest
    content: str
    """A digest of the tokens and labels alone."""


class ParentCheckpoint(FrozenModel):
    """The checkpoint of another identity that a run goes on from."""

    identity: str
    step: int
    consumed_samples: int
    files: dict[str, str]


class RunLocation(FrozenModel):
    """Where a run was planned. The other two may be relative to `project`."""

    project: str
    results: str
    store: str


class PartialRunSpec(VersionedModel):
    """The part of a `RunSpec` that can be read without its task's plugin."""

    model_config = ConfigDict(extra="ignore")

    format_version: int = 2
    run: str
    data: list[TokenizedDataset]
    weights: WeightsMetadata
    parent: ParentCheckpoint | None
    config: dict[str, Any]


class RunSpec(VersionedModel):
    format_version: int = 2
    data: list[TokenizedDataset]
    plan: str
    steps: int
    longest: int
    """The most tokens in a training sample."""
    weights: WeightsMetadata
    overrides: dict[str, Any]
    tokenizer: TokenizerMetadata
    task: AnyTask
    head: Head
    training: TrainingSettings
    selection: str | None
    """A digest of the validation data and rule, where they pick the model."""
    parent: ParentCheckpoint | None
    plugin_code: str | None
    plugin_imports: str | None = None
    """A digest of the user's other modules that its plugins import."""
    replaces: str | None = None
    """The identity of an earlier training of the same run, which a fault that is now fixed made wrong."""
    run: str
    location: RunLocation
    config: dict[str, Any]
    """The run and its datasets, resolved, as they stood when the identity was first planned."""

    @property
    def parent_step(self) -> int:
        return self.parent.step if self.parent else 0

    @property
    def hf_config(self) -> dict[str, Any]:
        """The base model's config, with the run's overrides."""
        return self.weights.config | self.overrides

    @property
    def unpackable_reason(self) -> str | None:
        """Why this run's micro-batches cannot be packed."""
        return explain_unpackable(self.hf_config, self.longest)

    def resolve_batching(self, settings: BatchingSettings) -> BatchingSettings:
        """Where the model cannot pack, the same steps go into padded micro-batches."""
        return (
            settings.model_copy(update={"strategy": "padded"})
            if settings.packed and self.unpackable_reason
            else settings
        )

    @property
    def identity(self) -> str:
        """Of what decides the result. Defaults are left out, so a new setting changes no old identity."""
        return digest_value(
            {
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
            | self.model_dump(include={"plugin_imports", "replaces"}, exclude_none=True)
        )[:16]


class PlanMetadata(VersionedModel):
    """A run's `plan.json`: the way from its name to its place in the store."""

    identity: str
    fingerprint: str
    steps: int
    samples: int
    tokens: int
