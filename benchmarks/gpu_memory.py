"""Trains with no more GPU memory than `check_model` says that the run needs, to show that this is enough."""

import os
from collections.abc import Collection
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.gpu_workloads import TrainingWorkload
from benchmarks.harness import scratch_project, stages
from benchmarks.training import LAYOUT
from workflow_lib.checks.memory_needs import GPU_CONTEXT_BYTES, MemoryEstimator
from workflow_lib.checks.workloads import PlannedWorkload
from workflow_lib.config.loading import load_config
from workflow_lib.launch.node import GPU_ALLOCATOR_OPTIONS
from workflow_lib.training.steplog import read_step_log
from workflow_lib.training.store import RunStore

LORA = {"model": {"pretrained": True}, "training": {"lora": {}}}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "ner": ("ner", {}),
    "ner-crf-padded": ("ner", {"task": {"decode_type": "crf"}, "batching": {"strategy": "padded"}}),
    "sft": ("sft", {}),
    "sft-compiled": ("sft", {"training": {"compile": True}}),
    "sft-fsdp2": ("sft", {"parallel": {"engine": "fsdp2"}}),
    "sft-zero2": ("sft", {"parallel": {"engine": "deepspeed", "zero_stage": 2, "optimizer": "torch"}}),
    "sft-lora-recomputed": ("sft", LORA | {"parallel": {"recompute": ["model.layers.{*}"]}}),
}
"""The task of each case, and its changes to the run's blocks."""
MAX_SFT_LAYERS = 4
"""The Llama keeps its width and vocabulary, and has few layers, so that all the cases take minutes."""


def check_memory(workloads: list[TrainingWorkload], device: str, names: Collection[str]) -> list[str]:
    """Trains each named case for an epoch, prints its memory, and returns the reasons to fail."""
    problems = []
    for name in names:
        task, blocks = CASES[name]
        workload = next(each for each in workloads if each.task == task)
        if workload.model.get("num_hidden_layers", 0) > MAX_SFT_LAYERS:
            workload = replace(workload, model=workload.model | {"num_hidden_layers": MAX_SFT_LAYERS})
        with scratch_project():
            workload.prepare(device, {name: blocks}, epochs=1)
            store = RunStore.for_run(LAYOUT, name)
            estimator = MemoryEstimator(PlannedWorkload(store), run := load_config().runs[name], on_gpu=True)
            needs = estimator.estimate_training(run)
            allowed = needs.gpu.total - GPU_CONTEXT_BYTES  # the context is outside torch's allocator
            figures = f"{name}: {needs.rank.total / 1e9:.2f} GB of tensors rehearsed, {allowed / 1e9:.2f} GB allowed"
            try:
                with patch.dict(os.environ, _limit_allocator(allowed) if device == "cuda" else {}):
                    stages()("train", run=name)
            except SystemExit as failure:  # the harness exits with the process's output
                print(f"  {figures}, FAILED: {str(failure)[-1500:]}", flush=True)
                problems.append(f"Memory: '{name}' did not train in what it was said to need.")
                continue
            peak = max(step["peak_memory"] for step in read_step_log(store.step_log_path))
            print(f"  {figures}, {peak / 1e9:.2f} GB reserved", flush=True)
    return problems


def _limit_allocator(size: float) -> dict[str, str]:
    """Returns the variable under which torch runs out of memory beyond `size` bytes."""
    limit = f"per_process_memory_fraction:{size / torch.cuda.get_device_properties(0).total_memory:.5f}"
    return {"PYTORCH_CUDA_ALLOC_CONF": f"{GPU_ALLOCATOR_OPTIONS},{limit}"}
