"""Our side of the training benchmarks. Its time is what steps.jsonl records, data wait and bookkeeping included."""

import json
import shutil
from pathlib import Path

from benchmarks.harness import Usage, configure, snakemake, stages
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.models.collator import IGNORE_INDEX, SequenceCollator
from workflow_lib.training.steplog import read_step_log
from workflow_lib.training.store import RunStore

LAYOUT = ResultsLayout(Path("results"))


def prepare(config: dict) -> None:
    configure(config)
    snakemake("prepare")


def train(run: str, warmup: int) -> tuple[float, Usage]:
    """Unpadded tokens a second. The store is put back, so that the next turn trains again."""
    store = RunStore.for_run(LAYOUT, run)
    planned = set(store.root.iterdir())
    usage = stages()("train", run=run)
    steps = list(read_step_log(store.step_log_path))[warmup:]
    for made in set(store.root.iterdir()) - planned:
        shutil.rmtree(made) if made.is_dir() else made.unlink()
    return sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps), usage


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
