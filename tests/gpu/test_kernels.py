"""Each fused kernel against its reference, and the dropout of variable-length attention."""

import os
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from workflow_lib.kernels.attention import varlen_attention
from workflow_lib.kernels.attention.packed_row import PackedRow
from workflow_lib.kernels.operation import Workload
from workflow_lib.kernels.verification import check_fused_kernel
from workflow_lib.training.kernel_selection import FUSABLE_OPS

DROPOUT = 0.25


def list_cases(on_gpu):
    """Flash attention has no fp32 kernel and no CPU kernel. Triton's interpreter, on a CPU, has no bf16."""
    dtypes = (torch.float32, torch.bfloat16, torch.float16) if on_gpu else (torch.float32,)
    cases = [(op, dtype) for op in FUSABLE_OPS for dtype in dtypes]
    return [(op, dtype) for op, dtype in cases if (op, dtype) != (varlen_attention, torch.float32)]


def pytest_generate_tests(metafunc):
    if "op" in metafunc.fixturenames:
        cases = list_cases(metafunc.config.getoption("--device") == "cuda")
        metafunc.parametrize(("op", "dtype"), cases, ids=[f"{op.name}-{dtype}" for op, dtype in cases])


def test_a_fused_kernel_agrees_with_its_reference(device, op, dtype, monkeypatch):
    if device.type == "cuda":
        workload = Workload(device, dtype, 4096, max_length=509, hidden_size=768, num_heads=12, num_tags=17)
    else:
        assert os.environ.get("TRITON_INTERPRET") == "1", "run `make test-gpu DEVICE=cpu`"
        if find_spec("liger_kernel"):
            import_module("tests.kernels.liger_in_interpreter").adapt(monkeypatch)
        workload = Workload(device, dtype, 6, max_length=4, hidden_size=8, num_heads=2, num_tags=3)
    for causal, window in [(False, False), (True, False), (False, True), (True, True)]:
        result = check_fused_kernel(op, replace(workload, causal=causal, has_sliding_window=window))
        if "is not installed" in str(result):
            pytest.skip(f"{op.name} was not checked: {result}")
        assert not result.failure_reason, f"causal={causal}, window={window}: {result}"


@pytest.fixture(params=[False, True], ids=["bidirectional", "causal"])
def attend(request, device):
    """Returns a function from a dropout rate to the output and gradients. On a CPU it calls the reference."""
    workload = Workload(device, torch.bfloat16, 128, max_length=33, hidden_size=128, num_heads=2)
    row, tokens = PackedRow(workload.lengths, device), sum(workload.lengths)
    *states, grad_output = workload.randn(4, 1, tokens, 2, 64)
    inputs = [each.transpose(1, 2).requires_grad_() for each in states]
    function = varlen_attention.fused if device.type == "cuda" else varlen_attention.reference

    def run(dropout):
        output = function(*inputs, row, row, request.param, None, None, dropout)
        return [each.float() for each in (output.detach(), *torch.autograd.grad(output, inputs, grad_output))]

    run.value, run.grad_output = inputs[2].detach().float(), grad_output.float()
    return run


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def test_the_mean_over_dropout_draws_is_the_undropped_result(attend):
    """One draw is about sqrt(p / (1 - p)) = 0.58 away, and the mean of 256 draws a sixteenth of that."""
    torch.manual_seed(0)
    draws = [attend(DROPOUT) for _ in range(256)]
    for expected, drawn in zip(attend(0.0), zip(*draws, strict=True), strict=True):
        assert distance(drawn[0], expected) > 0.3
        assert distance(torch.stack(drawn).mean(0), expected) < 0.07


def test_the_seed_decides_the_dropout_and_its_gradients(attend):
    first, again, other = ((torch.manual_seed(seed), attend(DROPOUT))[1] for seed in (1, 1, 2))
    for expected, same, different in zip(first, again, other, strict=True):
        assert distance(same, expected) < 1e-3  # flash attention adds the query's gradient up in no fixed order
        assert distance(different, expected) > 0.3


def test_the_backward_pass_drops_what_the_forward_pass_dropped(attend):
    """The output is linear in the values. So under one mask, each token's output and gradient give the same product."""
    torch.manual_seed(0)
    for _ in range(8):
        output, _, _, grad_value = attend(DROPOUT)
        forward, backward = output * attend.grad_output, grad_value * attend.value
        assert abs(forward.sum() - backward.sum()) < 0.02 * forward.norm()
