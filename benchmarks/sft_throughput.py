"""SFT speed and memory beside TRL's SFTTrainer: SmolLM2-135M on chats of mixed length, the same samples a step."""

import statistics
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import psutil

from benchmarks.harness import example, judge, options, scratch_project, spread, take_turns
from benchmarks.training import LAYOUT, PRECISION, export_samples, prepare, train, train_peer
from workflow_lib.training.store import RunStore

WARMUP = 1
"""The first step is not timed. It pays for the first use of most of the memory, and for any compiling."""
BATCH = 8
"""TRL's default."""
UNPADDED = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH, "gradient_checkpointing": False}
"""A sample a pass has no padding. TRL's `padding_free` and `packing` keep samples apart only with FlashAttention."""
TRL_SETTINGS = {
    "TRL, default": {},
    "TRL, a sample a pass, nothing recomputed": UNPADDED,
    "TRL, the same, tuned": UNPADDED | {"tuned": True},
    "TRL, the same, compiled": UNPADDED | {"torch_compile": True},
}


@contextmanager
def sampling_memory() -> Iterator[list[int]]:
    """The proportional set size of all our children together, twice a second."""
    sums, done = [], threading.Event()

    def sample() -> None:
        while not done.wait(0.5):
            with suppress(psutil.Error):
                sums.append(sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True)))

    threading.Thread(target=sample).start()
    try:
        yield sums
    finally:
        done.set()


def main() -> None:
    given = options(__doc__, turns=3, steps=2)
    config, peaks = example("sft", given.mirror), defaultdict(list)
    config["runs"]["sft"] |= {
        "batching": {"global_batch_size": BATCH, "cutoff_len": 1024, "micro_batch_tokens": 1024},
        "training": {"max_steps": WARMUP + given.steps, "learning_rate": 2e-5, "precision": PRECISION},
    }

    def noting_peak(name, run):
        with sampling_memory() as sums:
            speed, usage = run()
        peaks[name].append(max(usage.peak_bytes, *sums) / 1e9)
        return speed

    with scratch_project():
        prepare(config)
        store = RunStore.for_run(LAYOUT, "sft")
        shared = export_samples(store, store.plan.order.tolist(), "label_positions", shift=1)
        runs = {"Shardline": partial(train, "sft", WARMUP)}
        runs |= {name: partial(train_peer, "sft", WARMUP, **shared, **own) for name, own in TRL_SETTINGS.items()}
        speeds = take_turns(
            given.turns, {name: partial(noting_peak, name, run) for name, run in runs.items()}, "tokens/s"
        )
    for name, values in peaks.items():
        print(f"  {name}: {spread(values)} GB")
    fastest = max(TRL_SETTINGS, key=lambda name: statistics.median(speeds[name]))
    verdicts = [
        judge("SFT, over TRL's default", speeds["Shardline"], speeds["TRL, default"], at_least=2),
        judge(f"SFT, over the fastest, '{fastest}'", speeds["Shardline"], speeds[fastest], at_least=1.15),
        judge("SFT, memory against the fastest", peaks["Shardline"], peaks[fastest], at_most=1),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
