import ast
import dataclasses
import itertools
import os
import re
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from tests.support.families import save_family
from tests.support.project import NO_DROPOUT, assert_agree
from workflow_lib.controller.project import WORKFLOW_DIR
from workflow_lib.core.errors import ShardlineError
from workflow_lib.kernels.attention import varlen_attention
from workflow_lib.kernels.attention.packed_row import PackedRow
from workflow_lib.kernels.layer_norm import layer_norm, layer_norm_reference
from workflow_lib.kernels.operation import Workload
from workflow_lib.kernels.rms_norm import rms_norm
from workflow_lib.kernels.softmax import scaled_softmax
from workflow_lib.kernels.swiglu import swiglu
from workflow_lib.kernels.verification import check_fused_kernel
from workflow_lib.models.loading import ModelLoader
from workflow_lib.tasks.language.model import CausalLanguageModel
from workflow_lib.training import kernel_selection

CPU = torch.device("cpu")
SMALL = Workload(CPU, torch.float32, num_tokens=8, max_length=4, hidden_size=8, num_heads=2)


def python(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=WORKFLOW_DIR, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(autouse=True)
def _references_again():
    yield
    kernel_selection.enable_fused_kernels([], CPU)


@pytest.mark.slow
def test_in_the_interpreter_each_kernel_agrees_with_float64():
    assert " passed" in python("-m", "pytest", "-q", "tests/kernels/interpreted.py", TRITON_INTERPRET="1")


@pytest.mark.slow
def test_every_kernel_compiles_for_a100_and_h100(tmp_path):
    expected = {
        f"workflow_lib.kernels.{path.parent.name}.fused.{node.name} sm_{architecture}"
        for path in (WORKFLOW_DIR / "workflow_lib/kernels").glob("*/fused.py")
        for node in ast.parse(path.read_text()).body
        if getattr(node, "name", "").endswith("_kernel")
        for architecture in (80, 90)
    }
    expected |= {
        f"liger_kernel.ops.{name}._{name}_{direction}_kernel sm_{architecture}"
        for name in ("layer_norm", "rms_norm", "swiglu")
        for direction in ("forward", "backward")
        for architecture in (80, 90)
    }
    assert len(expected) == 18
    assert set(python("-m", "tests.kernels.compile_for_gpus", TRITON_CACHE_DIR=str(tmp_path)).splitlines()) == expected


@pytest.mark.filterwarnings("ignore:.*(Transformer Engine|Apex|absl)")
@pytest.mark.parametrize("causal", [False, True])
def test_the_softmax_reference_is_megatrons(causal):
    from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.utils import attention_mask_func

    scores = torch.randn(2, 3, 6, 6)
    masked = torch.ones(6, 6, dtype=torch.bool).triu(1) if causal else torch.rand(2, 1, 6, 6) > 0.7
    mask_type = AttnMaskType.causal if causal else AttnMaskType.padding
    megatron = FusedScaleMaskSoftmax(False, False, mask_type, False, attention_mask_func, True, scale=0.4)
    torch.testing.assert_close(
        scaled_softmax(scores, 0.4, None if causal else ~masked, causal), megatron(scores, masked)
    )


@pytest.mark.parametrize(
    ("causal", "query_lengths", "window", "bounds"),
    [
        (True, [9, 2, 5], None, [-1, 0]),
        (False, [3, 7, 1], None, [-1, -1]),
        (True, [9, 2, 5], 4, [3, 0]),
        (False, [9, 2, 5], 4, [3, 3]),
    ],
)
def test_torchs_varlen_operator_gets_each_samples_bounds_and_the_shared_heads(causal, query_lengths, window, bounds):
    """The operator's kernel needs a GPU, so this checks its arguments. A run checks its values before using it."""
    received = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.name() != "aten::_flash_attention_forward":
                return operator(*args, **kwargs or {})
            received.update(zip([argument.name for argument in operator._schema.arguments], args, strict=False))
            received.update(kwargs)
            return args[0].clone(), *(torch.empty(0) for _ in range(4))

    key_row = PackedRow([9, 2, 5], CPU)
    query, key, value = (torch.randn(1, *shape, 8) for shape in [(4, sum(query_lengths)), (2, 16), (2, 16)])
    query_row = PackedRow(query_lengths, CPU, group_like=key_row)
    with Recorder():
        output = varlen_attention.fused(query, key, value, query_row, key_row, causal, 0.2, window, 0.1)
    assert output.shape == (1, sum(query_lengths), 4, 8)
    assert received["cum_seq_q"].tolist() == [0, *itertools.accumulate(query_lengths)]
    assert (received["cum_seq_k"].tolist(), received["cum_seq_k"].dtype) == ([0, 9, 11, 16], torch.int32)
    assert [received[name] for name in ("max_q", "max_k", "scale", "dropout_p")] == [max(query_lengths), 9, 0.2, 0.1]
    assert [received[name] for name in ("window_size_left", "window_size_right", "is_causal")] == [*bounds, causal]
    for name, states in {"query": query, "key": key, "value": value}.items():
        assert received[name].equal(states[0].transpose(0, 1)), name


def wrong_gradient(states, gain, bias, epsilon):
    return layer_norm_reference(states, gain, 2 * bias - bias.detach(), epsilon)


def undefined(*arguments):
    return layer_norm_reference(*arguments) * torch.nan


def crashing(*arguments):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("fused_at", "reason"),
    [
        (f"{__name__}:wrong_gradient", "it differs from the reference by 1 "),
        (f"{__name__}:undefined", "it differs from the reference by nan"),
        (f"{__name__}:crashing", "it failed (RuntimeError: no kernel image)"),
        ("triton:jit", "Triton is not installed. Run `pip install 'triton"),
        ("liger_kernel:ops", "Liger is not installed. Run `pip install "),
    ],
)
def test_a_trial_says_why_a_kernel_cannot_be_used(monkeypatch, fused_at, reason):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setitem(sys.modules, "liger_kernel", None)
    assert reason in check_fused_kernel(dataclasses.replace(layer_norm, fused_path=fused_at), SMALL).failure_reason


@pytest.mark.parametrize("slower", ["fused", "reference"])
def test_the_choice_of_kernels_does_not_depend_on_their_speed(project, monkeypatch, caplog, slower):
    def slow(function):
        return lambda *arguments: time.sleep(0.02) or function(*arguments)

    monkeypatch.setattr(kernel_selection, "is_cuda", lambda device: True)
    monkeypatch.setattr(kernel_selection, "NUM_PROBE_TOKENS", 8)
    for operation in kernel_selection.FUSABLE_OPS:
        sides = {"fused": operation.reference, "reference": operation.reference}
        for name, function in (sides | {slower: slow(operation.reference)}).items():
            monkeypatch.setitem(vars(operation), name, function)
    project.configure(task={"decode_type": "crf"}, training={"epochs": None, "max_steps": 1}).prepare().train()
    assert project.provenance()["stretches"][0]["kernels"] == ["crf", "viterbi"]
    assert "layer_norm, not a fused kernel: torch's own is fused already" in caplog.text
    assert "varlen_attention, not a fused kernel: it needs bf16 or fp16" in caplog.text


def test_without_a_gpu_the_references_run_and_softmax_attention_trains_alike(make_project, caplog):
    plain, eager = (
        make_project(name, **NO_DROPOUT, parallel={"attention": name}).prepare().train() for name in ("sdpa", "softmax")
    )
    assert_agree(plain.steps(), eager.steps())
    assert "The PyTorch reference runs for softmax, layer_norm, not a fused kernel: there is no GPU." in caplog.text


@pytest.mark.parametrize(("name", "why"), [("layer_norm", "there is no GPU"), ("crf", "the model has no CRF")])
def test_a_demanded_kernel_that_cannot_run_is_an_error(project, name, why):
    project.configure(parallel={"kernels": {name: "fused"}, "device": "auto"}).prepare()
    with pytest.raises(ShardlineError, match=f"parallel.kernels.{name} is `fused`, but {why}. Set it to `auto`"):
        project.train()
    assert project.steps_so_far() == 0


@pytest.mark.parametrize(
    ("name", "blocks", "why"),
    [
        ("layer_norm", {}, "it needs a GPU"),
        ("softmax", {}, "`attention` is not `softmax`"),
        ("varlen_attention", {"batching": {"strategy": "padded"}}, "it is for packed rows"),
        ("varlen_attention", {"training": {"precision": "fp32"}}, "it needs bf16 or fp16"),
    ],
)
def test_a_demand_that_the_config_rules_out_is_refused_before_the_queue(project, name, blocks, why):
    with pytest.raises(ShardlineError, match=f"parallel.kernels: `{name}` is `fused`, but {why}"):
        project.configure(parallel={"kernels": {name: "fused"}}, **blocks).snapshot()


@pytest.mark.parametrize(
    ("name", "why"), [("Gemma-2", "no soft cap"), ("gpt-oss", "no attention sinks"), ("Gemma-3-4B", None)]
)
def test_fused_attention_is_checked_with_the_window_and_left_out_for_caps_and_sinks(tmp_path, monkeypatch, name, why):
    monkeypatch.setattr(kernel_selection, "is_cuda", lambda device: True)
    loader = ModelLoader(save_family(tmp_path / name, name), config_only=True)
    model = CausalLanguageModel(loader.load(AutoModelForCausalLM))
    workload = kernel_selection.build_workload(model, CPU, torch.bfloat16, max_seq_len=64)
    assert (workload.num_heads, varlen_attention.make_example_inputs(workload)[-1]) == (4, 17)
    reason = kernel_selection._unsupported_reason(varlen_attention, model, workload)
    assert why in reason if why else reason is None


def test_attention_is_tried_on_several_samples_however_long_the_runs_are():
    row = varlen_attention.make_example_inputs(
        dataclasses.replace(SMALL, num_tokens=kernel_selection.NUM_PROBE_TOKENS, max_length=8192)
    )[3]
    assert len(row.groups) > 1


@pytest.mark.slow
@pytest.mark.parametrize("is_installed", [False, True])
def test_from_the_repository_root_the_name_kernels_is_left_to_hugging_face(tmp_path, is_installed):
    for package in Path(sysconfig.get_path("purelib")).iterdir():  # transformers installs Hugging Face's `kernels`
        if is_installed or package.name.partition("-")[0] != "kernels":
            (tmp_path / package.name).symlink_to(package)
    program = """
import kernels, workflow_lib.kernels.operation as ours
from transformers.utils import is_kernels_available
print(hasattr(kernels, "get_kernel"), is_kernels_available(), ours.__name__)
"""
    printed = python("-S", "-c", program, PYTHONPATH=str(tmp_path))
    assert printed.split() == [str(is_installed), str(is_installed), "workflow_lib.kernels.operation"]


def test_kernels_import_only_core_from_the_rest_of_shardline():
    """import-linter does not follow the symlink through which the folder is imported."""
    sources = [path.read_text() for path in (WORKFLOW_DIR / "kernels").rglob("*.py")]
    imported = {name for source in sources for name in re.findall(r"from workflow_lib\.(\w+)", source)}
    assert imported == {"kernels", "core"}


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
@pytest.mark.parametrize("operation", [layer_norm, rms_norm, swiglu], ids=lambda operation: operation.name)
def test_dynamo_traces_ligers_forward_and_backward_kernels_without_a_break(monkeypatch, operation):
    """The graph is only looked at, since running it needs a GPU."""
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)
    targets = []

    def backend(graph, inputs):
        targets.extend(str(node.target) for part in graph.modules() for node in part.graph.nodes)
        return lambda *inputs: inputs[:1]

    torch.compiler.reset()
    operation.enable(CPU)
    inputs = [x.clone().requires_grad_() if torch.is_tensor(x) else x for x in operation.make_example_inputs(SMALL)]
    torch.compile(lambda: operation(*inputs), fullgraph=True, backend=backend)()
    assert sum("triton_kernel_wrapper" in target for target in targets) == 2
