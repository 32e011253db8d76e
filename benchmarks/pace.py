"""What both sides of the loading benchmarks go by."""

import time
from collections.abc import Iterator

BATCH = 32
CROP = (138, 75, 362, 299)
"""The middle 224 pixels square."""


def samples_a_second(batch_sizes: Iterator[int]) -> float:
    """Over an epoch, from its first batch on, so that starting up does not count."""
    next(batch_sizes)
    began = time.perf_counter()
    return sum(batch_sizes) / (time.perf_counter() - began)
