"""Computes the next few items in worker processes, and gives them back in order."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, TypeVar

from workflow_lib.core.processes import exit_with_parent

AHEAD_PER_WORKER = 2

Item = TypeVar("Item")

_produce: Callable[[int], Any]


def prefetch(produce: Callable[[int], Item], numbers: Iterable[int], workers: int) -> Iterator[Item]:
    """Not torch's DataLoader: its workers die of the TERM that SLURM sends, and take the rank along."""
    if not workers:
        yield from map(produce, numbers)
        return
    # Forked workers inherit `produce`, with its memory maps, instead of unpickling a copy.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (produce, os.getpid()))
    pending: deque[Future[Item]] = deque()
    try:
        for number in numbers:
            pending.append(pool.submit(_work, number))
            if len(pending) > workers * AHEAD_PER_WORKER:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(produce: Callable[[int], Any], parent: int) -> None:
    global _produce
    _produce = produce
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent(parent)


def _work(number: int) -> Any:
    return _produce(number)
