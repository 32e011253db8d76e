"""NER training speed beside Hugging Face's Trainer: unpadded tokens a second, on NCBI-disease.

Both sides get the same model, samples, batch size, optimizer and threads, each turn in a fresh process.
Shardline's time is what its own steps.jsonl records, data wait and bookkeeping included.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import yaml

from workflow_lib.controller.project import WORKFLOW, create_project
from workflow_lib.core.layout import Layout
from workflow_lib.training.store import Store

WARMUP_STEPS = 3
TARGET = 2.0


def shardline_turn(config: dict, turn: int) -> float:
    config["runs"]["ncbi"]["training"]["seed"] = turn
    Path("config/config.yaml").write_text(yaml.safe_dump(config))
    log = Path("results/runs/ncbi/steps.jsonl")
    done = subprocess.run(
        [sys.executable, "-m", "snakemake", str(log), "--cores", "all"], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    steps = [json.loads(line) for line in log.read_text().splitlines()][WARMUP_STEPS:]
    return sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps)


def trainer_turn(batch_size: int) -> tuple[float, float]:
    """On the samples that Shardline has just trained on. Returns the speed, and the share of real tokens."""
    import transformers

    from workflow_lib.models.rows import Rows

    store = Store.of_run(Layout(Path("results")), "ncbi")
    spec, examples = store.spec, []
    learner = spec.task.learner(spec.head)
    for sample in map(store.sample_reader(), store.plan.order.tolist()):
        batch = learner.collate([sample], Rows(packed=False, pad_id=0))
        labels = dict(zip(batch["word_positions"].tolist(), batch["labels"].tolist(), strict=True))
        ids = batch["input_ids"][0].tolist()
        examples.append({"input_ids": ids, "labels": [labels.get(position, -100) for position in range(len(ids))]})

    masks, ends = [], []

    class Timed(transformers.Trainer):
        def training_step(self, model, inputs, *others, **keywords):
            masks.append(inputs["attention_mask"])
            return super().training_step(model, inputs, *others, **keywords)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    trainer = Timed(
        model=transformers.AutoModelForTokenClassification.from_pretrained(
            store.weights, num_labels=len(spec.head.labels)
        ),
        args=transformers.TrainingArguments(
            output_dir="trainer",
            per_device_train_batch_size=batch_size,
            num_train_epochs=1,
            learning_rate=spec.training.learning_rate,
            seed=spec.training.seed,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        ),
        train_dataset=examples,
        data_collator=transformers.DataCollatorForTokenClassification(
            transformers.AutoTokenizer.from_pretrained(store.tokenizer)
        ),
        callbacks=[Clock()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    real = sum(int(mask.sum()) for mask in masks[WARMUP_STEPS:])
    return real / (ends[-1] - ends[WARMUP_STEPS - 1]), real / sum(mask.numel() for mask in masks[WARMUP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mirror", type=lambda path: str(Path(path).resolve()), help="a folder with the corpus")
    parser.add_argument("--steps", type=int, default=33)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()

    config = yaml.safe_load((WORKFLOW / "config/examples/ncbi-disease.yaml").read_text()) | {"mirror": arguments.mirror}
    run = config["runs"]["ncbi"]
    run["training"] |= {"epochs": None, "max_steps": arguments.steps}
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        create_project(Path(folder))
        os.chdir(folder)
        for turn in range(arguments.turns):
            ours = shardline_turn(config, turn)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                theirs, real = process.submit(trainer_turn, run["batching"]["global_batch_size"]).result()
            ratios.append(ours / theirs)
            print(
                f"Shardline {ours:,.0f}, Trainer {theirs:,.0f} tokens/s ({real:.0%} real): {ratios[-1]:.2f}x",
                flush=True,
            )
    median = statistics.median(ratios)
    print(f"median {median:.2f}x (from {min(ratios):.2f} to {max(ratios):.2f}); the target is {TARGET}x")
    sys.exit(median < TARGET)


if __name__ == "__main__":
    main()
