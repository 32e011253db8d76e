"""Runs a training step under torch's profiler, and sums up where its time goes."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from workflow_lib.batching.generator import Step
from workflow_lib.training.attempts import StepProfile
from workflow_lib.training.device_timing import Timestamp
from workflow_lib.training.schedule import compute_lr
from workflow_lib.training.trainer import Trainer

NUM_OPERATORS = 8
"""How many of the costliest operators are listed."""
_KINDS = {
    "compiled operations": r"^triton_|^cpp_fused|CompiledF",
    "communication": r"nccl|gloo|c10d",
    "attention": r"attention|flash|fmha|aten::bmm",
    "matrix products": r"gemm|nvjet|cutlass|cublas|aten::(add|_grouped_)?mm",
    "optimizer": r"adam|multi_tensor|_foreach_",
    "copies and casts": r"copy|memcpy|memset|aten::(fill|zero)_",
}
"""A pattern for the names of the CPU's operators and of a GPU's kernels, by kind. The first match counts."""
OTHER, IDLE = "other operations", "Python and waiting"


def profile_step(trainer: Trainer, step: Step, trace_path: Path) -> StepProfile | None:
    """Trains the step twice, and profiles the second time. Rank 0 writes the trace; the other ranks return None."""
    spec, device = trainer.store.spec, trainer.world.device
    lr, on_gpu = compute_lr(spec.training, step.number, spec.steps), device.type == "cuda"

    def run() -> float:
        trainer.world.barrier()
        began = Timestamp(device)
        trainer.train_step(step, lr)
        (ended := Timestamp(device)).wait()
        return ended.seconds_since(began)

    run()
    if not trainer.world.is_main_process:
        run()
        return None
    trainer.phase_timer.pop_seconds()
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]) as profiler:
        seconds = run()
    profiler.export_chrome_trace(str(trace_path))
    operators = _sum_by_operator(profiler.key_averages(), on_gpu)
    kinds: Any = Counter()
    for name, taken in operators.items():
        kinds[next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name, re.I)), OTHER)] += taken
    kinds[IDLE] = max(0, seconds - kinds.total())
    return StepProfile(
        step=step.number,
        seconds=seconds,
        phases={phase: taken for phase, taken in trainer.phase_timer.pop_seconds().items() if phase != "sync"},
        kinds=dict(kinds.most_common()),
        operators=dict(sorted(operators.items(), key=lambda item: -item[1])[:NUM_OPERATORS]),
    )


def _sum_by_operator(events: Any, on_gpu: bool) -> dict[str, float]:
    """Returns the seconds of each kernel on a GPU, or of each operator on a CPU without those that it calls."""
    events = [event for event in events if not event.is_user_annotation or event.key.startswith("gloo")]
    if on_gpu:
        return {
            event.key: event.self_device_time_total / 1e6 for event in events if event.device_type == DeviceType.CUDA
        }
    return {event.key: event.self_cpu_time_total / 1e6 for event in events}
