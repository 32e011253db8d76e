"""Keeps the files of each attempt at a training, where an attempt is one launch of the training's processes.

The newest attempt's folder is also a lease: until that attempt ends, no other may start.

The supervisor is the process that starts and watches an attempt. A trial is a short attempt that trains no model.
"""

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
from workflow_lib.training.environment import SiteInfo
from workflow_lib.training.settings import CheckpointSettings, CompileChoice, WatchdogSettings

OutcomeKind = Literal["finished", "stopped", "failed", "stalled", "died"]
"""Says how an attempt ended: with a model, saved for later, by an error, by the watchdog, or by a killed process."""
AttemptResult = tuple[OutcomeKind, str]
"""Pairs the way an attempt ended with a message for the user."""


class ExecutionConfig(FrozenModel):
    """Says how and where an attempt runs. It may differ between the attempts at one training."""

    batching: BatchingSettings
    """How a step's samples are split into micro-batches. Which samples those are was fixed when the run was planned."""
    parallel: AnyParallelSettings
    staging: StagingSettings
    """How the training data is copied to each node's own disk."""
    checkpoint: CheckpointSettings
    watchdog: WatchdogSettings
    plugins: list[str]
    """The plugins that every node and rank imports."""
    cpus: int
    """How many CPUs the job was given on each node, by SLURM or else by Snakemake. The node may have more.

    The node's ranks divide them equally as their torch threads.
    """
    compile: CompileChoice = False
    """The run's `training.compile`."""
    memory_bytes: float | None = None
    """The host memory that SLURM gave the job on each node, or None outside SLURM."""
    sensitive: list[str] = Field(default_factory=list)
    """The names of the project's datasets that are marked as sensitive, whether or not this run reads them.

    The nodes' copies of them are deleted after the attempt. If there are any, no uncommitted diff is saved.
    """
    given_gpus: bool = False
    """Whether SLURM allocated GPUs to the job. If so, `device: auto` fails rather than fall back to the CPU."""
    slurm_job: str | None = None
    """The id of the SLURM job, or None outside SLURM."""
    site: SiteInfo | None = None
    """What provenance records of the user and the cluster."""
    container: list[str] | None = None
    """The command that takes a module's name and runs it in the cluster's container, or None without one."""

    @property
    def topology(self) -> Topology:
        """Returns the number of data-parallel ranks, and of the groups of nodes that stage different data."""
        groups = self.parallel.num_data_groups if self.staging.partition_by == "local" else 1
        return Topology(self.parallel.dp_size, groups)


class LaunchSpec(VersionedModel):
    """Tells the node and rank processes what to run. The supervisor writes one for each attempt."""

    store: Path
    """The folder that holds the training's inputs and results, which is the root of its `RunStore`."""
    placement: ExecutionConfig
    """How and where the attempt runs: its engine, ranks, batching, checkpoint rule and SLURM job."""
    resume_step: int
    """The step whose checkpoint is loaded, or 0 to start from the base model."""
    deadline: float | None
    """When the job's time runs out, in seconds since the epoch, or None if it has no time limit."""
    trial: bool = False
    """Whether to measure a few steps (`shardline trial`) instead of training."""
    profile: bool = False
    """Whether the trial also runs a step under torch's profiler."""


class AttemptOutcome(VersionedModel):
    """Records how an attempt ended."""

    kind: OutcomeKind
    message: str
    """The text for the user: a summary if the attempt finished, and otherwise why it ended."""
    first_checkpoint: int
    """The step number N of the checkpoint that the attempt resumed from, or 0 if it started from the base model.

    The attempt did not save that checkpoint, and its own first step was N + 1.
    """
    last_checkpoint: int
    """The step number of the newest checkpoint that could be resumed from when the attempt ended, or 0 if none could.

    It equals `first_checkpoint` if the attempt saved no such checkpoint.
    """


class StepProfile(FrozenModel):
    """Says where the time of a profiled step went on rank 0's device. All times are seconds for one step."""

    step: int
    """The number of the step, whose cost is the median of those that the trial timed."""
    seconds: float
    phases: dict[str, float]
    """The time in the forward passes, the backward passes and the update."""
    kinds: dict[str, float]
    """The time in each kind of operation, such as matrix products, and the time in none."""
    operators: dict[str, float]
    """The time of the costliest operators, or on a GPU, kernels."""


class TrialReport(VersionedModel):
    """Holds what `shardline trial` measured, and the training time that it projects."""

    steps: int
    """The number of steps of the whole training, not of the trial."""
    heaviest_step: int
    """The number, counted from 1, of the step whose samples' lengths give the highest estimated compute cost."""
    heaviest_step_tokens: int
    """The number of tokens in that step on all ranks together, without padding."""
    heaviest_step_seconds: float
    """How long that step took after a warm-up, without loading its data."""
    peak_host_bytes: int
    """The highest peak resident memory of any rank."""
    peak_gpu_bytes: int | None
    """The most GPU memory that torch reserved on any rank, or None on CPU."""
    checkpoint_bytes: int
    """The size of one checkpoint, with the optimizer's state."""
    save_seconds: float
    """How long it took to save one checkpoint with the optimizer's state."""
    load_seconds: float
    """How long it took to load that checkpoint again."""
    projected_hours: float
    """The estimated time of all the training's steps, without start-up, validation and saves."""
    tokens_per_second: float | None = None
    """The speed of the ordinary steps on all ranks together, without padding and without loading data."""
    mfu: float | None = None
    """The model FLOPs utilisation of those steps, from 0 to 1."""
    profile: StepProfile | None = None
    """What `--profile` found."""


class Attempt:
    """Names the files in one attempt's folder, and takes or checks the lease on the training."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.owner_path = root / "owner.json"
        """Names the process that holds the lease."""
        self.launch_spec_path = root / "orders.json"
        """Holds the `LaunchSpec`."""
        self.outcome_path = root / "outcome.json"
        """Holds the `AttemptOutcome`. Writing this file ends the lease."""
        self.log_path = root / "attempt.log"
        """Holds the supervisor's log as text, with the messages and output that the nodes pass on to it.

        A rank's own output goes to `rank_log_path`.
        """
        self.rank_times_path = root / "ranks.jsonl"
        """Has a line for each step, with every rank's times and token count."""
        self.rendezvous_path = root / "rendezvous.json"
        """Tells the other nodes at which host and port to join node 0."""
        self.stop_request_path = root / "stop"
        """Creating this file makes the ranks save and stop after the current step."""
        self.trial_report_path = root / "trial.json"
        """Holds the `TrialReport`, and exists only after a trial that passed."""
        self.trace_path = root / "trace.json.gz"
        """Holds the trace of torch's profiler, and exists only after a trial with `--profile`."""

    @property
    def number(self) -> int:
        """Returns the attempt's position among the training's attempts, counted from 1."""
        return int(self.root.name)

    def rank_log_path(self, rank: int) -> Path:
        """Returns the file that takes a rank's standard output and error."""
        return self.root / f"rank-{rank}.log"

    def read_launch_spec(self) -> LaunchSpec:
        """Reads the launch spec after importing its plugins, which may register the run's engine or task."""
        import_plugins(json.loads(self.launch_spec_path.read_bytes())["placement"]["plugins"])
        return LaunchSpec.read(self.launch_spec_path)

    @classmethod
    def list_all(cls, folder: Path) -> list[Self]:
        """Returns the attempts in a folder, oldest first."""
        return sorted(map(cls, list_dir(folder, str.isdigit)), key=lambda attempt: attempt.number)

    @classmethod
    def acquire(cls, folder: Path, owner: ProcessIdentity) -> Self:
        """Creates the next attempt, leased to `owner`. Raises if another process holds the lease."""
        while True:
            last = next(reversed(cls.list_all(folder)), None)
            if last and (holder := last.lease_holder()):
                raise ShardlineError(
                    f"{holder} is already training {folder.parent}. Wait for that process, or end it. "
                    f"If you know that its machine is down, delete {last.owner_path}."
                )
            attempt = cls(folder / f"{last.number + 1 if last else 1:03d}")
            pending = cls(make_partial_path(attempt.root))
            owner.write(pending.owner_path)
            try:
                # A rename onto a folder that is not empty fails, so only one of several claimants succeeds.
                return cls(pending.root.rename(attempt.root))
            except OSError:
                shutil.rmtree(pending.root)
                if not attempt.root.exists():
                    raise

    def lease_holder(self) -> ProcessIdentity | None:
        """Returns the process that runs this attempt, or None if the attempt has ended or the process is dead."""
        if self.outcome_path.exists() or not self.owner_path.exists():
            return None
        owner = ProcessIdentity.read(self.owner_path)
        return None if owner.is_known_dead() else owner
