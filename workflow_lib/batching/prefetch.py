"""Computes the next few items in worker processes, and yields them in order."""

import gc
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from itertools import islice
from multiprocessing.context import ForkContext, ForkProcess
from typing import Any, Generic, TypeVar

import torch

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.processes import exit_with_parent

PREFETCH_FACTOR = 2
"""How many items each worker computes ahead, as in torch's DataLoader."""

Item = TypeVar("Item")

_load_item: Callable[[int], Any]


class _Worker(ForkProcess):
    def terminate(self) -> None:
        """Sends KILL. A broken pool calls this and then waits, but a rank's workers inherit its handler for TERM."""
        self.kill()


class _WorkerContext(ForkContext):
    Process = _Worker
    """The class of the pool's worker processes, which are killed and not terminated."""


class Prefetcher(Generic[Item]):
    """Calls `load_item` ahead of time in `num_workers` processes, or on demand in this one if that is 0.

    torch's DataLoader is not used, because its workers die of the TERM that SLURM sends, and take the rank along.
    """

    def __init__(self, load_item: Callable[[int], Item], num_workers: int) -> None:
        """Forks the workers at once. They inherit `load_item`, with its memory maps, instead of unpickling a copy."""
        self._load_item, self._num_ahead, self._pool = load_item, num_workers * PREFETCH_FACTOR, None
        if num_workers:
            self._pool = ProcessPoolExecutor(num_workers, _WorkerContext(), _init_worker, (load_item, os.getpid()))
            self._pool.submit(int)  # a pool forks when it gets its first call

    def map(self, indices: Iterable[int]) -> Iterator[Item]:
        """Yields `load_item(index)` for each index. Raises `ShardlineError` if a worker is killed."""
        if not self._pool:
            for index in indices:  # the built-in `map` would take a stray StopIteration for the end
                yield self._load_item(index)
            return
        futures = (self._pool.submit(_load_in_worker, index) for index in indices)
        try:
            pending = deque(islice(futures, self._num_ahead))
            while pending:
                pending.extend(islice(futures, 1))
                yield pending.popleft().result()
        except BrokenExecutor as error:
            hint = "If the worker ran out of memory, give the job more memory, or lower `workers`."
            raise ShardlineError(f"A worker process that loads batches has died. {hint}") from error

    def close(self) -> None:
        """Ends the workers."""
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def _init_worker(load_item: Callable[[int], Any], parent_pid: int) -> None:
    global _load_item
    _load_item = load_item
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent(parent_pid)
    torch.set_num_threads(1)  # a fork has none of the parent's threads, and OpenMP would wait for them for ever
    gc.freeze()  # collecting the parent's objects would copy their pages


def _load_in_worker(index: int) -> Any:
    return _load_item(index)
