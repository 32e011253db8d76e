"""What both sides of the tagging benchmarks are given."""

import time
from collections.abc import Callable

import numpy as np
import torch

TAGS = ["O", *(f"{prefix}-{label}" for label in ("LOC", "MISC", "ORG", "PER") for prefix in "BI")]
BATCHES = 100


def sentences(count: int, seed: int = 0) -> list[list[str]]:
    """About 25 words each, a sixth of them in entities, as in news. Another seed changes a fifth of the types."""
    random, other, found = np.random.default_rng(0), np.random.default_rng(seed), []
    for size in random.lognormal(3.05, 0.55, count).clip(1, 120).astype(int):
        tags: list[str] = []
        while len(tags) < size:
            first = 1 + 2 * ((random.integers(4) + (other.random() < 0.2)) % 4)
            tags += [TAGS[first], *[TAGS[first + 1]] * random.integers(2)] if random.random() < 0.12 else ["O"]
        found.append(tags[:size])
    return found


def crf_seconds(prepare: Callable[[list[torch.Tensor], list[torch.Tensor]], Callable[[], object]]) -> float:
    """For a batch of 32. `prepare` lays out each sentence's emissions and tags, and is not timed."""
    torch.manual_seed(0)
    tags = [torch.tensor(list(map(TAGS.index, sentence))) for sentence in sentences(32 * BATCHES)]
    emissions = [torch.randn(len(each), len(TAGS)) for each in tags]
    steps = [prepare(emissions[start : start + 32], tags[start : start + 32]) for start in range(0, len(tags), 32)]
    steps[0]()
    began = time.perf_counter()
    for step in steps:
        step()
    return (time.perf_counter() - began) / BATCHES


def scoring_seconds(score: Callable[[list[list[str]], list[list[str]]], float]) -> tuple[float, float]:
    """For a million tags, and the F1."""
    gold, predicted, began = sentences(42_000), sentences(42_000, seed=1), time.perf_counter()
    f1 = score(gold, predicted)
    return (time.perf_counter() - began) * 1e6 / sum(map(len, gold)), f1
