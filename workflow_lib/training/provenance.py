"""`provenance.json`: what a checkpoint or a model was made from."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import PurePosixPath
from typing import Any, Self

from pydantic import field_validator, model_validator

from workflow_lib.core.redaction import redact_download_url, redact_settings
from workflow_lib.core.settings import FrozenModel, VersionedModel
from workflow_lib.models.settings import FetchMetadata
from workflow_lib.shards.manifest import RawFile, ShardInfo
from workflow_lib.training.environment import HardwareInfo, SoftwareInfo
from workflow_lib.training.spec import RunLocation, TokenizedDataset

LOOP_VERSION = 2
"""Raised with a fix that changes the result of only some runs. `corrections.py` says which."""


class TrainingSegment(FrozenModel):
    """The steps trained by one attempt."""

    attempt: int
    first_step: int
    last_step: int
    began: datetime
    ended: datetime
    parallel: dict[str, Any]
    batching: dict[str, Any]
    device: str
    precision: str
    kernels: tuple[str, ...] = ()
    """The fused ones that ran."""
    threads: int
    hardware: HardwareInfo
    slurm_job: str | None
    software: SoftwareInfo
    loop_version: int = 1

    @property
    def config_blocks(self) -> dict[str, Any]:
        """As blocks of a run."""
        return {"parallel": self.parallel, "batching": self.batching}


class DatasetProvenance(FrozenModel):
    name: str
    split: str
    files: list[RawFile]
    shards: list[ShardInfo]
    samples: int
    content: str
    consumed_samples: int = 0
    """By this identity's steps so far. Those before `resumed_from` are in its own record."""
    consumed_tokens: int = 0

    @field_validator("files")
    @classmethod
    def _redact_urls(cls, files: list[RawFile]) -> list[RawFile]:
        """Token caches and provenance of version 1 name a download by its whole URL."""
        return [
            file.model_copy(update={"name": redact_download_url(file.name, file.sha256)}) if file.is_url else file
            for file in files
        ]

    @classmethod
    def from_training_data(cls, data: TokenizedDataset, consumed_samples: int = 0, consumed_tokens: int = 0) -> Self:
        cache = data.cache
        return cls(
            name=cache.dataset,
            split=cache.split,
            files=cache.sources,
            shards=cache.shards,
            samples=cache.num_samples,
            content=data.content,
            consumed_samples=consumed_samples,
            consumed_tokens=consumed_tokens,
        )


class Provenance(VersionedModel):
    format_version: int = 2
    identity: str
    run: str
    """Its name in `config`."""
    step: int
    steps: int
    consumed_samples: int
    resumable: bool
    """Whether it holds the optimizer's state."""
    final: bool
    """Whether training ended here, at its last step or early."""
    plan: str
    datasets: list[DatasetProvenance]
    selected_on: list[DatasetProvenance]
    """The held-out data, where it picked the model."""
    weights: FetchMetadata
    tokenizer: FetchMetadata
    labels: list[str]
    config: dict[str, Any]
    location: RunLocation
    stretches: list[TrainingSegment]
    files: dict[str, str]
    """The digest of every other file in this folder."""
    resumed_from: "Provenance | None"
    initialised_from: "Provenance | None"
    """Parents are held whole, so that a folder explains itself wherever it is copied."""

    @model_validator(mode="before")
    @classmethod
    def _upgrade_from_v1(cls, fields: Any) -> Any:
        """Reads version 1, whose config held whole URLs, as version 2."""
        if not isinstance(fields, dict) or "config" not in fields:
            return fields
        return fields | {"format_version": 2, "config": redact_settings(fields["config"])}

    @field_validator("files")
    @classmethod
    def _reject_path_traversal(cls, files: dict[str, str]) -> dict[str, str]:
        """A received checkpoint must not make a store link or copy files elsewhere."""
        if any(name.startswith("/") or ".." in PurePosixPath(name).parts for name in files):
            raise ValueError("names a file outside its folder")
        return files

    @property
    def run_config(self) -> dict[str, Any]:
        """Its run's block."""
        return dict(self.config["runs"][self.run])

    @property
    def parent_step(self) -> int:
        return self.resumed_from.step if self.resumed_from else 0

    @property
    def segments_since_parent(self) -> list[TrainingSegment]:
        return [stretch for stretch in self.stretches if stretch.first_step > self.parent_step]

    def lineage(self) -> Iterator["Provenance"]:
        """Itself, then its ancestors. A resumed run's base weights are its parent's too."""
        yield self
        if parent := self.resumed_from or self.initialised_from:
            yield from parent.lineage()

    def uncommitted_diffs(self) -> dict[str, str]:
        """Returns the uncommitted diffs by their digest, where it was read from a file of version 1."""
        return {
            k: v
            for each in self.lineage()
            for stretch in each.stretches
            for k, v in stretch.software.uncommitted_diffs().items()
        }
