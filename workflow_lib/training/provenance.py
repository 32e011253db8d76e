"""Defines `provenance.json`, which records the data, config, code and hardware behind a checkpoint or a model.

An attempt is one launch of a training's processes. The store keeps each training in a folder of its own.
"""

from collections.abc import Iterator
from datetime import datetime
from pathlib import PurePosixPath
from typing import Any, Self

from pydantic import field_validator, model_validator

from workflow_lib.core.redaction import redact_download_url, redact_settings
from workflow_lib.core.settings import FrozenModel, VersionedModel
from workflow_lib.models.settings import FetchMetadata
from workflow_lib.shards.manifest import RawFile, ShardInfo
from workflow_lib.training.environment import HardwareInfo, SiteInfo, SoftwareInfo
from workflow_lib.training.spec import RunLocation, TokenizedDataset

LOOP_VERSION = 2
"""The version of the train loop, which each segment records so that results of a known bug can be found.

Raise it with a fix that changes the result of only some runs, and describe those runs in upgrades.py.
"""


class TrainingSegment(FrozenModel):
    """Describes the consecutive steps that one attempt trained, and the settings and machines that it used."""

    attempt: int
    """The attempt's number, counted from 1."""
    first_step: int
    last_step: int
    """The last step that the attempt contributed. It is included, like `first_step`."""
    began: datetime
    """When the attempt's ranks started, in UTC, which is before they loaded the model."""
    ended: datetime
    """When `last_step` was saved, in UTC. The attempt may have run on."""
    parallel: dict[str, Any]
    """The run's `parallel` block as the attempt used it, with its defaults and without secrets."""
    batching: dict[str, Any]
    """The run's `batching` block as the attempt used it, so `padded` if the model could not be packed."""
    device: str
    """The GPU's model name, or "cpu"."""
    precision: str
    """The precision that was computed in: "fp32", "bf16" or "fp16", and never "auto"."""
    kernels: tuple[str, ...] = ()
    """The names of the fused kernels that ran."""
    compiled: bool = False
    """Whether the layers went through torch.compile."""
    threads: int
    """The number of torch's CPU threads on each rank."""
    hardware: HardwareInfo
    slurm_job: str | None
    """The id of the SLURM job, or None outside SLURM."""
    site: SiteInfo | None = None
    """Who trained, and in which environment. Files from before it was recorded have None."""
    software: SoftwareInfo
    loop_version: int = 1
    """The `LOOP_VERSION` that trained these steps. Files from before it was recorded have 1."""

    @property
    def config_blocks(self) -> dict[str, Any]:
        """Returns the `parallel` and `batching` blocks of a run's config, as this segment used them."""
        return {"parallel": self.parallel, "batching": self.batching}


class DatasetProvenance(FrozenModel):
    """Describes one split that a training read: its raw files, its shards, and how much of it was consumed."""

    name: str
    """The dataset's name."""
    split: str
    files: list[RawFile]
    """The raw files that the split was read from."""
    shards: list[ShardInfo]
    """The tar files that hold the split's records before tokenizing."""
    samples: int
    """The number of samples in the split after tokenizing."""
    content: str
    """The digest of the split's tokens and labels."""
    consumed_samples: int = 0
    """How many of the split's samples this training had trained on by the recorded step, with repeats.

    It is 0 for validation data. The steps before `resume_from` are left out, and counted in `Provenance.resumed_from`.
    """
    consumed_tokens: int = 0
    """The number of tokens in the samples that `consumed_samples` counts."""

    @field_validator("files")
    @classmethod
    def _redact_urls(cls, files: list[RawFile]) -> list[RawFile]:
        """Hides the paths of download URLs, which token caches and provenance of version 1 hold in full."""
        return [
            file.model_copy(update={"name": redact_download_url(file.name, file.sha256)}) if file.is_url else file
            for file in files
        ]

    @classmethod
    def from_training_data(cls, data: TokenizedDataset, consumed_samples: int = 0, consumed_tokens: int = 0) -> Self:
        """Returns the description of a tokenized split."""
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


class ExportedCheckpoint(FrozenModel):
    """Holds the fields of a checkpoint's provenance that differ in the provenance of its export."""

    resumable: bool
    files: dict[str, str]


class Provenance(VersionedModel):
    """Records how the checkpoint or model in the same folder was made, and the digests of its files."""

    format_version: int = 2
    """The version of the file's format. Version 1 kept full URLs in `config`, and is upgraded when it is read."""
    identity: str
    """The hash of the training's inputs, which names its folder in the store."""
    run: str
    """The name of the run in `config["runs"]`."""
    step: int
    """The step whose weights this folder holds, or 0 for a base model that was exported without training."""
    steps: int
    """The number of steps that were planned, including those of `resumed_from`."""
    consumed_samples: int
    """How many samples were trained on up to `step`, with repeats, including those of `resumed_from`."""
    resumable: bool
    """Whether the checkpoint holds the optimizer's state."""
    final: bool
    """Whether training ended here, at its last step or early. An exported model has True, even from an earlier step."""
    plan: str
    """The digest of the plan, which fixes the samples of every step."""
    datasets: list[DatasetProvenance]
    """The train split of each dataset."""
    selected_on: list[DatasetProvenance]
    """The validation data, if it decided when to stop or which step became the model."""
    weights: FetchMetadata
    """Where the base model came from, and the digests of its files."""
    tokenizer: FetchMetadata
    """Where the tokenizer came from, and the digests of its files."""
    labels: list[str]
    """The class names of the model's output layer. The list is empty for a task without labels."""
    config: dict[str, Any]
    """The resolved config of the run, of any runs whose model it starts from, and of its datasets, without secrets.

    The run's `parallel` and `batching` blocks are those that the last of `stretches` used.
    """
    location: RunLocation
    """The project's folders when the training was planned."""
    stretches: list[TrainingSegment]
    """A segment for each attempt that led to this step, oldest first, including those of `resumed_from`."""
    files: dict[str, str]
    """The digest of every other file in this folder."""
    exported_from: ExportedCheckpoint | None = None
    """The checkpoint that this folder was exported from, unless the folder holds the training's final model."""
    resumed_from: "Provenance | None"
    """The provenance of the checkpoint that `training.resume_from` named."""
    initialised_from: "Provenance | None"
    """The provenance of the base model, if Shardline trained it. Both are embedded, so a copied folder is complete."""

    @model_validator(mode="before")
    @classmethod
    def _upgrade_from_v1(cls, fields: Any) -> Any:
        """Reads version 1, whose config held full URLs, as version 2."""
        if not isinstance(fields, dict) or "config" not in fields:
            return fields
        return fields | {"format_version": 2, "config": redact_settings(fields["config"])}

    @field_validator("files")
    @classmethod
    def _reject_path_traversal(cls, files: dict[str, str]) -> dict[str, str]:
        """Refuses names with which someone else's checkpoint could make a store link or copy files elsewhere."""
        if any(name.startswith("/") or ".." in PurePosixPath(name).parts for name in files):
            raise ValueError("names a file outside its folder")
        return files

    @property
    def run_config(self) -> dict[str, Any]:
        """Returns the run's block of the recorded config."""
        return dict(self.config["runs"][self.run])

    @property
    def is_model(self) -> bool:
        """Returns whether the folder is in the format of transformers or peft, and so is no checkpoint."""
        return any(name.endswith(".safetensors") for name in self.files)

    def for_export(self) -> Self:
        """Returns the provenance of this checkpoint's export, which has no files yet."""
        checkpoint = ExportedCheckpoint(resumable=self.resumable, files=self.files)
        return self.model_copy(update={"resumable": False, "files": {}, "exported_from": checkpoint})

    def as_stored(self) -> Self:
        """Returns the provenance of what the store has: this one, or for an export, that of its checkpoint."""
        return (
            self.model_copy(update={**dict(self.exported_from), "exported_from": None}) if self.exported_from else self
        )

    @property
    def parent_step(self) -> int:
        """Returns the step of the checkpoint that `resume_from` named, or 0."""
        return self.resumed_from.step if self.resumed_from else 0

    @property
    def segments_since_parent(self) -> list[TrainingSegment]:
        """Returns the segments of this training itself, without those inherited through `resume_from`."""
        return [segment for segment in self.stretches if segment.first_step > self.parent_step]

    def lineage(self) -> Iterator["Provenance"]:
        """Yields this provenance, then its ancestors'. A resumed run's base model is reached through its parent."""
        yield self
        if parent := self.resumed_from or self.initialised_from:
            yield from parent.lineage()

    def uncommitted_diffs(self) -> dict[str, str]:
        """Returns the lineage's uncommitted diffs by their digest. Only files of version 1 hold any."""
        software = (segment.software for ancestor in self.lineage() for segment in ancestor.stretches)
        return {sha256: diff for info in software for sha256, diff in info.uncommitted_diffs().items()}
