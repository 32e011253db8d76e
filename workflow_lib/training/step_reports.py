"""Carries each step's metrics, and any request to save or stop, from every rank to all the others.

They travel in one small tensor, through one all-reduce on the device. The host reads that tensor a step late, when it
has already queued the next step, so the device never runs out of work.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from workflow_lib.batching.generator import Step
from workflow_lib.core.arrays import Array
from workflow_lib.core.devices import copy_to_device
from workflow_lib.core.errors import ShardlineError
from workflow_lib.shards.cache import parse_sample_key, sample_key
from workflow_lib.training.device_timing import Timestamp
from workflow_lib.training.distributed import DistributedContext
from workflow_lib.training.engines.interface import StepResult
from workflow_lib.training.store import RunStore


class RankStats(NamedTuple):
    """Holds what one rank's host knows about a step, without asking its device."""

    wants_pause: float
    """1 if this rank has a reason to save or to stop, and otherwise 0."""
    tokens: float
    """The number of tokens in this rank's samples, without padding."""
    flops: float
    """The model's floating-point operations on those samples."""
    is_counted: float
    """1 if this rank's tokens count, and 0 for a tensor- or pipeline-parallel rank that repeats another's."""
    busy_seconds: float
    """The time from waiting for the step's batches to the end of the update."""
    data_seconds: float
    forward_seconds: float
    """The device's time in the forward passes that it has finished since the last step. A GPU's may be older steps'."""
    peak_memory: float
    """The most bytes that the rank has held so far: on its GPU, or else in the host's memory."""


@dataclass(frozen=True)
class StepReport:
    """Describes a finished step over all ranks."""

    number: int
    learning_rate: float
    seconds: float
    """The time from the end of the step before, or of a pause after it, to the end of this one."""
    means: dict[str, float]
    """The `loss`, and any other values that the task logs, each as a mean over the step's targets."""
    grad_norm: float | None
    """The whole model's gradient norm before clipping, or None if fp16 overflowed and the step was skipped."""
    ranks: dict[str, Array]
    """Maps each field of `RankStats` to its value on every rank."""
    origins: Array
    """A row for each sample that the ranks loaded: the index of its split in `splits`, its record and its window."""
    splits: list[str]

    @property
    def sample_keys(self) -> list[str]:
        """Returns the keys of the samples that the ranks loaded."""
        return [sample_key(self.splits[split], record, window) for split, record, window in self.origins.tolist()]

    @property
    def is_finite(self) -> bool:
        """Returns whether training may go on. A gradient that overflowed in fp16 was not applied, and so is no harm."""
        return bool(np.isfinite([self.means["loss"], self.grad_norm or 0]).all())

    def sum_over_ranks(self, field: str) -> float:
        """Returns the total of a field of `RankStats`, in which each sample counts once."""
        return float(self.ranks[field] @ self.ranks["is_counted"])


class _SentReport(NamedTuple):
    number: int
    learning_rate: float
    targets: int
    values: torch.Tensor
    """The reduced tensor in the host's memory. It is valid only once the device has reached `ended`."""
    began: Timestamp
    ended: Timestamp


class StepReporter:
    """Sends and receives the reports of one rank. Every rank must make the same calls.

    Each rank writes into its own part of a tensor of zeros, so that the sum over the ranks holds every part. The parts
    are the task's sums, the gradient norm, whether the step was skipped, each rank's stats, and each sample's origin.
    """

    def __init__(self, store: RunStore, world: DistributedContext) -> None:
        self._plan, self._world = store.plan, world
        self._splits = [reader.cache.name for reader in store.train_readers]
        self._sum_names: list[str] = []
        self._sent: deque[_SentReport] = deque()
        self.restart_clock()

    def restart_clock(self) -> None:
        """Counts the next step's time from now, and so leaves out a validation or a save."""
        self._began = Timestamp(self._world.device)

    def send(self, step: Step, learning_rate: float, result: StepResult, stats: RankStats) -> None:
        """Queues a step's report on the device, and returns without waiting for it."""
        world = self._world
        if not self._sum_names:  # the early stages of a pipeline do not know them
            self._sum_names = world.broadcast(max(world.gather(list(result.sums)), key=len, default=[]))
        values = np.zeros(self._size(step.number))
        _, ranks, origins = self._split(values)
        ranks[world.rank] = stats
        if stats.is_counted:
            for row, (split, record, window) in enumerate(map(parse_sample_key, step.keys), step.first_sample):
                origins[row] = self._splits.index(split), record, window
        tensor = copy_to_device(values, world.device)
        if stats.is_counted:
            if result.sums.keys() != set(self._sum_names):
                raise ShardlineError(f"The task must give the same `logged_sums` in every step: {self._sum_names}.")
            tensor[: len(self._sum_names)] = torch.stack([result.sums[name].double() for name in self._sum_names])
        if world.is_main_process:
            tensor[len(self._sum_names)].copy_(result.grad_norm, non_blocking=True)
            tensor[len(self._sum_names) + 1].copy_(result.skipped, non_blocking=True)
        world.all_reduce_(tensor)
        on_host, ended = copy_to_host(tensor), Timestamp(world.device)
        self._sent.append(_SentReport(step.number, learning_rate, step.targets, on_host, self._began, ended))
        self._began = ended

    def receive(self, *, with_newest: bool) -> list[StepReport]:
        """Returns the reports that have not been read. Waiting for the newest leaves the device with nothing to do."""
        return [self._read(self._sent.popleft()) for _ in range(len(self._sent) - (not with_newest))]

    def _read(self, sent: _SentReport) -> StepReport:
        sent.ended.wait()
        (*sums, grad_norm, skipped), ranks, origins = self._split(sent.values.numpy())
        return StepReport(
            number=sent.number,
            learning_rate=sent.learning_rate,
            seconds=sent.ended.seconds_since(sent.began),
            means={name: float(total) / sent.targets for name, total in zip(self._sum_names, sums, strict=True)},
            grad_norm=None if skipped else float(grad_norm),
            ranks=dict(zip(RankStats._fields, ranks.T, strict=True)),
            origins=origins.astype(np.int64),
            splits=self._splits,
        )

    def _size(self, step: int) -> int:
        per_rank, num_samples = len(RankStats._fields), len(self._plan.step_samples(step))
        return len(self._sum_names) + 2 + self._world.world_size * per_rank + 3 * num_samples

    def _split(self, values: Array) -> tuple[Array, Array, Array]:
        """Returns views of the device's scalars, of the ranks' stats and of the samples' origins."""
        num_scalars, per_rank = len(self._sum_names) + 2, len(RankStats._fields)
        scalars, ranks, origins = np.split(values, [num_scalars, num_scalars + self._world.world_size * per_rank])
        return scalars, ranks.reshape(-1, per_rank), origins.reshape(-1, 3)


def copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Queues a copy into the host's memory, which torch pins for a GPU. The result is not valid until that has run."""
    return tensor.to("cpu", non_blocking=True)
