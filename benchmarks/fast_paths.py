"""What the two special fast paths save: the word cache in a whole `prepare`, and CPU dropout in a training step.

A fast path stays only if it saves a tenth. Both are timed as CPU seconds of this process, on one thread. A long
training is nearly all steps, so start-up, saves and the export are left out.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import islice
from unittest.mock import patch

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")

import torch

from benchmarks.harness import configure, example, judge, options, scratch_project, take_turns
from benchmarks.synthetic import text_config, write_texts
from workflow_lib.api import PreparedRun
from workflow_lib.config.loading import load_config
from workflow_lib.config.raw_inputs import DigestCache
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.core.files import remove_folder
from workflow_lib.stages.jobs import JOB_CLASSES, JobContext, iter_dataset_jobs, iter_run_jobs

STEPS = 5
NO_WORD_CACHE = {"workflow_lib.models.tokenizer.tokenizes_words_independently": lambda _: False}
TORCH_DROPOUT = dict.fromkeys(
    ("workflow_lib.models.dropout.dropout", "workflow_lib.models.grouped_attention.fast_dropout"),
    torch.nn.functional.dropout,
)


def cpu_seconds(work: Callable[[], object], patches: dict[str, object]) -> float:
    with ExitStack() as stack:
        for target, replacement in patches.items():
            stack.enter_context(patch(target, replacement))
        began = time.process_time()
        work()
        return time.process_time() - began


def prepare(run: str) -> None:
    """Runs every stage up to `stage`, from the raw files."""
    snapshot = ConfigSnapshot.from_config(load_config(), DigestCache())
    for name in ("datasets", "tokens", "store", "runs"):
        remove_folder(snapshot.layout.root / name)
    dataset_jobs = (job for dataset in snapshot.config.datasets for job in iter_dataset_jobs(snapshot, dataset))
    for stage, wildcards in [*dataset_jobs, *iter_run_jobs(snapshot, run)]:
        JOB_CLASSES[stage].from_snapshot(snapshot, **wildcards).execute(JobContext(snapshot.layout))
        if stage == "stage":
            return


def compare(what: str, turns: int, work: Callable[[], object], patches: dict[str, object]) -> bool:
    contestants = {"with": partial(cpu_seconds, work, {}), "without": partial(cpu_seconds, work, patches)}
    seconds = take_turns(turns, contestants, "s")
    return judge(f"{what}, time with it over time without", seconds["with"], seconds["without"], at_most=0.9)


def main() -> None:
    given = options(__doc__, turns=3, texts=50_000)
    with scratch_project():
        config = example("ncbi-disease", given.mirror)
        config["runs"]["ncbi"]["batching"]["workers"] = 0
        configure(config)
        prepare("ncbi")
        run = PreparedRun("ncbi")
        model = run.model()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def train() -> None:
            for step in islice(run.batches(), STEPS):
                for batch in step:
                    model(batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()

        verdicts = [compare("CPU dropout", given.turns, train, TORCH_DROPOUT)]
        write_texts("texts.jsonl", given.texts, median_words=60, rare_share=0.1)
        configure(text_config("texts"))
        verdicts.append(compare("The word cache", given.turns, partial(prepare, "texts"), NO_WORD_CACHE))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
