"""Weights are read and written a part at a time, with the results of `from_pretrained` and `save_pretrained`."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.language import T5_SIZES, byte_tokenizer, use_task
from tests.support.models import save_tiny_model
from workflow_lib.checks import architecture
from workflow_lib.core.errors import ShardlineError
from workflow_lib.models import chunked_lm_head, loading, safetensors_files
from workflow_lib.models.fetching import build_tokenizer_metadata
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.safetensors_files import write_weights
from workflow_lib.models.weight_sources import WeightSource, get_weight_sources

CAUSAL = transformers.AutoModelForCausalLM
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2}


def edit_weights(folder, change):
    change(tensors := {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()})
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def edit_config(folder, **values):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | values))


def test_a_new_head_gets_the_values_that_from_pretrained_gives_it(tiny_bert):
    def seeded(load):
        torch.manual_seed(0)
        return load().state_dict(), torch.rand(1)

    auto_class = transformers.AutoModelForTokenClassification
    ours, theirs = lambda: ModelLoader(tiny_bert).load(auto_class), lambda: auto_class.from_pretrained(tiny_bert)
    torch.testing.assert_close(seeded(ours), seeded(theirs), atol=0, rtol=0)


def test_a_shard_of_the_experts_reads_only_their_tensors(tmp_path, monkeypatch):
    folder, keys, read = save_tiny_model(tmp_path, "mixtral", CAUSAL, **EXPERTS), [], safetensors_files._read
    monkeypatch.setattr(safetensors_files, "_read", lambda path, key, rows: keys.append(key) or read(path, key, rows))
    name = "model.layers.1.mlp.experts.gate_up_proj"
    shard = get_weight_sources(ModelLoader(folder, meta_init=True).load(CAUSAL))[name].read(slice(2, 3))
    assert torch.equal(shard, CAUSAL.from_pretrained(folder).get_parameter(name)[2:3])
    assert keys == [f"model.layers.1.block_sparse_moe.experts.2.{part}.weight" for part in ("w1", "w3")]


def test_a_model_that_is_written_in_several_files_has_its_original_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_files, "MIN_SHARD_BYTES", 50_000)
    base = save_tiny_model(tmp_path / "base", "mixtral", CAUSAL, **EXPERTS)
    model = ModelLoader(base, meta_init=True).load(CAUSAL)
    model.config.save_pretrained(copy := tmp_path / "copy")
    write_weights(model, get_weight_sources(model), copy, original_keys=True)
    files = [load_file(path) for path in copy.glob("*.safetensors")]
    assert len(files) > 2
    written = {key: tensor for file in files for key, tensor in file.items()}
    torch.testing.assert_close(written, load_file(base / "model.safetensors"), atol=0, rtol=0)
    for loaded in (CAUSAL.from_pretrained(copy), ModelLoader(copy).load(CAUSAL)):
        torch.testing.assert_close(loaded.state_dict(), CAUSAL.from_pretrained(base).state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("differs", [False, True])
def test_tied_weights_are_separated_only_if_the_files_hold_different_ones(tmp_path, differs):
    folder = save_tiny_model(tmp_path, "t5", transformers.AutoModelForSeq2SeqLM, **T5_SIZES)
    stored = edit_weights(
        folder, lambda tensors: tensors.update({"lm_head.weight": tensors["shared.weight"] + differs})
    )
    model = ModelLoader(folder).load(transformers.AutoModelForSeq2SeqLM)
    assert (model.lm_head.weight is not model.shared.weight) == differs
    assert model.encoder.embed_tokens.weight is model.shared.weight
    assert torch.equal(model.lm_head.weight, stored["lm_head.weight"])


def test_added_tokens_start_from_the_mean_in_whichever_shard_holds_them(tmp_path):
    folder = save_tiny_model(tmp_path, "llama", CAUSAL, tokenizer=(tokenizer := byte_tokenizer()))
    tokenizer.add_tokens(["<a>", "<b>"])
    metadata = build_tokenizer_metadata(tokenizer, [], "grown")
    sources = get_weight_sources(ModelLoader(folder, meta_init=True, tokenizer=metadata).load(CAUSAL))
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old, size = load_file(folder / "model.safetensors")[name], len(tokenizer)
        shards = [sources[name].read(rows) for rows in (slice(0, 9), slice(9, size - 1), slice(size - 1, size))]
        torch.testing.assert_close(torch.cat(shards), torch.cat([old, old.mean(0).expand(2, -1)]))


def test_a_large_random_model_is_drawn_by_layers_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "MAX_PARAMS_DRAWN_AT_ONCE", 0)
    folder = save_tiny_model(tmp_path, "gpt2", CAUSAL, num_hidden_layers=8)

    def draw(order):
        torch.manual_seed(0)
        model = ModelLoader(folder, meta_init=True, random_init=True).load(CAUSAL)
        assert all(weight.is_meta for weight in model.parameters())
        return {name: source.read(...) for name, source in order(get_weight_sources(model).items())}

    torch.testing.assert_close(ours := draw(list), draw(reversed), atol=0, rtol=0)
    assert not torch.equal(*(ours[f"transformer.h.{layer}.mlp.c_fc.weight"] for layer in (0, 1)))
    for name, theirs in CAUSAL.from_config(transformers.AutoConfig.from_pretrained(folder)).named_parameters():
        assert ours[name].square().mean().item() == pytest.approx(theirs.square().mean().item(), rel=0.25), name


def test_the_mxfp4_experts_of_gpt_oss_are_read_as_bf16(tmp_path):
    folder, expected = save_tiny_model(tmp_path, "gpt_oss", CAUSAL, head_dim=8, **EXPERTS), {}

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(key).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(118, 124, blocks.shape[:-1], dtype=torch.uint8)
            tensors.update({f"{key}_blocks": blocks, f"{key}_scales": scales})
            expected[key] = convert_moe_packed_tensors(blocks, scales)

    edit_weights(folder, quantize)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    model = ModelLoader(folder, dtype=None).load(CAUSAL)
    assert len(expected) == 4
    torch.testing.assert_close({key: model.get_parameter(key) for key in expected}, expected, atol=0, rtol=0)
    theirs = CAUSAL.from_pretrained(folder, quantization_config=transformers.Mxfp4Config(dequantize=True))
    torch.testing.assert_close(model.state_dict(), theirs.state_dict(), atol=0, rtol=0, check_dtype=False)
    assert "quantization_config" not in model.config.to_dict()


def test_weights_that_are_quantised_otherwise_are_refused(tmp_path):
    edit_config(save_tiny_model(tmp_path, "llama", CAUSAL), quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(ShardlineError, match=r"quantised with bitsandbytes.*training.lora.quantize: nf4"):
        ModelLoader(tmp_path, config_only=True).load(CAUSAL)


@pytest.mark.parametrize("shape", [(), (7,), (5, 3), (2, 3, 2)])
def test_flat_partitions_join_to_the_padded_tensor(shape):
    source = WeightSource.from_tensor(tensor := torch.rand(shape), is_pretrained=True)
    joined = torch.cat([source.read_flat(start, 4) for start in range(0, 20, 4)])
    assert joined.tolist() == tensor.flatten().tolist() + [0] * (20 - tensor.numel())


def test_a_model_with_terabytes_of_experts_is_built_without_memory(tmp_path):
    transformers.Llama4TextConfig(num_local_experts=4096, num_hidden_layers=2).save_pretrained(tmp_path)
    model = ModelLoader(tmp_path, config_only=True).load(CAUSAL)
    assert model.num_parameters() > 10**12
    assert not any(buffer.is_meta for buffer in model.buffers())


@pytest.mark.parametrize("family", ["starcoder2", "bart"])
def test_a_large_model_of_an_untested_type_is_checked_on_a_few_tokens(project, language_models, monkeypatch, family):
    monkeypatch.setattr(architecture, "MAX_PARAMS_FOR_FULL_CHECK", 0)
    case, auto_class = ("seq2seq", transformers.AutoModelForSeq2SeqLM) if family == "bart" else ("causal_lm", CAUSAL)
    sizes = {"decoder_layers": 1, "decoder_ffn_dim": 8, "encoder_ffn_dim": 8, "num_key_value_heads": 2}
    folder = save_tiny_model(project.root / family, family, auto_class, byte_tokenizer(), pad_token_id=99, **sizes)
    rows, score_labels = [], chunked_lm_head.score_labels

    def record(model, *args):
        rows.append(len(model.get_output_embeddings().weight))
        return score_labels(model, *args)

    monkeypatch.setattr(chunked_lm_head, "score_labels", record)
    use_task(project, case, language_models, dropout=True).configure(model={"name": str(folder)}).prepare()
    assert rows == [architecture.NUM_PROBE_TOKENS]
