"""Run by test_kernels.py in a process of its own, since Triton reads TRITON_INTERPRET when it is imported."""

import logging

import pytest
import torch

from tests.support.project import NO_DROPOUT, assert_agree
from workflow_lib.kernels.crf import log_partition, viterbi
from workflow_lib.kernels.layer_norm import fused as fused_layer_norm
from workflow_lib.kernels.layer_norm import layer_norm
from workflow_lib.kernels.softmax import fused as fused_softmax
from workflow_lib.kernels.softmax import scaled_softmax
from workflow_lib.kernels.verification import run_forward_backward
from workflow_lib.training import kernel_selection

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
every_dtype = pytest.mark.parametrize("dtype", TOLERANCES)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_matches_float64(operation, *arguments):
    exact = [each.double() if torch.is_tensor(each) and each.is_floating_point() else each for each in arguments]
    for ours, true in zip(
        run_forward_backward(operation.fused, arguments), run_forward_backward(operation.reference, exact), strict=True
    ):
        assert ours.dtype == arguments[0].dtype
        limit = TOLERANCES[ours.dtype] * max(float(true.abs().max()), 0.1)
        torch.testing.assert_close(ours.double(), true, atol=limit, rtol=0)


@every_dtype
@pytest.mark.parametrize(
    ("shape", "mask", "causal"),
    [
        ((2, 3, 5, 7), (2, 1, 5, 7), False),
        ((2, 3, 5, 7), (2, 1, 1, 7), True),
        ((1, 1, 1, 1), None, False),
        ((1, 3, 9, 9), None, True),
        ((1, 1, 3, 2 * fused_softmax.MAX_BLOCK_SIZE + 5), (1, 1, 3, 2 * fused_softmax.MAX_BLOCK_SIZE + 5), True),
    ],
)
def test_softmax(dtype, shape, mask, causal):
    scores = (10 * torch.randn(*shape[:2], shape[3], shape[2])).to(dtype).mT
    assert_matches_float64(scaled_softmax, scores, 0.3, mask and torch.rand(mask) > 0.3, causal)


def test_a_row_with_nothing_visible_is_uniform():
    arguments = torch.randn(1, 2, 3, 4), 2.0, torch.zeros(1, 1, 3, 4, dtype=torch.bool), False
    assert (scaled_softmax.fused(*arguments) == 0.25).all()
    assert_matches_float64(scaled_softmax, *arguments)


@every_dtype
@pytest.mark.parametrize("shape", [(2, 3, 37), (1, 1), (70, 130), (2, fused_layer_norm.MAX_BLOCK_SIZE + 9)])
def test_layer_norm(dtype, shape, monkeypatch):
    monkeypatch.setattr(fused_layer_norm, "MAX_STRIPES", 2)
    gain, bias = torch.randn(2, shape[-1]).to(dtype)
    assert_matches_float64(layer_norm, (torch.randn(shape) + 5).to(dtype), gain, bias, 1e-5)


@pytest.mark.parametrize(("tags", "lengths"), [(1, [3]), (3, [1]), (9, [4, 1, 150, 2]), (37, [5, 6])])
def test_crf(tags, lengths):
    emissions, between = 4 * torch.randn(sum(lengths), tags), torch.randn(tags, tags)
    between[1:, 1:][torch.rand(tags - 1, tags - 1) < 0.4] = -1e4
    assert_matches_float64(log_partition, emissions, between, lengths)
    between[between == -1e4] = -torch.inf
    exact = viterbi.reference(emissions.double(), between.double(), lengths)
    assert torch.equal(viterbi.fused(emissions, between, lengths), exact)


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
    assert fused.steps()[-1]["loss"] != plain.steps()[-1]["loss"]
    assert fused.provenance()["stretches"][0]["kernels"] == demanded
    assert "The fused kernel runs for crf: it agrees to" in caplog.text
