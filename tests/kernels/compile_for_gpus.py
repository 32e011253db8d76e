"""Compiles each kernel, with the arguments that its own launcher gives it. Prints what was compiled."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from workflow_lib.kernels.crf import log_partition, viterbi
from workflow_lib.kernels.layer_norm import layer_norm
from workflow_lib.kernels.operation import Workload
from workflow_lib.kernels.softmax import scaled_softmax
from workflow_lib.kernels.trial import outcome


def compile_instead(kernel, *arguments, grid, warmup, num_warps=4, **keywords):
    given = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
    # A real launch also turns each integer that is 1 into a constant.
    constants = {name: value for name, value in given.items() if name.isupper() or (type(value) is int and value == 1)}
    signature = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in kernel.arg_names}
    for architecture in (80, 90):
        source, target = ASTSource(kernel, signature, constants), GPUTarget("cuda", architecture, 32)
        if triton.compile(source, target, {"num_warps": num_warps}).asm["cubin"]:
            print(f"{kernel.module}.{kernel.fn.__name__} sm_{architecture}")


if __name__ == "__main__":
    JITFunction.run, cpu = compile_instead, torch.device("cpu")
    for work in (
        Workload(cpu, torch.bfloat16, tokens=64, longest=33, width=768, heads=2, tags=9),
        Workload(cpu, torch.float16, tokens=1, longest=1, width=1, heads=1, tags=1, causal=True),
    ):
        for operation in (scaled_softmax, layer_norm, log_partition, viterbi):
            outcome(operation.fused, operation.example(work))
