"""NER training speed beside Hugging Face's Trainer: unpadded tokens a second, for MiniLM-L6 on NCBI-disease."""

import json
import os
import sys
from functools import partial
from typing import Any

import torch

from benchmarks.harness import best, example, judge, options, scratch_project, take_turns, timed
from benchmarks.training import LAYOUT, PRECISION, export_samples, prepare, train, train_peer
from workflow_lib.training.distributed import DTYPES
from workflow_lib.training.store import RunStore

WARMUP = 3
STEPS = WARMUP + 42
"""On this corpus, the Trainer's `group_by_length` goes from long to short once in 42 steps."""
TRAINER_SETTINGS: dict[str, dict[str, Any]] = {
    "random": {"train_sampling_strategy": "random"},
    "group_by_length": {"train_sampling_strategy": "group_by_length"},
    "group_by_length, tuned": {"train_sampling_strategy": "group_by_length", "tuned": True},
    "group_by_length, compiled": {"train_sampling_strategy": "group_by_length", "torch_compile": True},
    "batch_rebalance": {
        "train_sampling_strategy": "batch_rebalance",
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 4,
    },
}
RUNS = {
    "packed": ("packed", "auto"),
    "compiled": ("packed", True),
    "padded": ("padded", "auto"),
    "bucketed": ("bucketed", "auto"),
}
"""Shardline's runs, with their `batching.strategy` and `training.compile`."""


def product_rate(model: dict) -> float:
    """The tokens a second that the layers' matrix products alone would allow, at the best rate on large squares."""
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    square, layer = (
        torch.randn(2048, 2048, dtype=DTYPES[PRECISION]),
        torch.nn.Linear(2048, 2048, dtype=DTYPES[PRECISION]),
    )
    rate = 2 * 2048**3 / min(timed(partial(layer, square)) for _ in range(10))
    width, inner = model["hidden_size"], model["intermediate_size"]
    return rate / (6 * model["num_hidden_layers"] * (4 * width**2 + 2 * width * inner))


def main() -> None:
    given = options(__doc__, turns=3)
    config = example("ncbi-disease", given.mirror)
    run = config["runs"]["ncbi"]
    training = run["training"] | {"epochs": None, "max_steps": STEPS, "precision": PRECISION}
    config["runs"] = {
        name: run
        | {"batching": run["batching"] | {"strategy": strategy}}
        | {"training": training | {"compile": compiles, "replica": number}}
        for number, (name, (strategy, compiles)) in enumerate(RUNS.items())
    }
    with scratch_project():
        prepare(config)
        store = RunStore.for_run(LAYOUT, "packed")
        shared = export_samples(store, list(range(len(store.plan.lengths))), "word_positions")
        shared |= {"labels": len(store.spec.head.labels), "warmup": WARMUP, "max_steps": STEPS}
        shared |= {"learning_rate": store.spec.training.learning_rate, "per_device_train_batch_size": 32}
        contestants = {name: lambda name=name: train(name, WARMUP, name == "compiled")[0] for name in RUNS}
        contestants |= {
            f"Trainer, {name}": lambda own=own: train_peer("ner", **shared | own)[0]
            for name, own in TRAINER_SETTINGS.items()
        }
        contestants["products"] = partial(product_rate, json.loads((store.weights_dir / "config.json").read_text()))
        speeds = take_turns(given.turns, contestants, "tokens/s")
    verdicts = [
        judge("NER, over the Trainer's default", speeds["packed"], speeds["Trainer, random"], at_least=3),
        judge("NER, over its best setting", speeds["packed"], best(speeds, "Trainer"), at_least=1.3),
        judge("NER, share of the matrix-product rate", speeds["packed"], speeds["products"]),
        judge("NER, compiled over uncompiled", speeds["compiled"], speeds["packed"]),
        judge("NER, bucketed over padded", speeds["bucketed"], speeds["padded"]),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
