"""Computes the next few items in worker processes, and gives them back in order."""

import mmap
import multiprocessing
import os
import pickle
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import cycle
from typing import Any, TypeVar

from workflow_lib.core.processes import exit_with_parent

AHEAD_PER_WORKER = 2
SLOT_BYTES = 1 << 27
"""Items come back through shared memory, of which only what they fill is allocated. Larger ones take the pipe."""

Item = TypeVar("Item")

_produce: Callable[[int], Any]
_slots: list[mmap.mmap]


def prefetch(produce: Callable[[int], Item], numbers: Iterable[int], workers: int) -> Iterator[Item]:
    """Not torch's DataLoader: its workers die of the TERM that SLURM sends, and take the rank along."""
    if not workers:
        yield from map(produce, numbers)
        return
    slots = [mmap.mmap(-1, SLOT_BYTES) for _ in range(workers * AHEAD_PER_WORKER + 1)]
    # Forked workers inherit `produce`, with its memory maps, instead of unpickling a copy.
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("fork"), _start_worker, (produce, slots, os.getpid())
    )
    pending: deque[tuple[int, Future[bytes | None]]] = deque()

    def oldest() -> Item:
        slot, future = pending.popleft()
        item: Item = pickle.loads(future.result() or slots[slot])
        return item

    try:
        for slot, number in zip(cycle(range(len(slots))), numbers):
            pending.append((slot, pool.submit(_work, number, slot)))
            if len(pending) == len(slots):
                yield oldest()
        while pending:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(produce: Callable[[int], Any], slots: list[mmap.mmap], parent: int) -> None:
    global _produce, _slots
    _produce, _slots = produce, slots
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent(parent)


def _work(number: int, slot: int) -> bytes | None:
    item = _produce(number)
    _slots[slot].seek(0)
    try:
        pickle.dump(item, _slots[slot], pickle.HIGHEST_PROTOCOL)
    except ValueError:  # it does not fit
        return pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
    return None
