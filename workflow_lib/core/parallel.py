"""Maps a function over items in several processes."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_processes(function: Callable[[Item], Result], items: Sequence[Item], num_workers: int) -> Iterator[Result]:
    """Yields `function(item)` for each item in order, from forked workers. With one worker or item, nothing forks."""
    if (num_workers := min(num_workers, len(items))) <= 1:
        yield from map(function, items)
        return
    with ProcessPoolExecutor(num_workers, multiprocessing.get_context("fork")) as pool:
        yield from pool.map(function, items)
