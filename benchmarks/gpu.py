"""Checks and times the fused kernels, and a packed training step, on a GPU: `python -m benchmarks.gpu`.

It needs torch 2.11 or later, triton and transformers, and neither an installed Shardline nor a network.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
import transformers

from workflow_lib.kernels.attention import varlen_attention
from workflow_lib.kernels.attention.packed_row import PackedRow
from workflow_lib.kernels.crf import log_partition, viterbi
from workflow_lib.kernels.layer_norm import layer_norm, patch_layer_norms
from workflow_lib.kernels.operation import Workload
from workflow_lib.kernels.softmax import scaled_softmax
from workflow_lib.kernels.verification import TOLERANCES, check_fused_kernel, run_forward_backward
from workflow_lib.models.attention import use_packed_attention


def seconds(work: Callable[[], object], device: torch.device, calls: int = 7) -> float:
    """Returns the median time of a call, after one call to warm up."""
    ends = []
    for _ in range(calls + 1):
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        ends.append(time.perf_counter())
    return statistics.median(end - start for start, end in pairwise(ends))


def check_kernels(work: Workload) -> bool:
    causal = replace(work, causal=True)
    cases = [
        (scaled_softmax, work),
        (scaled_softmax, causal),
        (layer_norm, work),
        (log_partition, work),
        (viterbi, work),
    ]
    cases += [(varlen_attention, work), (varlen_attention, causal)] * (work.device.type == "cuda")
    sound = True
    for operation, workload in cases:
        trial = check_fused_kernel(operation, workload)
        speed = ""
        if not trial.failure_reason:
            arguments, sides = operation.make_example_inputs(workload), (operation.reference, operation.fused)
            reference, fused = (
                seconds(partial(run_forward_backward, side, arguments), workload.device) for side in sides
            )
            speed = f", at {reference / fused:.2f} times the reference's speed"
        print(f"{operation.name}{', causal' * workload.causal}: {trial}{speed}", flush=True)
        sound &= not trial.failure_reason
    return sound


def check_steps(work: Workload, layers: int, calls: int) -> bool:
    """A BERT's forward and backward pass on the same samples, in each layout. Dropout is off, so they must agree."""
    torch.manual_seed(0)
    sizes = {
        "hidden_size": work.hidden_size,
        "intermediate_size": 4 * work.hidden_size,
        "num_attention_heads": work.num_heads,
    }
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(num_hidden_layers=layers, num_labels=work.num_tags, **sizes, **no_dropout)
    original = transformers.BertForTokenClassification(config).to(work.device)
    is_real = (torch.arange(work.max_length) < torch.tensor(work.lengths)[:, None]).to(work.device)
    ids = torch.randint(config.vocab_size, is_real.shape, device=work.device)
    padded = {"input_ids": ids, "attention_mask": is_real, "labels": torch.where(is_real, ids % work.num_tags, -100)}
    packed = {name: padded[name][is_real][None] for name in ("input_ids", "labels")}
    packed |= {"position_ids": is_real.nonzero()[None, :, 1], "packed_row": PackedRow(work.lengths, work.device)}

    def measure(inputs: dict, fused: list, eager: bool = False) -> tuple[torch.Tensor, float]:
        model = copy.deepcopy(original)
        patch_layer_norms(model)
        if inputs is packed:
            use_packed_attention(model, eager)
        for operation in (varlen_attention, scaled_softmax, layer_norm):
            operation.fused_device = work.device if operation in fused else None

        def step() -> None:
            model.zero_grad()
            with torch.autocast(work.device.type, work.dtype, enabled=work.dtype != torch.float32):
                loss = model(**inputs).loss
            loss.backward()

        taken = seconds(step, work.device, calls)
        return torch.cat([weight.grad.flatten() for weight in model.parameters()]), taken

    results = {
        "padded": measure(padded, []),
        "packed, references": measure(packed, []),
        "packed, fused kernels": measure(packed, [layer_norm, *[varlen_attention] * (work.device.type == "cuda")]),
        "packed, fused softmax": measure(packed, [layer_norm, scaled_softmax], eager=True),
    }
    (expected, baseline), sound = results["padded"], True
    for name, (gradient, taken) in results.items():
        error = float((gradient - expected).norm() / expected.norm())
        speed = f"{sum(work.lengths) / taken:,.0f} tokens/s, {baseline / taken:.2f}x"
        print(f"{name}: {speed}; the gradient differs by {error:.1g}")
        sound &= error <= TOLERANCES[work.dtype]
    return sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny and on the CPU, under TRITON_INTERPRET=1")
    if parser.parse_args().rehearse:
        work = Workload(
            torch.device("cpu"), torch.float32, num_tokens=6, max_length=4, hidden_size=8, num_heads=2, num_tags=3
        )
        sys.exit(not check_kernels(work) & check_steps(work, layers=1, calls=1))
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. Run this on a GPU node.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}, bf16")
    work = Workload(
        torch.device("cuda", 0),
        torch.bfloat16,
        num_tokens=16_384,
        max_length=512,
        hidden_size=768,
        num_heads=12,
        num_tags=17,
    )
    sys.exit(not check_kernels(work) & check_steps(work, layers=12, calls=20))


if __name__ == "__main__":
    main()
