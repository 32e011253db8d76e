"""The rehearsed peak memory of a training step, against the growth of the resident memory in a real step on a CPU."""

import gc
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import options
from tests.support.language import rows_of, use_rows
from tests.support.project import Project
from workflow_lib.batching.generator import Step, as_tensors
from workflow_lib.checks.memory_needs import MemoryEstimator
from workflow_lib.checks.workloads import PlannedWorkload
from workflow_lib.config.run_settings import RunSettings
from workflow_lib.training.builders import CPU, ModelBuilder
from workflow_lib.training.distributed import DistributedContext
from workflow_lib.training.engines.interface import EngineSetup

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TOLERANCE = 0.15


def ner(project: Project) -> None:
    project.configure(batching={"global_batch_size": 73})


def crf_with_2000_types(project: Project) -> None:
    rest = "was seen in the second of the two samples ".replace(" ", " O\n")
    project.write("data/train.tsv", "".join(f"case B-T{n}\n{n} I-T{n}\n{rest}\n" for n in range(2000)))
    project.config["datasets"]["news"]["splits"] = {"train": "data/train.tsv"}
    project.configure(task={"decode_type": "crf"}, batching={"global_batch_size": 32})


def sft(project: Project) -> None:
    use_rows(project, {"train": rows_of("conversations", "train", 12)})
    project.configure(task={"kind": "sft"}, batching={"global_batch_size": 12, "cutoff_len": 512})


def causal_lm(project: Project) -> None:
    use_rows(project, {"train": rows_of("text", "train", 73)})
    project.configure(task={"kind": "causal_lm"}, batching={"global_batch_size": 4, "cutoff_len": 256})


CASES = [
    (MINILM, ner),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", sft),
    ("distilbert/distilgpt2", causal_lm),
    (MINILM, crf_with_2000_types),
]


def read_status(key: str) -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(key))
    return int(line.split()[1]) * 1024


def measure_step(project: Project, workload: PlannedWorkload, run: RunSettings) -> int:
    """By how much the peak of resident memory exceeds that before the engine was built, without mapped files."""
    batch = as_tensors(workload.collate(workload.find_heaviest(run)[0], run.batching.packed))
    gc.collect()
    before = read_status("RssAnon")
    model, sources = ModelBuilder.from_store(project.store).build_for_engine(run.parallel, run.batching.packed)
    engine = run.parallel.build_engine(EngineSetup(model, run.training, "fp32", DistributedContext(CPU)))
    engine.load_weights(sources)
    del sources
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    engine.train_step(Step(1, [batch], 1, [], 0), 1e-4, lambda *_: None)
    return read_status("VmHWM") - read_status("RssFile") - before


def main() -> None:
    options(__doc__)
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:  # or malloc would keep freed tensors
        os.execve(sys.executable, sys.orig_argv, os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"})
    errors = []
    for model, set_task in CASES:
        with tempfile.TemporaryDirectory() as folder:
            set_task(project := Project(Path(folder), model))
            run = project.prepare().snapshot().config.runs["tagger"]
            began, workload = time.process_time(), PlannedWorkload(project.store)
            estimator = MemoryEstimator(workload, run, on_gpu=False)
            rehearsed, seconds = estimator.estimate_training(run).rank.total, time.process_time() - began
            assert not estimator.failure, estimator.failure
            measured = measure_step(project, workload, run)
            errors.append(rehearsed / measured - 1)
            print(
                f"{model}, {set_task.__name__}, {workload.find_heaviest(run)[0]}: rehearsed {rehearsed / 1e9:.2f} GB "
                f"in {seconds:.1f} CPU seconds, measured {measured / 1e9:.2f} GB, {errors[-1]:+.1%}",
                flush=True,
            )
    sys.exit(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    main()
