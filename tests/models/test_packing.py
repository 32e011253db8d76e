"""Packed samples give the same results as samples that are run alone, or else the model is padded."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from tests.support.language import T5_SIZES
from tests.support.models import FAMILIES, SIZES, save_tiny_model
from tests.support.project import NO_DROPOUT, assert_agree
from workflow_lib.batching.generator import to_device
from workflow_lib.batching.placement import split_microbatches
from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.errors import ShardlineError
from workflow_lib.kernels.attention import blockwise
from workflow_lib.kernels.attention.packed_row import PackedRow
from workflow_lib.models import attention
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.dropout import dropout
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.packable import PACKABLE_TYPES, SLIDING_WINDOW_TYPES, explain_unpackable
from workflow_lib.models.packing import build_model_inputs, check_packing, enable_packing

VARIANTS = {
    "window": {"sliding_window": 5},
    "softmax with a window": {"sliding_window": 5, "eager": True},
    "cap": {"softcap": 0.5},
    "sinks": {"s_aux": torch.tensor([2.0, -1.0])},
    "all three": {"sliding_window": 11, "softcap": 0.5, "s_aux": torch.tensor([2.0, -1.0])},
}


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
    [{}, {"eager": True}, {"dropout": 0.1}, {"position_bias": torch.ones(1, 2, 30, 30)}, *VARIANTS.values()],
    ids=["varlen", "softmax", "with dropout", "with a bias", *VARIANTS],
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


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_windows_caps_and_sinks_follow_their_formulas_across_blocks(monkeypatch, variant, causal):
    monkeypatch.setattr(blockwise, "QUERY_BLOCK_SIZE", 8)
    lengths = [9, 40, 4, 1, 31]
    states = [torch.randn(1, heads, sum(lengths), 8, requires_grad=True) for heads in (2, 1, 1)]

    def alone(query, key, value):
        scores, cap, places = query @ key.mT / 8**0.5, variant.get("softcap"), torch.arange(query.shape[2])
        distance = places[:, None] - places
        is_seen = (distance.abs() < variant.get("sliding_window", 99)) & (distance >= (0 if causal else -99))
        weights = (cap * (scores / cap).tanh() if cap else scores).exp() * is_seen
        sinks = variant["s_aux"].exp()[:, None, None] if "s_aux" in variant else 0
        return weights / (weights.sum(-1, keepdim=True) + sinks) @ value

    expected = torch.cat(list(map(alone, *(one.split(lengths, 2) for one in states))), 2).transpose(1, 2)
    row, module = PackedRow(lengths, torch.device("cpu")), SimpleNamespace(is_causal=causal)
    packed = attention.packed_attention(module, *states, None, packed_row=row, **variant)[0]
    torch.testing.assert_close(packed, expected)
    gradients = [torch.autograd.grad(side.square().sum(), states) for side in (packed, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", ["window", "cap", "sinks"])
def test_a_long_sample_keeps_no_matrix_of_scores_for_the_backward_pass(variant):
    length, saved = 2048, {}

    def record(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    states, row = torch.randn(3, 1, 2, length, 8, requires_grad=True), PackedRow([length], torch.device("cpu"))
    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        attention.packed_attention(SimpleNamespace(is_causal=True), *states, None, packed_row=row, **VARIANTS[variant])
    assert 0 < sum(saved.values()) < 2 * length * blockwise.QUERY_BLOCK_SIZE * 4


@pytest.mark.parametrize("family", ["convbert", "mpnet"])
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


def test_a_model_that_cannot_pack_trains_the_same_steps_with_little_padding(make_project, tmp_path, caplog):
    model = {"name": str(save_tiny_model(tmp_path / "local", "mpnet")), **NO_DROPOUT["model"]}
    default, padded = (
        make_project(name, model=model, batching=batching)
        for name, batching in (("default", {}), ("padded", {"strategy": "padded"}))
    )
    forecasts = [json.loads(one.prepare_for_snakemake().files.lengths.read_text()) for one in (default, padded)]
    notes = [
        record for record in caplog.records if "cannot pack, since its attention has relative" in record.getMessage()
    ]
    assert {(record.name, record.levelname) for record in notes} >= {("workflow_lib.stages.analyze", "INFO")}
    assert {record.levelname for record in notes} == {"INFO"}
    assert [forecast["strategy"] for forecast in forecasts] == ["padded", "padded"]
    fallback, explicit = (forecast["strategies"]["padded"]["padding"] for forecast in forecasts)
    assert 0 < fallback <= 0.2 < 0.3 < explicit
    assert_agree(default.train().steps(), padded.train().steps())
    ran_with = [project.provenance()["stretches"][0]["batching"] for project in (default, padded)]
    assert [(one["strategy"], one["micro_batch_padding"]) for one in ran_with] == [("padded", 0.2), ("padded", None)]


def test_only_the_fallback_splits_a_step_by_length():
    lengths, samples = np.array([100, 90, 70, 30, 28, 5]), list(range(6))
    assert split_microbatches(samples, lengths, BatchingSettings().without_packing()) == [[0, 1, 2], [3, 4], [5]]
    assert split_microbatches(samples, lengths, BatchingSettings(strategy="padded").without_packing()) == [samples]
    assert split_microbatches(samples, lengths, BatchingSettings(micro_batch_padding=0)) == [samples]
    assert split_microbatches(samples, lengths, BatchingSettings(micro_batch_padding=1).without_packing()) == [samples]


def test_a_window_in_a_type_that_is_not_tested_with_one_is_not_packed():
    config = {"model_type": "olmoe", "sliding_window": 8}
    assert explain_unpackable(config, max_length=8) is None
    assert "sliding window of 8 tokens" in explain_unpackable(config, max_length=9)


def test_every_type_that_is_packed_gives_what_each_sample_gives_alone():
    experts = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    overrides = {"llama4_text": {"intermediate_size_mlp": 64}, "gpt2": {"scale_attn_by_inverse_layer_idx": True}}
    overrides["smollm3"] = {"no_rope_layer_interval": 2}  # its window is in the layers without rotary positions
    for family in sorted(set(PACKABLE_TYPES) - {"gemma3", "llama4"}):  # test_families.py has the composite ones
        sizes = SIZES | FAMILIES.get(family, {}) | {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": 99}
        sizes |= experts | T5_SIZES | {"shared_expert_intermediate_size": 16, "bos_token_id": None}
        if family in SLIDING_WINDOW_TYPES and family != "modernbert":
            sizes |= {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1}
        defaults = transformers.AutoConfig.for_model(family)
        known = {key: value for key, value in sizes.items() if hasattr(defaults, key)}
        config = transformers.AutoConfig.for_model(family, **known | overrides.get(family, {}))
        model = transformers.AutoModel.from_config(config)
        for weight in (weight for weight in model.parameters() if weight.ndim > 1):
            torch.nn.init.normal_(weight, std=0.2)  # large enough that attention matters
        assert explain_unpackable(config.to_dict(), max_length=64) is None, family
        model.set_attn_implementation("eager")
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
    monkeypatch.setattr("workflow_lib.models.grouped_attention.fast_dropout", lambda weights, probability: weights)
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
