"""Computes the next few items in worker processes, and gives them back in order."""

import copyreg
import gc
import mmap
import multiprocessing
import os
import pickle
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.processes import exit_with_parent, keep_freed_memory

AHEAD_PER_WORKER = 2
BUNDLE_SECONDS = 0.02
"""Quick items go in bundles of about this much work: a hand-over costs more than making a step of short texts."""
SLOT_BYTES = 1 << 27
"""Bundles come back through shared memory, of which only what they fill is allocated. Larger ones take the pipe."""

Item = TypeVar("Item")

_produce: Callable[[int], Any]
_slots: list[mmap.mmap]


class _Bundle(NamedTuple):
    items: list[Any]
    seconds: float
    error: Exception | None
    """What the item after these raised."""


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
    left, made, seconds = iter(numbers), 0, 0.0

    def order(slot: int, count: int) -> None:
        if wanted := list(islice(left, count)):
            pending.append((slot, pool.submit(_work, wanted, slot)))

    try:
        for slot in range(len(slots)):
            order(slot, 1)
        while pending:
            slot, future = pending.popleft()
            bundle: _Bundle = pickle.loads(future.result() or slots[slot])
            yield from bundle.items
            if bundle.error:
                raise bundle.error
            made, seconds = made + len(bundle.items), seconds + bundle.seconds
            # By the mean so far, and never more than were seen: one quick item must not bring a heap of large ones.
            order(slot, max(1, int(made * BUNDLE_SECONDS / max(seconds, BUNDLE_SECONDS))))
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(produce: Callable[[int], Any], slots: list[mmap.mmap], parent: int) -> None:
    global _produce, _slots
    _produce, _slots = produce, slots
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent(parent)
    keep_freed_memory()
    gc.freeze()  # collecting the parent's objects would copy their pages


def _work(numbers: list[int], slot: int) -> bytes | None:
    bundle = _make(numbers)
    _slots[slot].seek(0)
    pickler = pickle.Pickler(_slots[slot], pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = copyreg.dispatch_table | {np.ndarray: _reduce_array}
    try:
        pickler.dump(bundle)
    except ValueError:  # it does not fit
        return pickle.dumps(bundle, pickle.HIGHEST_PROTOCOL)
    return None


def _make(numbers: list[int]) -> _Bundle:
    items, failure, began = [], None, time.perf_counter()
    try:
        for number in numbers:
            items.append(_produce(number))
    except Exception as error:
        error.add_note(f"In a loading worker:\n{traceback.format_exc()}")  # pickling drops the traceback
        failure = error
    return _Bundle(items, time.perf_counter() - began, failure)


def _reduce_array(array: Array) -> Any:
    """For small arrays of numbers, NumPy's own way takes half as long again."""
    if array.flags.c_contiguous and array.dtype.kind in "biuf":
        return np.ndarray, (array.shape, array.dtype, pickle.PickleBuffer(array.data))
    return array.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
