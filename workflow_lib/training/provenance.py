"""`provenance.json`: what a checkpoint or a model was made from."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, Self

from workflow_lib.core.settings import Frozen, Stored
from workflow_lib.models.settings import Receipt
from workflow_lib.shards.manifest import RawFile, Shard
from workflow_lib.training.environment import Hardware, Software
from workflow_lib.training.spec import Location, TrainingData


class Stretch(Frozen):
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
    hardware: Hardware
    slurm_job: str | None
    software: Software

    @property
    def placement(self) -> dict[str, Any]:
        """As blocks of a run."""
        return {"parallel": self.parallel, "batching": self.batching}


class DatasetOrigin(Frozen):
    name: str
    split: str
    files: list[RawFile]
    shards: list[Shard]
    samples: int
    content: str
    consumed_samples: int = 0
    """By this identity's steps so far. Those before `resumed_from` are in its own record."""
    consumed_tokens: int = 0

    @classmethod
    def of(cls, data: TrainingData, samples: int = 0, tokens: int = 0) -> Self:
        cache = data.cache
        return cls(
            name=cache.dataset,
            split=cache.split,
            files=cache.sources,
            shards=cache.shards,
            samples=cache.samples,
            content=data.content,
            consumed_samples=samples,
            consumed_tokens=tokens,
        )


class Provenance(Stored):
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
    datasets: list[DatasetOrigin]
    selected_on: list[DatasetOrigin]
    """The held-out data, where it picked the model."""
    weights: Receipt
    tokenizer: Receipt
    labels: list[str]
    config: dict[str, Any]
    location: Location
    stretches: list[Stretch]
    files: dict[str, str]
    """The digest of every other file in this folder."""
    resumed_from: "Provenance | None"
    initialised_from: "Provenance | None"
    """Parents are held whole, so that a folder explains itself wherever it is copied."""

    @property
    def settings(self) -> dict[str, Any]:
        """Its run's block."""
        return dict(self.config["runs"][self.run])

    @property
    def inherited_steps(self) -> int:
        return self.resumed_from.step if self.resumed_from else 0

    @property
    def own_stretches(self) -> list[Stretch]:
        return [stretch for stretch in self.stretches if stretch.first_step > self.inherited_steps]

    def lineage(self) -> Iterator["Provenance"]:
        """Itself, then its ancestors. A resumed run's base weights are its parent's too."""
        yield self
        if parent := self.resumed_from or self.initialised_from:
            yield from parent.lineage()

    def without_diffs(self) -> "Provenance":
        content = self.model_dump()
        records = [content]
        for record in records:
            records += filter(None, [record["resumed_from"], record["initialised_from"]])
            for stretch in record["stretches"]:
                for checkout in stretch["software"]["checkouts"].values():
                    checkout["diff"] = None
        return Provenance.model_validate(content)
