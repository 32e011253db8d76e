"""SFT speed and memory beside TRL's SFTTrainer: SmolLM2-135M on chats of mixed length, the same samples a step."""

import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import psutil
import torch

from benchmarks.harness import best, call, example, judge, options, scratch_project, spread, take_turns
from benchmarks.training import LAYOUT, export_samples, prepare, train
from workflow_lib.training.store import RunStore

WARMUP = 0
"""A step takes so long that the first one's allocations do not show."""
BATCH = 8
"""TRL's default."""
BF16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
"""TRL's default too. Where the CPU would emulate it, both sides are faster in fp32."""
TRL_SETTINGS = {
    "TRL, default": {},
    "TRL, a sample a pass, nothing recomputed": {
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": BATCH,
        "gradient_checkpointing": False,
    },
}
"""A sample a pass has no padding. TRL's `padding_free` and `packing` keep samples apart only with FlashAttention."""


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
    given = options(__doc__, turns=3, steps=3)
    config, peaks = example("sft", given.mirror), defaultdict(list)
    config["runs"]["sft"] |= {
        "batching": {"global_batch_size": BATCH, "cutoff_len": 1024, "micro_batch_tokens": 1024},
        "training": {"max_steps": WARMUP + given.steps, "learning_rate": 2e-5, "precision": "bf16" if BF16 else "fp32"},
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
        shared |= {"warmup": WARMUP, "bf16": BF16}
        runs = {"Shardline": partial(train, "sft", WARMUP)}
        runs |= {
            name: partial(call, "peers.trainers:sft", "training", **shared, **own) for name, own in TRL_SETTINGS.items()
        }
        speeds = take_turns(
            given.turns, {name: partial(noting_peak, name, run) for name, run in runs.items()}, "tokens/s"
        )
    for name, values in peaks.items():
        print(f"  {name}: {spread(values)} GB")
    verdicts = [
        judge("SFT, over TRL's default", speeds["Shardline"], speeds["TRL, default"], at_least=2),
        judge("SFT, memory against TRL's default", peaks["Shardline"], peaks["TRL, default"], at_most=1),
        judge("SFT, over the faster of TRL's settings", speeds["Shardline"], best(speeds, "TRL")),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
