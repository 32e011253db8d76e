"""The slowest rank's cost over the fastest's, on 64 simulated ranks of 32 samples, beside round-robin."""

import sys

import numpy as np

from benchmarks.harness import judge, options
from workflow_lib.batching.placement import Topology, assign_microbatches, estimate_cost
from workflow_lib.batching.plan import CorpusIndex, make_plan
from workflow_lib.batching.settings import BatchingSettings, PlanLength

RANKS, SAMPLES = 64, 32
SHAPES = [(43, 54, 98, 124), (45, 62, 634, 746), (175, 258, 349, 503), (215, 300, 449, 663), (436, 761, 1437, 1800)]
"""The mean, p90, p99 and longest of the five datasets that PRISM trains on, in tokens."""
LONG_SHAPE = (4179, 8710, 11072, 13196)
"""Of one that it leaves out."""


def lengths_like(shape: tuple[int, ...], count: int) -> np.ndarray:
    """With those three quantiles, and below them a curve that is bent until the mean fits."""
    mean, *upper = shape
    shares = (np.arange(count) + 0.5) / count
    tail = np.geomspace(*upper[:2], (shares >= 0.9).sum() - (top := (shares >= 0.99).sum()))
    tail = np.append(tail, np.linspace(*upper[1:], top))
    curves = (
        np.append(1 + (upper[0] - 1) * (shares[shares < 0.9] / 0.9) ** bend, tail)
        for bend in np.geomspace(0.05, 20, 200)
    )
    return min(curves, key=lambda curve: abs(curve.mean() - mean)).round().astype(np.int32)


def compare(name: str, shapes: list[tuple[int, ...]], steps: int, at_most: float | None) -> bool:
    settings = BatchingSettings(global_batch_size=RANKS * SAMPLES)
    each = steps * RANKS * SAMPLES // len(shapes) + 1
    lengths = np.concatenate([lengths_like(shape, each) for shape in shapes])
    plan = make_plan(
        CorpusIndex([[len(lengths)]], lengths, lengths),
        settings.global_batch_spec,
        seed=0,
        length=PlanLength(max_steps=steps),
    )
    numbers = range(1, steps + 1)
    placed = [assign_microbatches(plan, step, Topology(RANKS), settings) for step in numbers]
    ours = np.array(
        [[estimate_cost(lengths[np.concatenate(batches).astype(int)]).sum() for batches in step] for step in placed]
    )
    in_turn = np.array(
        [estimate_cost(lengths[plan.step_samples(step)]).reshape(SAMPLES, RANKS).sum(axis=0) for step in numbers]
    )
    judge(f"Balance, {name}, round-robin", in_turn.max(axis=1), in_turn.min(axis=1))
    return judge(f"Balance, {name}", ours.max(axis=1), ours.min(axis=1), at_most=at_most)


def main() -> None:
    steps = options(__doc__, steps=100).steps
    mixes = {"five datasets": SHAPES, "with the long one": [*SHAPES, LONG_SHAPE]}
    sys.exit(not all([compare(name, shapes, steps, 1.05) for name, shapes in mixes.items()]))  # noqa: C419 - both print


if __name__ == "__main__":
    main()
