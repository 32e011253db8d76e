"""Trains BERT-base NER and a 1B SFT on one GPU, beside Hugging Face's Trainer at its best.

It also times the kernels, and checks the estimates of memory.

Each contestant has a fresh process, the same samples, the same samples a step, fp32 weights under bf16 autocast, and
fused AdamW. It trains for two epochs, and the second is timed, so that compilation is not. It needs no network and no
Snakemake. The exit status is 1 unless every contestant ran and Shardline's best is faster than the Trainer's best.
"""

import argparse
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers

from benchmarks.gpu_memory import CASES, check_memory
from benchmarks.gpu_workloads import MODEL_DIR, WORKLOADS, TrainingWorkload
from benchmarks.harness import call, scratch_project, stages
from benchmarks.peers.gpu_trainer import find_padding_free_attention
from benchmarks.training import LAYOUT, export_samples
from workflow_lib.launch.node import GPU_ALLOCATOR_OPTIONS
from workflow_lib.training.flops import get_peak_flops
from workflow_lib.training.steplog import read_step_log
from workflow_lib.training.store import RunStore

PARTS = ("ner", "sft", "kernels", "memory")
RUNS = {"eager": False, "compiled": True}
"""Shardline's runs, with their `training.compile`."""
HEADER = f"  {'':<48}{'tokens/s':>10}{'MFU':>8}{'peak GB':>9}{'epoch 1':>9}{'epoch 2':>9}"


@dataclass(frozen=True)
class Result:
    """Holds what one contestant measured."""

    epoch_seconds: list[float]
    peak_memory: int
    """The most bytes that torch reserved on a GPU, or on a CPU the process's resident bytes."""
    note: str = ""
    mfu: float | None = None
    """The model FLOPs utilisation in the second epoch, which only Shardline reports."""

    @property
    def seconds(self) -> float:
        """The time of the second epoch."""
        return self.epoch_seconds[1]


def train_shardline(run: str, workload: TrainingWorkload) -> Result:
    """Runs the `train` stage, and returns what its step log says, data wait and bookkeeping included."""
    stages()("train", run=run)
    store = RunStore.for_run(LAYOUT, run)
    steps = list(read_step_log(store.step_log_path))
    kernels = store.read_provenance(len(steps)).stretches[-1].kernels
    for folder in (store.root, LAYOUT.run(run).root):  # the weights of a 1B model would fill a small disk
        shutil.rmtree(folder)
    first, second = steps[: workload.steps], steps[workload.steps :]
    seconds = [sum(step["seconds"] for step in epoch) for epoch in (first, second)]
    mfu = sum(step["mfu"] * step["seconds"] for step in second) / seconds[1]
    peak = max(step["peak_memory"] for step in steps)
    return Result(seconds, peak, f"fused kernels: {', '.join(kernels) or 'none'}", mfu)


def train_peer(**settings: Any) -> Result:
    """Runs the Trainer in a fresh process of this environment, with the allocator's options of Shardline's ranks."""
    with patch.dict(os.environ, PYTORCH_CUDA_ALLOC_CONF=GPU_ALLOCATOR_OPTIONS):
        found, usage = call("peers.gpu_trainer:train", **settings)
    return Result(found["epoch_seconds"], found["peak_memory"] or usage.peak_bytes, found["note"])


def list_peer_settings(task: str, device: str, with_compiled: bool) -> dict[str, dict[str, Any]]:
    """Returns the Trainer's settings to try, by name, and prints those that cannot run here."""
    layouts: dict[str, dict[str, Any]] = {"group_by_length": {}}
    if attention := find_padding_free_attention(str(MODEL_DIR), device):
        layouts[f"padding-free, {attention}"] = {"padding_free": True, "attention": attention}
    else:
        print("  Left out: padding-free, since this transformers lets this model's samples attend to each other.")
    variants: dict[str, dict[str, bool]] = {"": {}}
    if with_compiled:
        variants[", compiled"] = {"torch_compile": True}
    if task == "sft" and device == "cuda" and find_spec("liger_kernel"):
        variants[", Liger"] = {"use_liger_kernel": True}
    elif task == "sft":
        print("  Left out: Liger, which needs the `liger` extra and a GPU.")
    return {f"Trainer, {a}{b}": layout | variant for a, layout in layouts.items() for b, variant in variants.items()}


def compare(workload: TrainingWorkload, device: str, with_compiled: bool) -> list[str]:
    """Runs every contestant, prints the results, and returns the reasons to fail."""
    print(f"{workload.title}:", flush=True)
    runs, results, failed = list(RUNS) if with_compiled else ["eager"], dict[str, Result](), []
    with scratch_project():
        workload.prepare(device, {run: {"training": {"compile": RUNS[run]}} for run in runs}, epochs=2)
        store = RunStore.for_run(LAYOUT, runs[0])
        tokens, indices = int(store.plan.lengths.sum()), list(range(len(store.plan.lengths)))
        positions = ("word_positions", 0) if workload.task == "ner" else ("label_positions", 1)
        shared = {"device": device, "task": workload.task, "batch_size": workload.batch_size}
        shared |= {"samples": export_samples(store, indices, *positions)["samples"], "model_dir": str(MODEL_DIR)}
        shared |= {"num_labels": len(store.spec.head.labels)}
        contestants: dict[str, Callable[[], Result]] = {
            f"Shardline, {run}": partial(train_shardline, run, workload) for run in runs
        }
        for name, settings in list_peer_settings(workload.task, device, with_compiled).items():
            contestants[name] = partial(train_peer, **shared, **settings)
        print(f"  A step has {tokens // workload.steps:,} tokens.", HEADER, sep="\n")
        for name, run in contestants.items():
            # Inductor's cache would let a contestant skip the compilation that an earlier one paid for.
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path("inductor", str(len(results) + len(failed))).absolute())
            try:
                results[name] = run()
                print(format_row(name, results, tokens), flush=True)  # a job's time limit may come before the end
            except SystemExit as failure:  # the harness exits with the process's output
                failed.append(name)
                print(f"  {name} FAILED: {str(failure)[-3000:]}", flush=True)
    problems = [f"{workload.title}: '{name}' failed, so the comparison is incomplete." for name in failed]
    ours, theirs = (find_fastest(results, side) for side in ("Shardline", "Trainer"))
    if ours and theirs:
        speed = results[theirs].seconds / results[ours].seconds
        memory = results[ours].peak_memory / results[theirs].peak_memory
        print(
            f"  '{ours}' over '{theirs}': {speed:.2f}x the tokens/s and MFU, {memory:.2f}x the peak memory", flush=True
        )
        if device == "cuda" and speed <= 1:
            problems.append(f"{workload.title}: Shardline is not ahead of the Trainer's best.")
    return problems


def find_fastest(results: dict[str, Result], side: str) -> str | None:
    """Returns the fastest contestant whose name starts with `side`, or None if none of them ran."""
    return min(
        (name for name in results if name.startswith(side)), key=lambda name: results[name].seconds, default=None
    )


def format_row(name: str, results: dict[str, Result], tokens: int) -> str:
    """Returns a contestant's row. An epoch counts as the same FLOPs for all, so padding earns no MFU."""
    result = results[name]
    seconds_at_peak = next((each.mfu * each.seconds for each in results.values() if each.mfu), None)
    mfu = f"{seconds_at_peak / result.seconds:.1%}" if seconds_at_peak else "n/a"
    epochs = "".join(f"{seconds:>8.1f}s" for seconds in result.epoch_seconds)
    figures = f"{tokens / result.seconds:>10,.0f}{mfu:>8}{result.peak_memory / 1e9:>9.2f}{epochs}"
    return f"  {name:<48}{figures}  {result.note}"


def main() -> None:
    """Runs the chosen parts."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=WORKLOADS, default="cuda", help="`cpu` runs tiny models, uncompiled")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--no-compile", action="store_true", help="leave out both sides' compiled contestants")
    parser.add_argument("--cases", nargs="+", choices=CASES, help="those of the part `memory`; on a CPU only `ner`")
    given = parser.parse_args()
    on_gpu = given.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU, so nothing ran. DEVICE=cpu runs this at a tiny size.")

    name = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}, bf16, one run each")
    if not get_peak_flops(name, "bf16"):
        print("The maker's peak rate is not known, so the MFU is a share of the measured rate of matrix products.")
    if "kernels" in given.parts:
        print("Kernels:", *call("gpu_kernels:time_kernels", device=given.device)[0], sep="\n  ", flush=True)
    problems = []
    for workload in WORKLOADS[given.device]:
        if workload.task in given.parts:
            problems += compare(workload, given.device, with_compiled=on_gpu and not given.no_compile)
    if "memory" in given.parts:
        print("Memory:", flush=True)
        problems += check_memory(WORKLOADS[given.device], given.device, given.cases or (CASES if on_gpu else ["ner"]))
    if not on_gpu:
        print("NO GPU WAS USED. This tiny run shows only that the benchmark works, and its figures mean nothing.")
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
