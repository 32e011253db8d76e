"""Runs the training benchmarks' contestants. Shardline's time is that of steps.jsonl, data wait included."""

import json
import os
import shutil
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.harness import Usage, call, configure, snakemake, stages
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.launch.node import CPU_ENVIRONMENT
from workflow_lib.models.collator import IGNORE_INDEX, SequenceCollator
from workflow_lib.training.steplog import read_step_log
from workflow_lib.training.store import RunStore

LAYOUT = ResultsLayout(Path("results"))
BF16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
"""Whether both sides train in bf16. Where the CPU would emulate it, both are faster in fp32."""
PRECISION = "bf16" if BF16 else "fp32"
COMPILING_STEP = 5
"""A compiled contestant's step is not timed if it takes this many times as long for a token as the median step."""


def prepare(config: dict) -> None:
    configure(config)
    snakemake("prepare")


@contextmanager
def restoring_store(run: str) -> Iterator[RunStore]:
    """Removes what the block adds to the run's store, so that the next turn trains again."""
    store = RunStore.for_run(LAYOUT, run)
    planned = set(store.root.iterdir())
    yield store
    for made in set(store.root.iterdir()) - planned:
        shutil.rmtree(made) if made.is_dir() else made.unlink()


def train(run: str, warmup: int, compiled: bool = False) -> tuple[float, Usage]:
    """Returns Shardline's unpadded tokens a second, after `warmup` steps."""
    with restoring_store(run) as store:
        usage = stages()("train", run=run)
        return _tokens_a_second(list(read_step_log(store.step_log_path))[warmup:], compiled), usage


def train_peer(function: str, warmup: int, tuned: bool = False, **settings: Any) -> tuple[float, Usage]:
    """Returns the unpadded tokens a second of a function in peers/trainers.py, after `warmup` steps.

    With `tuned`, the peer starts with the same environment variables as Shardline's ranks.
    """
    with patch.dict(os.environ, CPU_ENVIRONMENT if tuned else {}):
        steps, usage = call(f"peers.trainers:{function}", "training", bf16=BF16, **settings)
    return _tokens_a_second(steps[warmup:], settings.get("torch_compile", False)), usage


def _tokens_a_second(steps: list[dict], compiled: bool) -> float:
    if compiled:
        typical = statistics.median(step["seconds"] / step["tokens"] for step in steps)
        steps = [step for step in steps if step["seconds"] / step["tokens"] < COMPILING_STEP * typical]
    return float(sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps))


def export_samples(store: RunStore, numbers: list[int], positions: str, shift: int = 0) -> dict[str, str]:
    """For a peer: these samples as ids and labels, and where the model is."""
    learner, samples = store.spec.task.learner(store.spec.head), []
    for sample in map(store.open_sample_reader(), numbers):
        batch = learner.collate([sample], SequenceCollator(packed=False, pad_id=0))
        labels = dict(zip((batch[positions] + shift).tolist(), batch["labels"].tolist(), strict=True))
        ids = batch["input_ids"][0].tolist()
        samples.append(
            {"input_ids": ids, "labels": [labels.get(position, IGNORE_INDEX) for position in range(len(ids))]}
        )
    Path("samples.json").write_text(json.dumps(samples))
    return {"samples": "samples.json", "weights": str(store.weights_dir), "tokenizer": str(store.tokenizer_dir)}
