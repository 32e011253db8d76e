"""Runs a user's transform with random numbers that depend on the sample, not on the worker or the rank."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from workflow_lib.core.digests import derive_seed
from workflow_lib.shards.cache import Sample


def apply_seeded_transform(samples: Sequence[Sample], transform: Callable[[Sample], Any]) -> list[Any]:
    """Returns `transform(sample)` for each sample, with the global generators seeded from the sample's `rng_key`.

    Augmentations use the global generators of `random`, NumPy and torch, whose states are restored afterwards.
    The `rng_key` is the run's seed, the step and the sample's index, so each visit gets other numbers.
    """
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    results = []
    try:
        for sample in samples:
            seed = derive_seed("transform", *sample.rng_key)
            random.seed(seed)
            np.random.seed(seed >> 28)  # the high bits: torch has the same generator, and takes the low ones
            torch.default_generator.manual_seed(seed)
            results.append(transform(sample))
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
    return results
