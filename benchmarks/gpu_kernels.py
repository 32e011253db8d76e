"""Times each fused kernel beside its reference, forward and backward."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from workflow_lib.kernels.operation import Workload
from workflow_lib.kernels.verification import check_fused_kernel, run_forward_backward
from workflow_lib.training.kernel_selection import FUSABLE_OPS

WORKLOADS = {
    "cuda": Workload(torch.device("cuda", 0), torch.bfloat16, 16_384, 512, hidden_size=768, num_heads=12, num_tags=17),
    "cpu": Workload(torch.device("cpu"), torch.float32, 6, 4, hidden_size=8, num_heads=2, num_tags=3),
}
RUN_ON_CPU = ("softmax", "crf", "viterbi")


def time_kernels(device: str) -> list[str]:
    """Returns a line for each kernel, with its speed over the reference's, or with why it was not timed."""
    workload, lines = WORKLOADS[device], []
    for op in FUSABLE_OPS:
        if device == "cpu" and op.name not in RUN_ON_CPU:
            lines.append(f"{op.name}: not timed, since it needs a GPU")
            continue
        if (result := check_fused_kernel(op, workload)).failure_reason:
            lines.append(f"{op.name}: not timed, since {str(result).splitlines()[0]}")
            continue
        arguments = op.make_example_inputs(workload)
        reference, fused = (
            _median_seconds(partial(run_forward_backward, side, arguments), device) for side in (op.reference, op.fused)
        )
        lines.append(f"{op.name}: {reference / fused:.2f}x the reference's speed; {result}")
    return lines


def _median_seconds(work: Callable[[], object], device: str) -> float:
    """Returns the median time of a call. The first calls warm up, and the median leaves them out."""
    seconds = []
    for _ in range(21 if device == "cuda" else 1):
        began = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)
