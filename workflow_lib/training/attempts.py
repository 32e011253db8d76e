"""Attempts at a training. The newest one's folder is the lease: while it is open, no other may start."""

import json
import shutil
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from workflow_lib.batching.placement import Topology
from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import children, partial_name
from workflow_lib.core.plugins import import_plugins
from workflow_lib.core.processes import Owner
from workflow_lib.core.settings import Frozen, Stored
from workflow_lib.staging.settings import StagingSettings
from workflow_lib.training.engines.base import AnyEngine
from workflow_lib.training.settings import CheckpointSettings, WatchdogSettings

OutcomeKind = Literal["finished", "stopped", "failed", "stalled", "died"]
Ending = tuple[OutcomeKind, str]


class Placement(Frozen):
    """How and where an attempt runs. None of it is in the identity."""

    batching: BatchingSettings
    parallel: AnyEngine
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
        groups = self.parallel.data_groups if self.staging.partition_by == "local" else 1
        return Topology(self.parallel.data_ranks, groups)


class Orders(Stored):
    """What the supervisor tells the nodes and ranks."""

    store: Path
    placement: Placement
    resume_step: int
    deadline: float | None
    """When the job's time runs out, in seconds since the epoch."""
    trial: bool = False


class Outcome(Stored):
    kind: OutcomeKind
    message: str
    first_checkpoint: int
    last_checkpoint: int


class TrialReport(Stored):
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
        self.owner = root / "owner.json"
        self.orders = root / "orders.json"
        self.outcome = root / "outcome.json"
        self.log = root / "attempt.log"
        self.rank_times = root / "ranks.jsonl"
        self.rendezvous = root / "rendezvous.json"
        self.stop_request = root / "stop"
        self.trial = root / "trial.json"

    @property
    def number(self) -> int:
        return int(self.root.name)

    def rank_log(self, rank: int) -> Path:
        return self.root / f"rank-{rank}.log"

    def read_orders(self) -> Orders:
        """Plugins first, since the orders and the run's record may name what they register."""
        import_plugins(json.loads(self.orders.read_bytes())["placement"]["plugins"])
        return Orders.read(self.orders)

    @classmethod
    def all(cls, folder: Path) -> list[Self]:
        return sorted((cls(path) for path in children(folder) if path.name.isdigit()), key=lambda one: one.number)

    @classmethod
    def claim(cls, folder: Path, owner: Owner) -> Self:
        """Takes the next number. Renaming a folder that is not empty succeeds for one claimant only."""
        while True:
            last = next(reversed(cls.all(folder)), None)
            if last and (holder := last.holder()):
                raise ShardlineError(
                    f"{holder} is already training {folder.parent}. Wait for it, or end it. "
                    f"If it ran on a machine that is known to be down, delete {last.owner}."
                )
            attempt = cls(folder / f"{last.number + 1 if last else 1:03d}")
            draft = cls(partial_name(attempt.root))
            owner.write(draft.owner)
            try:
                draft.root.rename(attempt.root)
            except OSError:
                shutil.rmtree(draft.root)
                if not attempt.root.exists():
                    raise
            else:
                return attempt

    def holder(self) -> Owner | None:
        """Its owner, unless the attempt has ended or the owner is known to be gone."""
        if self.outcome.exists() or not self.owner.exists():
            return None
        owner = Owner.read(self.owner)
        return None if owner.is_gone() else owner
