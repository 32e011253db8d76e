import copy
import logging

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from tests.support.families import FAMILIES
from workflow_lib.kernels.layer_norm import LayerNorm, layer_norm
from workflow_lib.kernels.rms_norm import rms_norm
from workflow_lib.kernels.softmax import scaled_softmax
from workflow_lib.kernels.swiglu import swiglu
from workflow_lib.models.fusable_modules import FusableMLP, FusableRMSNorm, patch_fusable_modules
from workflow_lib.tasks.language.model import CausalLanguageModel
from workflow_lib.training import kernel_selection
from workflow_lib.training.engines.base import ENGINES

CPU = torch.device("cpu")
LLAMA, OLMO, GEMMA = (0.0, False), (0.0, True), (1.0, True)


def make_model(name, **overrides):
    torch.manual_seed(0)
    family = FAMILIES[name]
    config = transformers.AutoConfig.for_model(family.model_type, **family.config, vocab_size=50, **overrides)
    model = getattr(transformers, family.architecture)(config)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return model


def loss_and_gradients(model):
    ids = torch.arange(1, 6)[None]
    loss = model(input_ids=ids, labels=ids).loss
    return [loss, *torch.autograd.grad(loss, list(model.parameters()))]


@pytest.fixture(autouse=True)
def _references_again():
    yield
    kernel_selection.enable_fused_kernels([], CPU)


@pytest.fixture
def fused_calls(monkeypatch):
    """Puts each reference in its kernel's place, and lists the name, the shape and the other arguments of each call."""
    calls = []
    for op in (rms_norm, swiglu):

        def record(*args, op=op):
            calls.append((op.name, args[0].shape[-1], args[0].dtype, *args[3:]))
            return op.reference(*args)

        monkeypatch.setitem(vars(op), "fused", record)
    return calls


@pytest.mark.parametrize(
    ("family", "form", "has_swiglu"),
    [
        ("Llama-3", LLAMA, True),
        ("Qwen3", LLAMA, True),
        ("Phi-3", LLAMA, False),
        ("Mixtral", LLAMA, False),
        ("OLMo-2", OLMO, True),
        ("gpt-oss", OLMO, False),
        ("Gemma-3-1B", GEMMA, False),
    ],
)
def test_each_family_gets_its_form_and_keeps_its_bits_on_a_cpu(family, form, has_swiglu, fused_calls):
    plain, random_state = make_model(family), torch.get_rng_state()
    patch_fusable_modules(patched := copy.deepcopy(plain))
    assert torch.get_rng_state().equal(random_state)
    assert list(patched.state_dict()) == list(plain.state_dict())
    for is_autocast in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_autocast):
            torch.testing.assert_close(loss_and_gradients(patched), loss_and_gradients(plain), atol=0, rtol=0)
    assert not fused_calls

    kernel_selection.enable_fused_kernels(["rms_norm", "swiglu"], CPU)
    torch.testing.assert_close(loss_and_gradients(patched), loss_and_gradients(plain))
    assert {call[3:] for call in fused_calls if call[0] == "rms_norm"} == {form}
    assert any(call[0] == "swiglu" for call in fused_calls) == has_swiglu


def clamped(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))


def swapped(self, x):
    return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


def with_dropout(self, x, forward=LlamaMLP.forward):
    return torch.nn.functional.dropout(forward(self, x), 0.1, self.training)


def with_epsilon_outside(self, x):
    return self.weight * (x / (x.float().square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)).to(x.dtype)


def with_second_argument(self, x, gate):
    return x * gate


@pytest.mark.parametrize(
    ("original", "fusable", "forward"),
    [
        *((LlamaMLP, FusableMLP, forward) for forward in (clamped, swapped, with_dropout)),
        *((LlamaRMSNorm, FusableRMSNorm, forward) for forward in (with_epsilon_outside, with_second_argument)),
    ],
)
def test_a_module_with_a_known_name_and_other_maths_is_left_alone(monkeypatch, original, fusable, forward):
    monkeypatch.setattr(original, "forward", forward)
    patch_fusable_modules(model := make_model("Llama-3").eval())
    assert {FusableMLP, FusableRMSNorm} - {type(module).__base__ for module in model.modules()} == {fusable}


@pytest.mark.parametrize("is_fused", [False, True])
def test_dynamo_traces_all_layers_as_one_graph(monkeypatch, is_fused):
    patch_fusable_modules(model := make_model("Llama-3"))
    for op in (layer_norm, rms_norm, swiglu):  # Liger's need a GPU
        monkeypatch.setitem(vars(op), "fused", op.reference)
    kernel_selection.enable_fused_kernels(["layer_norm", "rms_norm", "swiglu", "softmax"] * is_fused, CPU)
    graphs, states, norm = [], torch.randn(1, 2, 3, 32), LayerNorm(32)

    def run(layer):
        return scaled_softmax(norm(layer.mlp(layer.input_layernorm(states))), 0.5, None, False)

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    outputs = list(map(compiled, model.model.layers))
    kernel_selection.enable_fused_kernels([], CPU)
    torch.testing.assert_close(outputs, list(map(run, model.model.layers)))
    assert len(graphs) == 1


def select(monkeypatch, compiled=False, **kernels):
    monkeypatch.setattr(kernel_selection, "is_cuda", lambda device: True)
    monkeypatch.setattr(kernel_selection, "NUM_PROBE_TOKENS", 8)
    patch_fusable_modules(model := CausalLanguageModel(make_model("Qwen3")))
    workload = kernel_selection.build_workload(model, CPU, torch.bfloat16, max_seq_len=8)
    parallel = ENGINES.parse({"kernels": kernels})
    return kernel_selection.select_fused_kernels(model, parallel, False, workload, compiled=compiled)


def test_a_kernel_is_checked_once_in_each_width_and_dtype_of_the_model(monkeypatch, fused_calls):
    assert select(monkeypatch) == ["rms_norm", "swiglu"]
    norms = [("rms_norm", width, dtype, *LLAMA) for width in (8, 32) for dtype in (torch.bfloat16, torch.float32)]
    assert fused_calls == [*norms, ("swiglu", 64, torch.bfloat16)]


def test_a_kernel_that_is_wrong_in_one_width_is_not_used(monkeypatch, fused_calls, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setitem(vars(rms_norm), "fused", lambda x, *args: rms_norm.reference(x, *args) + (x.shape[-1] == 32))
    assert select(monkeypatch) == ["swiglu"]
    assert "rms_norm, not a fused kernel: it differs from the reference" in caplog.text


def test_auto_leaves_compiled_layers_to_the_compiler(monkeypatch, fused_calls, caplog):
    caplog.set_level(logging.INFO)
    assert select(monkeypatch, compiled=True) == []
    assert "rms_norm, swiglu, not a fused kernel: torch.compile fuses it" in caplog.text
    assert select(monkeypatch, compiled=True, swiglu="fused") == ["swiglu"]
