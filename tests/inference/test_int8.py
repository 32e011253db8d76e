"""Tests that a model in int8 computes nearly what it does in fp32."""

import pytest
import torch
from torch import nn
from transformers import AutoModel, T5EncoderModel

from tests.support.models import save_tiny_model
from workflow_lib.models.int8 import Int8Linear, quantize_linear_layers


@pytest.mark.parametrize("family", ["bert", "distilbert", "modernbert", "gpt2", "llama", "t5"])
@torch.inference_mode()
def test_every_family_is_rounded_and_stays_close(tmp_path, family):
    model_class = T5EncoderModel if family == "t5" else AutoModel
    model, ids = model_class.from_pretrained(save_tiny_model(tmp_path, family)), torch.arange(5, 45)[None]
    expected = model(ids)[0]
    quantize_linear_layers(model)
    assert 0 < (model(ids)[0] - expected).norm() / expected.norm() < 0.05


def test_a_token_with_large_activations_does_not_blur_the_others():
    torch.manual_seed(0)
    weight, inputs = torch.randn(16, 64), torch.randn(4, 64) * torch.tensor([[1e4], [1], [1e-3], [0]])
    expected = inputs @ weight.T
    assert ((Int8Linear(weight, None)(inputs) - expected).norm(dim=1) <= 0.03 * expected.norm(dim=1)).all()


@torch.inference_mode()
def test_a_token_gets_the_same_outputs_in_any_batch():
    torch.manual_seed(0)
    layer, inputs = Int8Linear(torch.randn(16, 64), torch.randn(16)), torch.randn(4, 64)
    inputs[0] = inputs[0].abs()
    assert torch.equal(layer(inputs[:1]), layer(inputs)[:1])


@torch.inference_mode()
def test_fused_projections_follow_their_input_in_any_order():
    torch.manual_seed(0)
    attention = nn.ModuleDict({name: nn.Linear(8, size) for name, size in (("query", 8), ("key", 4), ("value", 4))})
    separate = {name: Int8Linear(layer.weight, layer.bias) for name, layer in attention.items()}
    quantize_linear_layers(attention)
    own, other = torch.randn(3, 8), torch.randn(5, 8)
    for name, inputs in [("key", own), ("key", own), ("query", own), ("value", other), ("query", own)]:
        assert torch.equal(attention[name](inputs), separate[name](inputs))
