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
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from workflow_lib.core.arrays import Array
from workflow_lib.core.processes import exit_with_parent, keep_freed_memory

AHEAD_PER_WORKER = 2
BUNDLE_SECONDS = 0.02
"""Quick items go in bundles of about this much work: a hand-over costs more than making a step of short texts."""
LONGEST_BUNDLE_SECONDS = 0.1
"""Where items turn out slower than the last were, a worker hands over what it has."""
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


def prefetch(produce: Callable[[int], Item], numbers: Iterable[int], workers: int) -> Generator[Item, None, None]:
    """Not torch's DataLoader: its workers die of the TERM that SLURM sends, and take the rank along."""
    if not workers:
        for number in numbers:  # `map` would take a stray StopIteration for the end
            yield produce(number)
        return
    slots = [mmap.mmap(-1, SLOT_BYTES) for _ in range(workers * AHEAD_PER_WORKER + 1)]
    # Forked workers inherit `produce`, with its memory maps, instead of unpickling a copy.
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("fork"), _start_worker, (produce, slots, os.getpid())
    )
    pending: deque[tuple[list[int], int, Future[bytes | None]]] = deque()
    left, given = iter(numbers), 0

    def order(slot: int, count: int) -> None:
        if wanted := list(islice(left, count)):
            pending.append((wanted, slot, pool.submit(_work, wanted, slot)))

    try:
        for slot in range(len(slots)):
            order(slot, 1)
        while pending:
            wanted, slot, future = pending.popleft()
            items, seconds, error = pickle.loads(future.result() or slots[slot])
            yield from items
            if error is not None:
                raise error
            given += len(items)
            if rest := wanted[len(items) :]:
                pending.appendleft((rest, slot, pool.submit(_work, rest, slot)))
            else:  # no more than were given so far, so that the first few are not kept waiting
                order(slot, max(1, min(given, int(len(items) * BUNDLE_SECONDS / seconds))))
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(produce: Callable[[int], Any], slots: list[mmap.mmap], parent: int) -> None:
    global _produce, _slots
    _produce, _slots = produce, slots
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_with_parent(parent)
    torch.set_num_threads(1)  # a fork has none of the parent's threads, and OpenMP would wait for them for ever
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
            if time.perf_counter() - began > LONGEST_BUNDLE_SECONDS:
                break
    except Exception as error:
        failure = _portable(error)
    return _Bundle(items, time.perf_counter() - began, failure)


def _portable(error: Exception) -> Exception:
    """Pickling drops an error's traceback, and some errors do not survive it at all."""
    told = f"In a loading worker:\n{''.join(traceback.format_exception(error))}"
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(told)
    copy.add_note(told)
    return copy


def _reduce_array(array: Array) -> Any:
    """For small arrays of numbers, NumPy's own way takes half as long again."""
    if array.flags.c_contiguous and array.dtype.kind in "biuf":
        return np.ndarray, (array.shape, array.dtype, pickle.PickleBuffer(array.data))
    return array.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
