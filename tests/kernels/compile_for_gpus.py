"""Compiles each kernel, with the arguments that its own launcher gives it. Prints what was compiled."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from workflow_lib.kernels.crf import log_partition, viterbi
from workflow_lib.kernels.layer_norm import layer_norm
from workflow_lib.kernels.operation import Workload
from workflow_lib.kernels.rms_norm import rms_norm
from workflow_lib.kernels.swiglu import swiglu
from workflow_lib.kernels.verification import run_forward_backward


def compile_instead(kernel, *arguments, grid, warmup, **keywords):
    """Through Triton's own binder, so that types, constants and alignments are those of a real launch."""
    for architecture in (80, 90):
        backend = make_backend(target := GPUTarget("cuda", architecture, 32))
        bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **keywords)
        options, *specialized = kernel._pack_args(backend, keywords, *bound)
        if triton.compile(ASTSource(kernel, *specialized), target, vars(options)).asm["cubin"]:
            print(f"{kernel.module}.{kernel.fn.__name__} sm_{architecture}")


if __name__ == "__main__":
    JITFunction.run, cpu = compile_instead, torch.device("cpu")
    for work in (
        Workload(cpu, torch.bfloat16, num_tokens=64, max_length=33, hidden_size=768, num_heads=2, num_tags=9),
        Workload(cpu, torch.float16, num_tokens=1, max_length=1, hidden_size=1, num_heads=1, num_tags=1, causal=True),
        Workload(cpu, torch.float32, 8, 4, 64, 1, num_tags=9, norm_offset=1.0, norm_casts_last=True),
    ):
        for operation in (layer_norm, rms_norm, swiglu, log_partition, viterbi):
            run_forward_backward(operation.fused, operation.make_example_inputs(work))
