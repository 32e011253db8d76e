"""NER training speed beside Hugging Face's Trainer: unpadded tokens a second, for MiniLM-L6 on NCBI-disease."""

import json
import os
import sys
from functools import partial

import torch

from benchmarks.harness import best, call, example, judge, options, scratch_project, take_turns, timed
from benchmarks.training import LAYOUT, export_samples, prepare, train
from workflow_lib.training.store import RunStore

WARMUP = 3
STEPS = WARMUP + 42
"""On this corpus, the Trainer's `group_by_length` goes from long to short once in 42 steps."""
SAMPLERS = {
    "random": {"per_device_train_batch_size": 32},
    "group_by_length": {"per_device_train_batch_size": 32},
    "batch_rebalance": {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4},
}


def product_rate(model: dict) -> float:
    """The tokens a second that the layers' matrix products alone would allow, at the best rate on large squares."""
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    square, layer = torch.randn(2048, 2048), torch.nn.Linear(2048, 2048)
    rate = 2 * 2048**3 / min(timed(partial(layer, square)) for _ in range(10))
    width, inner = model["hidden_size"], model["intermediate_size"]
    return rate / (6 * model["num_hidden_layers"] * (4 * width**2 + 2 * width * inner))


def main() -> None:
    given = options(__doc__, turns=3)
    config = example("ncbi-disease", given.mirror)
    run = config["runs"]["ncbi"]
    config["runs"] = {
        strategy: run
        | {"batching": run["batching"] | {"strategy": strategy}}
        | {"training": run["training"] | {"epochs": None, "max_steps": STEPS, "replica": number}}
        for number, strategy in enumerate(["packed", "padded", "bucketed"])
    }
    with scratch_project():
        prepare(config)
        store = RunStore.for_run(LAYOUT, "packed")
        shared = export_samples(store, list(range(len(store.plan.lengths))), "word_positions")
        shared |= {"labels": len(store.spec.head.labels), "warmup": WARMUP, "max_steps": STEPS}
        shared |= {"learning_rate": store.spec.training.learning_rate}

        def peer(sampler: str) -> float:
            return call(
                "peers.trainers:ner", "training", **shared, **SAMPLERS[sampler], train_sampling_strategy=sampler
            )[0]

        contestants = {name: lambda name=name: train(name, WARMUP)[0] for name in config["runs"]}
        contestants |= {f"Trainer, {name}": partial(peer, name) for name in SAMPLERS}
        contestants["products"] = partial(product_rate, json.loads((store.weights_dir / "config.json").read_text()))
        speeds = take_turns(given.turns, contestants, "tokens/s")
    verdicts = [
        judge("NER, over the Trainer's default", speeds["packed"], speeds["Trainer, random"], at_least=2.5),
        judge("NER, over its fastest sampler", speeds["packed"], best(speeds, "Trainer"), at_least=1.1),
        judge("NER, share of the matrix-product rate", speeds["packed"], speeds["products"]),
        judge("NER, bucketed over padded", speeds["bucketed"], speeds["padded"]),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
