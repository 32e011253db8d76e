"""`provenance.json`: what a checkpoint or a model was made from."""

import platform
import subprocess
from importlib import metadata
from typing import Any, Self

from workflow_lib.core.digests import PACKAGE, digest_code
from workflow_lib.core.settings import Frozen, Stored
from workflow_lib.models.settings import Receipt
from workflow_lib.shards.manifest import RawFile
from workflow_lib.training.spec import Parent, RunSpec

PROVENANCE = "provenance.json"
PACKAGES = ("shardline", "torch", "transformers", "tokenizers", "deepspeed", "numpy", "snakemake")


class Software(Frozen):
    python: str
    packages: dict[str, str]
    code_digest: str
    git_commit: str | None

    @classmethod
    def current(cls) -> Self:
        installed = (found for name in PACKAGES for found in metadata.distributions(name=name))
        return cls(
            python=platform.python_version(),
            packages={found.name.lower(): found.version for found in installed},
            code_digest=digest_code([PACKAGE]),
            git_commit=_git_commit(),
        )


class Stretch(Frozen):
    """The steps trained by one attempt."""

    attempt: int
    first_step: int
    last_step: int
    parallel: dict[str, Any]
    device: str
    precision: str
    threads: int
    slurm_job: str | None
    software: Software


class DatasetOrigin(Frozen):
    name: str
    files: list[RawFile]
    samples: int
    content: str


class Provenance(Stored):
    identity: str
    step: int
    steps: int
    consumed_samples: int
    resumable: bool
    """Whether it holds the optimizer's state."""
    final: bool
    """Whether training ended here, at its last step or early."""
    resumed_from: Parent | None
    plan: str
    datasets: list[DatasetOrigin]
    weights: Receipt
    """With `identity`, where they are another run's."""
    tokenizer: Receipt
    labels: list[str]
    config: dict[str, Any]
    stretches: list[Stretch]
    files: dict[str, str]
    """The digest of every other file in this folder."""

    @classmethod
    def of(cls, spec: RunSpec, **facts: Any) -> Self:
        return cls(
            identity=spec.identity,
            steps=spec.steps,
            resumed_from=spec.parent,
            plan=spec.plan,
            datasets=[
                DatasetOrigin(
                    name=data.cache.dataset,
                    files=data.cache.sources,
                    samples=data.cache.samples,
                    content=data.content,
                )
                for data in spec.data
            ],
            weights=spec.weights,
            tokenizer=spec.tokenizer,
            labels=spec.head.labels,
            config=spec.config,
            **facts,
        )


def _git_commit() -> str | None:
    """Of Shardline's own checkout. An installed copy may lie inside someone else's."""
    if not (PACKAGE.parent / ".git").exists():
        return None
    try:
        done = subprocess.run(["git", "rev-parse", "HEAD"], cwd=PACKAGE, capture_output=True, text=True)
    except FileNotFoundError:
        return None
    return None if done.returncode else done.stdout.strip()
