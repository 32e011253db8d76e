"""Computes the next few items in worker processes, and yields them in order."""

import gc
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from typing import Any, TypeVar

import torch

from workflow_lib.core.processes import exit_with_parent

PREFETCH_FACTOR = 2
"""How many items each worker computes ahead, as in torch's DataLoader."""

Item = TypeVar("Item")

_load_item: Callable[[int], Any]


def prefetch(load_item: Callable[[int], Item], indices: Iterable[int], num_workers: int) -> Generator[Item, None, None]:
    """Yields `produce(number)` for each number, computed ahead in `workers` processes, or here if that is 0.

    torch's DataLoader is not used, because its workers die of the TERM that SLURM sends, and take the rank along.
    """
    if not num_workers:
        for number in indices:  # `map` would take a stray StopIteration for the end
            yield load_item(number)
        return
    # Forked workers inherit `produce`, with its memory maps, instead of unpickling a copy.
    pool = ProcessPoolExecutor(num_workers, multiprocessing.get_context("fork"), _init_worker, (load_item, os.getpid()))
    futures = (pool.submit(_produce_in_worker, number) for number in indices)
    try:
        pending = deque(islice(futures, num_workers * PREFETCH_FACTOR))
        while pending:
            pending.extend(islice(futures, 1))
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _init_worker(produce: Callable[[int], Any], parent: int) -> None:
    global _load_item
    _load_item = produce
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent(parent)
    torch.set_num_threads(1)  # a fork has none of the parent's threads, and OpenMP would wait for them for ever
    gc.freeze()  # collecting the parent's objects would copy their pages


def _produce_in_worker(number: int) -> Any:
    return _load_item(number)
