"""Packed samples give the same results as samples that are run alone, or else the model is padded."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from tests.support.language import T5_SIZES, byte_tokenizer, use_task
from tests.support.models import FAMILIES, SIZES, save_tiny_model
from tests.support.project import assert_agree
from workflow_lib.batching.generator import to_device
from workflow_lib.checks import architecture
from workflow_lib.core.errors import ShardlineError
from workflow_lib.kernels.attention.packed_row import PackedRow
from workflow_lib.models import attention
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.dropout import dropout
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.packing import build_model_inputs, check_packing, enable_packing


def load(folder, family):
    return ModelLoader(save_tiny_model(folder, family)).load(transformers.AutoModelForTokenClassification).eval()


def packed_logits(model, sequences):
    batch, _ = SequenceCollator(packed=True, pad_id=0).collate(sequences)
    return model(**build_model_inputs(model, to_device(batch, "cpu"))).logits[0].split(list(map(len, sequences)))


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "electra", "gpt2", "llama"])
def test_packed_samples_give_what_each_gives_alone(tmp_path, family):
    model = load(tmp_path, family)
    sequences = [np.random.default_rng(length).integers(5, 99, length) for length in (9, 30, 8, 1, 27, 9)]
    alone = [model(torch.as_tensor(sequence)[None]).logits[0] for sequence in sequences]
    check_packing(model, family, max_length=64, pad_id=0)
    packed = packed_logits(model, sequences)
    torch.testing.assert_close(packed, tuple(alone), atol=1e-5, rtol=0)

    gradients = [torch.autograd.grad(torch.cat(side).square().sum(), model.parameters()) for side in (packed, alone)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    changed = packed_logits(model, [sequences[0][::-1], *sequences[1:]])
    assert all(map(torch.equal, changed[1:], packed[1:]))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "backend",
    [{}, {"eager": True}, {"dropout": 0.1}, {"position_bias": torch.ones(1, 2, 30, 30)}],
    ids=["varlen", "softmax", "with dropout", "with a bias"],
)
def test_on_every_backend_a_sample_is_blind_to_its_neighbour(backend, causal):
    def attend(states):
        torch.manual_seed(0)
        row = PackedRow(np.array([9, 30, 8, 1, 27]), torch.device("cpu"))
        module = SimpleNamespace(is_causal=causal)
        return attention.packed_attention(module, *states, None, packed_row=row, **backend)[0]

    before = attend(states := torch.randn(3, 1, 2, 75, 8))
    states[..., :9, :] *= -2
    after = attend(states)
    assert torch.equal(before[0, 9:], after[0, 9:])
    assert not torch.equal(before[0, :9], after[0, :9])


@pytest.mark.parametrize("family", ["modernbert", "convbert", "mpnet"])
def test_a_model_that_cannot_pack_stops_with_advice(tmp_path, family):
    with pytest.raises(ShardlineError, match=rf"(?s){family} cannot .*Set batching.strategy to `bucketed`"):
        check_packing(load(tmp_path, family), family, max_length=64, pad_id=1 if family == "mpnet" else 0)


def check_task_outputs(folder, packed, padded):
    def outputs(is_packed):
        return torch.tensor(packed if is_packed else padded)

    check_packing(load(folder, "bert"), "bert", max_length=64, pad_id=0, task_outputs=outputs)


@pytest.mark.parametrize(
    ("packed", "padded"),
    [([1.0, np.nan], [1.0, 2.0]), ([2.0, -np.inf], [1.0, -np.inf]), ([1.0, 2.0], [1.0, -np.inf])],
    ids=["a NaN", "a difference beside an infinity", "a lost infinity"],
)
def test_scores_that_are_not_finite_hide_no_difference(tmp_path, packed, padded):
    with pytest.raises(ShardlineError, match="packed outputs differ"):
        check_task_outputs(tmp_path, packed, padded)


@pytest.mark.parametrize("scores", [[1.0, -np.inf], [0.0, 0.0]], ids=["masked, as by the biaffine head", "all zero"])
def test_equal_scores_pass_the_packing_check(tmp_path, scores):
    check_task_outputs(tmp_path, scores, scores)


WINDOW = {"sliding_window": 8}
LATE_WINDOW = WINDOW | {"use_sliding_window": True, "num_hidden_layers": 8, "max_window_layers": 7}


@pytest.mark.parametrize(
    ("family", "settings", "why"),
    [
        ("gemma2", {"head_dim": 8, "attn_logit_softcapping": 1.0, "initializer_range": 0.002}, "have a soft cap"),
        ("qwen2", LATE_WINDOW, "sliding window of 8 tokens"),
        ("llama4_text", {"head_dim": 8, "intermediate_size_mlp": 64, "floor_scale": 400}, "a token's place in the row"),
    ],
)
def test_a_model_that_packing_would_change_trains_padded_and_says_so(
    make_project, language_models, tmp_path, monkeypatch, caplog, family, settings, why
):
    monkeypatch.setattr(architecture, "MAX_PARAMS_FOR_FULL_CHECK", 0)  # as for a model of over a billion parameters
    settings = settings | {"num_key_value_heads": 2, "tokenizer": byte_tokenizer(), "max_position_embeddings": 512}
    folder = save_tiny_model(tmp_path / family, family, transformers.AutoModelForCausalLM, **settings)
    default, padded = (
        use_task(make_project(name), "causal_lm", language_models).configure(
            model={"name": str(folder), "pretrained": family != "gemma2"},
            batching={"cutoff_len": 64, **batching},
            training={"learning_rate": 3e-2},
        )
        for name, batching in (("default", {}), ("padded", {"strategy": "padded"}))
    )
    default.prepare()
    logged_by_prepare = caplog.text
    assert_agree(default.train().steps(), padded.prepare().train().steps())
    assert default.provenance()["stretches"][0]["batching"]["strategy"] == "padded"
    assert why in logged_by_prepare


def test_a_model_of_an_unknown_kind_trains_padded(project, tmp_path, caplog):
    project.configure(model={"name": str(save_tiny_model(tmp_path / "local", "modernbert"))}).prepare()
    assert "models of the type 'modernbert' are not known to pack rightly" in caplog.text
    assert len(project.train().steps()) == 20


def test_every_type_that_is_packed_gives_what_each_sample_gives_alone():
    from workflow_lib.models.packable import PACKABLE_TYPES, explain_unpackable

    experts = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    overrides = {"gemma2": {"attn_logit_softcapping": None}, "gpt2": {"scale_attn_by_inverse_layer_idx": True}}
    for family in PACKABLE_TYPES:
        sizes = SIZES | FAMILIES.get(family, {}) | {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": 99}
        sizes |= experts | T5_SIZES | {"shared_expert_intermediate_size": 16, "bos_token_id": None}
        defaults = transformers.AutoConfig.for_model(family)
        known = {key: value for key, value in sizes.items() if hasattr(defaults, key)}
        config = transformers.AutoConfig.for_model(family, **known | overrides.get(family, {}))
        model = transformers.AutoModel.from_config(config)
        for weight in (weight for weight in model.parameters() if weight.ndim > 1):
            torch.nn.init.normal_(weight, std=0.2)  # large enough that attention matters
        assert explain_unpackable(config.to_dict(), max_length=64) is None, family
        check_packing(model, family, max_length=64, pad_id=config.pad_token_id or 0)


def test_memory_is_linear_in_the_length_of_the_packed_row(tmp_path):
    model = load(tmp_path, "bert").train()
    enable_packing(model)

    def allocated(samples):
        with torch.profiler.profile(profile_memory=True) as profile:
            torch.cat(
                packed_logits(model, [np.full(20 + number % 20, 7) for number in range(samples)])
            ).sum().backward()
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())

    assert allocated(320) < 8.2 * allocated(40)


@pytest.mark.parametrize(("causal", "key_heads"), [(False, 4), (True, 2)])
def test_attention_with_dropout_is_the_same_attention(monkeypatch, causal, key_heads):
    monkeypatch.setattr(attention, "fast_dropout", lambda weights, probability: weights)
    module, row = torch.nn.Module(), PackedRow([9, 8, 3], torch.device("cpu"))
    module.is_causal = causal
    states = [torch.randn(1, heads, 20, 8) for heads in (4, key_heads, key_heads)]
    plain, eager = (attention.packed_attention(module, *states, None, packed_row=row, dropout=p) for p in (0, 0.1))
    torch.testing.assert_close(eager, plain)


def test_fast_dropout_keeps_its_share_and_the_mean_and_follows_the_seed():
    def draw(seed):
        torch.manual_seed(seed)
        return dropout(torch.ones(1001, 999), 0.1)

    assert (draw(0) == 0).float().mean() == pytest.approx(0.1, abs=0.002)
    assert draw(0).mean() == pytest.approx(1, abs=0.002)
    assert torch.equal(draw(0), draw(0))
    assert not torch.equal(draw(0), draw(1))
