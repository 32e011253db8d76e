"""Attempts at a training. The newest one's folder is the lease: while it is open, no other may start."""

import json
import shutil
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from workflow_lib.batching.placement import Topology
from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import list_dir, make_partial_path
from workflow_lib.core.plugins import import_plugins
from workflow_lib.core.processes import ProcessIdentity
from workflow_lib.core.settings import FrozenModel, VersionedModel
from workflow_lib.staging.settings import StagingSettings
from workflow_lib.training.engines.base import AnyParallelSettings
from workflow_lib.training.settings import CheckpointSettings, WatchdogSettings

OutcomeKind = Literal["finished", "stopped", "failed", "stalled", "died"]
AttemptResult = tuple[OutcomeKind, str]


class ExecutionConfig(FrozenModel):
    """How and where an attempt runs. None of it is in the identity."""

    batching: BatchingSettings
    parallel: AnyParallelSettings
    staging: StagingSettings
    checkpoint: CheckpointSettings
    watchdog: WatchdogSettings
    plugins: list[str]
    cpus: int
    """On each node."""
    sensitive: list[str] = Field(default_factory=list)
    """Among the project's datasets."""
    given_gpus: bool = False
    slurm_job: str | None = None
    container: list[str] | None = None

    @property
    def topology(self) -> Topology:
        groups = self.parallel.num_data_groups if self.staging.partition_by == "local" else 1
        return Topology(self.parallel.dp_size, groups)


class LaunchSpec(VersionedModel):
    """What the supervisor tells the nodes and ranks."""

    store: Path
    placement: ExecutionConfig
    resume_step: int
    deadline: float | None
    """When the job's time runs out, in seconds since the epoch."""
    trial: bool = False


class AttemptOutcome(VersionedModel):
    kind: OutcomeKind
    message: str
    first_checkpoint: int
    last_checkpoint: int


class TrialReport(VersionedModel):
    steps: int
    heaviest_step: int
    heaviest_step_tokens: int
    heaviest_step_seconds: float
    peak_host_bytes: int
    """Of the hungriest rank."""
    peak_gpu_bytes: int | None
    checkpoint_bytes: int
    save_seconds: float
    load_seconds: float
    projected_hours: float


class Attempt:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.owner_path = root / "owner.json"
        self.launch_spec_path = root / "orders.json"
        self.outcome_path = root / "outcome.json"
        self.log_path = root / "attempt.log"
        self.rank_times_path = root / "ranks.jsonl"
        self.rendezvous_path = root / "rendezvous.json"
        self.stop_request_path = root / "stop"
        self.trial_report_path = root / "trial.json"

    @property
    def number(self) -> int:
        return int(self.root.name)

    def rank_log_path(self, rank: int) -> Path:
        return self.root / f"rank-{rank}.log"

    def read_launch_spec(self) -> LaunchSpec:
        """Plugins first, since the orders and the run's record may name what they register."""
        import_plugins(json.loads(self.launch_spec_path.read_bytes())["placement"]["plugins"])
        return LaunchSpec.read(self.launch_spec_path)

    @classmethod
    def list_all(cls, folder: Path) -> list[Self]:
        return sorted((cls(path) for path in list_dir(folder) if path.name.isdigit()), key=lambda one: one.number)

    @classmethod
    def acquire(cls, folder: Path, owner: ProcessIdentity) -> Self:
        """Takes the next number. Renaming a folder that is not empty succeeds for one claimant only."""
        while True:
            last = next(reversed(cls.list_all(folder)), None)
            if last and (holder := last.lease_holder()):
                raise ShardlineError(
                    f"{holder} is already training {folder.parent}. Wait for it, or end it. "
                    f"If it ran on a machine that is known to be down, delete {last.owner_path}."
                )
            attempt = cls(folder / f"{last.number + 1 if last else 1:03d}")
            draft = cls(make_partial_path(attempt.root))
            owner.write(draft.owner_path)
            try:
                draft.root.rename(attempt.root)
            except OSError:
                shutil.rmtree(draft.root)
                if not attempt.root.exists():
                    raise
            else:
                return attempt

    def lease_holder(self) -> ProcessIdentity | None:
        """Its owner, unless the attempt has ended or the owner is known to be gone."""
        if self.outcome_path.exists() or not self.owner_path.exists():
            return None
        owner = ProcessIdentity.read(self.owner_path)
        return None if owner.is_known_dead() else owner
