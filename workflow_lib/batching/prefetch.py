"""Computes the next few items in worker processes, and yields them in order."""

import gc
import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from itertools import islice
from multiprocessing.context import ForkContext, ForkProcess
from typing import Any, TypeVar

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


def prefetch(load_item: Callable[[int], Item], indices: Iterable[int], num_workers: int) -> Generator[Item, None, None]:
    """Yields `load_item(index)` for each index, computed ahead in `num_workers` processes, or in this one if that is 0.

    torch's DataLoader is not used, because its workers die of the TERM that SLURM sends, and take the rank along.
    Raises `ShardlineError` if a worker is killed.
    """
    if not num_workers:
        for index in indices:  # `map` would take a stray StopIteration for the end
            yield load_item(index)
        return
    # Forked workers inherit `load_item`, with its memory maps, instead of unpickling a copy.
    pool = ProcessPoolExecutor(num_workers, _WorkerContext(), _init_worker, (load_item, os.getpid()))
    futures = (pool.submit(_load_in_worker, index) for index in indices)
    try:
        pending = deque(islice(futures, num_workers * PREFETCH_FACTOR))
        while pending:
            pending.extend(islice(futures, 1))
            yield pending.popleft().result()
    except BrokenExecutor as error:
        hint = "If the worker ran out of memory, give the job more memory, or lower `workers`."
        raise ShardlineError(f"A worker process that loads batches has died. {hint}") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _init_worker(load_item: Callable[[int], Any], parent_pid: int) -> None:
    global _load_item
    _load_item = load_item
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent(parent_pid)
    torch.set_num_threads(1)  # a fork has none of the parent's threads, and OpenMP would wait for them for ever
    gc.freeze()  # collecting the parent's objects would copy their pages


def _load_in_worker(index: int) -> Any:
    return _load_item(index)
