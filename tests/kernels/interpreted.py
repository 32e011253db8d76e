"""Run by test_kernels.py in a process of its own, since Triton reads TRITON_INTERPRET when it is imported."""

import copy
import logging

import pytest
import torch

from tests.kernels import liger_in_interpreter
from tests.kernels.test_fusable_modules import loss_and_gradients, make_model
from tests.support.language import use_task
from tests.support.project import NO_DROPOUT, assert_agree
from workflow_lib.kernels.crf import log_partition, viterbi
from workflow_lib.kernels.layer_norm import layer_norm
from workflow_lib.kernels.operation import Workload
from workflow_lib.kernels.rms_norm import rms_norm
from workflow_lib.kernels.softmax import scaled_softmax
from workflow_lib.kernels.swiglu import swiglu
from workflow_lib.kernels.verification import check_fused_kernel, run_forward_backward
from workflow_lib.models.fusable_modules import patch_fusable_modules
from workflow_lib.training import kernel_selection

CPU = torch.device("cpu")
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
every_dtype = pytest.mark.parametrize("dtype", TOLERANCES)


@pytest.fixture(autouse=True)
def _interpreter(monkeypatch):
    torch.manual_seed(0)
    liger_in_interpreter.adapt(monkeypatch)
    yield
    kernel_selection.enable_fused_kernels([], CPU)


def assert_matches_float64(operation, *arguments):
    exact = [each.double() if torch.is_tensor(each) and each.is_floating_point() else each for each in arguments]
    for ours, true in zip(
        run_forward_backward(operation.fused, arguments), run_forward_backward(operation.reference, exact), strict=True
    ):
        assert ours.dtype == arguments[0].dtype
        limit = TOLERANCES[ours.dtype] * max(float(true.abs().max()), 0.1)
        torch.testing.assert_close(ours.double(), true, atol=limit, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "shape", "mask", "causal"),
    [(torch.float32, (2, 3, 5, 7), (2, 1, 1, 7), True), (torch.bfloat16, (1, 3, 9, 9), None, True)],
)
def test_softmax(dtype, shape, mask, causal):
    scores = (10 * torch.randn(*shape[:2], shape[3], shape[2])).to(dtype).mT
    assert_matches_float64(scaled_softmax, scores, 0.3, mask and torch.rand(mask) > 0.3, causal)


def test_a_row_with_nothing_visible_is_uniform():
    assert (
        scaled_softmax.fused(torch.randn(1, 2, 3, 4), 2.0, torch.zeros(1, 1, 3, 4, dtype=bool), False) == 0.25
    ).all()


@every_dtype
@pytest.mark.parametrize("shape", [(2, 3, 37), (1, 1), (70, 130)])
def test_layer_norm(dtype, shape):
    gain, bias = torch.randn(2, shape[-1]).to(dtype)
    assert_matches_float64(layer_norm, (torch.randn(shape) + 5).to(dtype), gain, bias, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])  # the interpreter has no arithmetic in bf16
class TestDecoderKernels:
    @pytest.mark.parametrize("form", [(0.0, False), (0.0, True), (1.0, True)], ids=["Llama", "OLMo 2", "Gemma"])
    def test_rms_norm(self, dtype, form):
        states, gain = torch.randn(2, 37, 3).to(dtype).mT, torch.randn(37)
        assert_matches_float64(rms_norm, states, gain.to(dtype), 0.1, *form)
        ours, true = (function(states, gain, 0.1, *form) for function in (rms_norm.fused, rms_norm.reference))
        torch.testing.assert_close(ours, true, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])  # and so of one dtype

    def test_swiglu(self, dtype):
        assert_matches_float64(swiglu, *(3 * torch.randn(2, 2, 3, 37)).to(dtype))

    @pytest.mark.parametrize("operation", [layer_norm, rms_norm, swiglu], ids=lambda operation: operation.name)
    def test_the_check_at_start_up_passes(self, dtype, operation):
        assert check_fused_kernel(operation, Workload(CPU, dtype, 6, 4, 24, 2)).failure_reason is None


@pytest.mark.parametrize("family", ["Qwen3", "OLMo-2", "Gemma-2"])
def test_a_model_has_the_same_gradients_on_ligers_kernels(family):
    plain = make_model(family)
    patch_fusable_modules(fused := copy.deepcopy(plain))
    kernel_selection.enable_fused_kernels(["rms_norm", "swiglu"], CPU)
    ours, true = loss_and_gradients(fused), loss_and_gradients(plain)
    torch.testing.assert_close(ours, true, atol=1e-5, rtol=1e-4)
    assert not all(map(torch.equal, ours, true))


@pytest.mark.parametrize(("tags", "lengths"), [(1, [3]), (3, [1]), (9, [4, 1, 150, 2]), (37, [5, 6])])
def test_crf(tags, lengths):
    emissions, between = 4 * torch.randn(sum(lengths), tags), torch.randn(tags, tags)
    between[1:, 1:][torch.rand(tags - 1, tags - 1) < 0.4] = -1e4
    assert_matches_float64(log_partition, emissions, between, lengths)
    between[between == -1e4] = -torch.inf
    exact = viterbi.reference(emissions.double(), between.double(), lengths)
    assert torch.equal(viterbi.fused(emissions, between, lengths), exact)


def assert_rounded_otherwise(fused, plain):
    """Shows that the kernels ran. On some CPUs, the losses of any one step are equal by chance."""
    assert [step["loss"] for step in fused.steps()] != [step["loss"] for step in plain.steps()]


def test_a_training_on_demanded_kernels_follows_the_reference(make_project, monkeypatch, caplog):
    def trained(name, **parallel):
        project = make_project(name, **NO_DROPOUT).configure(task={"decode_type": "crf"}, parallel=parallel)
        project.write("data/train.tsv", "Ann\tB-PER\nran\tO\n\nto\tO\nRome\tB-LOC\n.\tO\n\n")
        project.config["datasets"]["news"]["splits"] = {"train": "data/train.tsv"}
        project.configure(batching={"global_batch_size": 1}, training={"epochs": 10})
        project.configure(model={"overrides": {"num_hidden_layers": 1, "num_attention_heads": 2}})
        return project.prepare().train()

    plain, demanded = trained("plain"), ["softmax", "layer_norm", "crf", "viterbi"]
    monkeypatch.setattr(kernel_selection, "is_cuda", lambda device: True)
    monkeypatch.setattr(kernel_selection, "NUM_PROBE_TOKENS", 2)
    with caplog.at_level(logging.INFO):
        fused = trained("fused", device="auto", attention="softmax", kernels=dict.fromkeys(demanded, "fused"))
    assert_agree(fused.steps(), plain.steps())
    assert_rounded_otherwise(fused, plain)
    assert fused.provenance()["stretches"][0]["kernels"] == demanded
    assert "The fused kernel runs for crf: it agrees to" in caplog.text


def test_auto_trains_a_decoder_with_lora_and_recomputation_on_ligers_kernels(
    make_project, language_models, monkeypatch
):
    def trained(name):
        project = use_task(make_project(name), "causal_lm", language_models)
        project.configure(parallel={"device": "auto", "recompute": ["model.layers.0.mlp"]})
        project.configure(batching={"global_batch_size": 1, "cutoff_len": 8})
        return project.configure(training={"epochs": None, "max_steps": 20, "lora": {"rank": 2}}).prepare().train()

    plain = trained("plain")
    monkeypatch.setattr(kernel_selection, "is_cuda", lambda device: True)
    monkeypatch.setattr(kernel_selection, "NUM_PROBE_TOKENS", 2)
    fused = trained("fused")
    assert_agree(fused.steps(), plain.steps())
    assert fused.provenance()["stretches"][0]["kernels"] == ["rms_norm", "swiglu"]
