"""Loads one rank's micro-batches for each step of a plan.

A plan lists the samples of every optimizer step of a run, whatever the number of ranks.
"""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import torch

from workflow_lib.batching.placement import Topology, assign_microbatches
from workflow_lib.batching.plan import Plan
from workflow_lib.batching.prefetch import Prefetcher
from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.devices import copy_to_device
from workflow_lib.core.errors import ShardlineError
from workflow_lib.shards.cache import Sample
from workflow_lib.shards.sample_batch import LazySampleBatch
from workflow_lib.staging.blocks import BlockReader

Batch = dict[str, Any]
"""A collated micro-batch: arrays or tensors, and other values, by name."""


def to_device(batch: Batch, device: torch.device | str, non_blocking: bool = False) -> Batch:
    """Returns the batch with its arrays as tensors on `device`. Other values, such as packed lengths, are unchanged.

    With `non_blocking`, tensors go to a GPU through pinned memory, and the host does not wait for them.
    """
    move = copy_to_device if non_blocking else torch.Tensor.to
    return {name: move(value, device) if torch.is_tensor(value) else value for name, value in as_tensors(batch).items()}


def as_tensors(batch: Batch) -> Batch:
    """Returns the batch with its NumPy arrays as tensors that share their memory."""
    return {name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value for name, value in batch.items()}


@dataclass(frozen=True)
class Step:
    """Holds one rank's micro-batches for one optimizer step. Iterate over the step to get them."""

    number: int
    """The step's number, counted from 1."""
    micro_batches: list[Batch]
    """The inputs of this rank's forward passes. All ranks have equally many, so some may hold no sample."""
    targets: int
    """The number of loss terms in the whole step, over all ranks. Divide each summed loss by it."""
    keys: list[str]
    """The keys of this rank's samples, as `dataset/split/record`, with `#window` for a long record's later samples."""
    tokens: int
    """The number of tokens in this rank's samples, without padding."""
    first_sample: int = 0
    """How many of the whole step's samples belong to the ranks before this one."""

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.micro_batches)

    def __len__(self) -> int:
        return len(self.micro_batches)

    def __getitem__(self, index: int) -> Batch:
        return self.micro_batches[index]

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        """Returns the step with its tensors on `device`. With `non_blocking`, the host does not wait for a GPU."""
        return replace(self, micro_batches=[to_device(batch, device, non_blocking) for batch in self])


class BatchGenerator:
    """Yields one rank's share of every step of a run, all epochs included. Its only state is a step number.

    `identity` is a hash of the run's data and settings, by which the state of another run is refused. `seed` seeds each
    sample's random numbers. The generator's length is the number of steps in the plan, including those already done.
    `list_passes` may repeat a collated micro-batch, for a task that trains on it more than once.
    """

    def __init__(
        self,
        plan: Plan,
        reader: BlockReader,
        collate: Callable[[Sequence[Sample]], Batch],
        settings: BatchingSettings,
        *,
        rank: int,
        topology: Topology,
        identity: str,
        seed: int,
        list_passes: Callable[[Batch], list[Batch]] = lambda batch: [batch],
    ) -> None:
        if not 0 <= rank < topology.num_ranks:
            raise ShardlineError(f"Rank {rank} is not one of {topology.num_ranks}. Ranks are counted from 0.")
        self._plan = plan
        self._reader = reader
        self._collate = collate
        self._list_passes = list_passes
        self._settings = settings
        self._rank = rank
        self._topology = topology
        self._identity = identity
        self._seed = seed
        self._steps_done = 0

    def __len__(self) -> int:
        return self._plan.num_steps

    def __iter__(self) -> Generator[Step, None, None]:
        """Forks any workers at once, as a DataLoader does, and yields the steps after the last one yielded.

        A `seek` or a loaded state takes effect even in mid-loop.
        """
        return self._iter_steps(Prefetcher(self.load_step, self._settings.workers))

    def _iter_steps(self, prefetcher: Prefetcher[Step]) -> Generator[Step, None, None]:
        with closing(prefetcher):
            while remaining := range(self._steps_done + 1, len(self) + 1):
                for step in prefetcher.map(remaining):
                    self._steps_done = step.number
                    step.micro_batches[:] = map(as_tensors, step)
                    yield step
                    if self._steps_done != step.number:
                        break

    def load_step(self, number: int) -> Step:
        """Returns any step, counted from 1, with NumPy arrays in place of tensors, and without moving the generator."""
        by_rank = assign_microbatches(self._plan, number, self._topology, self._settings)
        microbatches = by_rank[self._rank]
        batches = [self._reader.select(indices, self._seed, number) for indices in microbatches]
        return Step(
            number=number,
            micro_batches=[each for batch in batches for each in self._list_passes(self._collate(batch))],
            targets=sum(self._plan.targets.take(self._plan.step_samples(number)).tolist()),
            keys=list(chain.from_iterable(map(LazySampleBatch.keys, batches))),
            tokens=sum(map(self._plan.lengths.item, chain(*microbatches))),
            first_sample=sum(map(len, chain(*by_rank[: self._rank]))),
        )

    def seek(self, steps_done: int) -> None:
        """Moves the generator, so that the next step it yields is `steps_done + 1`."""
        if not 0 <= steps_done <= len(self):
            raise ShardlineError(f"Step {steps_done} is outside the plan's {len(self)} steps.")
        self._steps_done = steps_done

    def state_dict(self) -> dict[str, Any]:
        """Returns the position, which is the same on every rank and valid for any other number of ranks and workers."""
        return {"format_version": 1, "identity": self._identity, "step": self._steps_done}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores a position from `state_dict`. Raises if the state belongs to another run."""
        if state.get("format_version", 1) > 1:
            raise ShardlineError("This loader state was written by a newer Shardline. Upgrade to load it.")
        if state["identity"] != self._identity:
            raise ShardlineError(
                f"This state belongs to the run {state['identity']}, not to {self._identity}: "
                "the data or the settings have changed. Restore them, or start from step 1."
            )
        self.seek(state["step"])
