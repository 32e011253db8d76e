"""LoRA, DoRA and QLoRA against peft, and what becomes of frozen weights and of a base model in half precision."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support.language import use_task
from tests.support.project import assert_agree, one_step
from tests.support.ranks import forked
from tests.support.tables import full_only
from workflow_lib.api import PreparedRun
from workflow_lib.core.errors import ShardlineError
from workflow_lib.models import safetensors_files
from workflow_lib.training.checkpoints import CheckpointReader

CAUSAL = transformers.AutoModelForCausalLM
NF4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
IDS = torch.arange(5, 20)[None]


def save_copy(source, folder, dtype=torch.float32, **sizes):
    """Saves a model with the source's architecture and tokenizer. bitsandbytes needs widths that 64 divides."""
    config = transformers.AutoConfig.from_pretrained(source, hidden_size=64, initializer_range=0.1, **sizes)
    torch.manual_seed(0)
    CAUSAL.from_config(config, dtype=dtype).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


@pytest.fixture
def make_run(make_project, language_models, tmp_path):
    def make(name, lora, family="llama", dtype=torch.float32, **training):
        sizes = {"head_dim": 16} if family == "llama" else {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        base = save_copy(language_models[family], tmp_path / "base", dtype, **sizes)
        project = use_task(make_project(name), "causal_lm", language_models).configure(model={"name": str(base)})
        return project.configure(training={"lora": lora, "learning_rate": 1e-2, **training}).prepare()

    return make


def saved_weights(project):
    keys = CheckpointReader(project.store.checkpoint_dir(project.store.checkpoint_steps()[-1])).get_sources()
    return {key.removeprefix("model.") for key in keys if key.startswith("model.")}


def mean_loss(model, project):
    """Returns transformers' loss on the samples of step 1, each run alone."""
    step, total = PreparedRun("tagger").batches().load_step(1), 0
    for batch in step:
        rows = torch.as_tensor(batch["input_ids"]).split(list(batch["lengths"]), dim=1)
        logits = torch.cat([model(ids).logits[0] for ids in rows])[batch["label_positions"]]
        total += torch.nn.functional.cross_entropy(logits, torch.as_tensor(batch["labels"]), reduction="sum").item()
    return total / step.targets


@pytest.mark.parametrize(("family", "dora"), [("llama", False), ("gpt2", True), *full_only(("llama", True))])
def test_qlora_starts_at_the_loss_of_peft_on_bitsandbytes_and_learns(make_run, tmp_path, monkeypatch, family, dora):
    project = one_step(make_run("qlora", {"quantize": "nf4", "dora": dora}, family)).train()
    monkeypatch.chdir(project.root)
    losses = [step["loss"] for step in project.steps()]

    def quantized_base():
        # In eval mode, bitsandbytes would repack the weights for a bf16 kernel on some CPUs.
        return CAUSAL.from_pretrained(tmp_path / "base", quantization_config=NF4, device_map="cpu").train()

    fresh = peft.get_peft_model(quantized_base(), peft.LoraConfig(target_modules="all-linear", use_dora=dora))
    assert losses[0] == pytest.approx(mean_loss(fresh, project), abs=1e-5)
    assert losses[0] != pytest.approx(mean_loss(CAUSAL.from_pretrained(tmp_path / "base"), project), abs=1e-4)
    assert max(losses[-3:]) < losses[0] - 0.2
    assert all(".lora_" in name for name in saved_weights(project))

    adapted = peft.PeftModel.from_pretrained(quantized_base(), project.files.model / "adapter").train()
    merged = CAUSAL.from_pretrained(project.files.model)
    torch.testing.assert_close(adapted(IDS).logits, merged(IDS).logits, atol=1e-4, rtol=1e-4)
    assert project.evaluate()["news"]["test"]["loss"] < losses[0]


def test_dora_and_modules_to_save_train_and_load_in_peft(make_run, tmp_path, monkeypatch):
    project = make_run("dora", {"dora": True, "modules_to_save": ["embed_tokens", "lm_head", "model.norm"]}).train()
    monkeypatch.chdir(project.root)
    assert project.steps()[0]["loss"] == pytest.approx(mean_loss(CAUSAL.from_pretrained(tmp_path / "base"), project))
    in_full = ["model.embed_tokens", "lm_head", "model.norm"]
    assert {name for name in saved_weights(project) if ".lora_" not in name} == {f"{name}.weight" for name in in_full}
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(project.files.model / "adapter")
    assert adapted.peft_config["default"].use_dora
    assert sorted(adapted.peft_config["default"].modules_to_save) == sorted(in_full)
    merged = CAUSAL.from_pretrained(project.files.model)
    torch.testing.assert_close(adapted(IDS).logits, merged(IDS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ({"training": {"lora": {"modules_to_save": ["lm_haed"]}}}, "modules_to_save: 'lm_haed' matches no module"),
        ({"training": {"lora": {"quantize": "nf4"}}, "parallel": {"engine": "deepspeed"}}, "Use fsdp2 or ddp"),
    ],
)
def test_a_mistake_in_the_lora_block_stops_the_run_before_training(project, blocks, message):
    with pytest.raises(ShardlineError, match=message):
        project.configure(**blocks).prepare()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_frozen_weights_stay_out_of_checkpoints_and_the_export_has_the_bases_dtype(make_run, tmp_path, precision):
    project = make_run("half", None, dtype=torch.bfloat16, freeze=["*.embed_tokens", "*.layers.0"], precision=precision)
    dtypes = set()

    def record_frozen(module, _):
        dtypes.update(w.dtype for w in module.parameters(recurse=False) if w.ndim > 1 and not w.requires_grad)

    with torch.nn.modules.module.register_module_forward_pre_hook(record_frozen):
        one_step(project).train()
    assert dtypes == {torch.bfloat16 if precision == "bf16" else torch.float32}
    base, exported = load_file(tmp_path / "base/model.safetensors"), project.weights()
    frozen = {name for name in base if "embed_tokens" in name or ".layers.0." in name}
    assert saved_weights(project) == base.keys() - frozen
    assert {name for name in base if torch.equal(base[name], exported[name])} == frozen
    assert {tensor.dtype for tensor in exported.values()} == {torch.bfloat16}
    assert json.loads((project.files.model / "config.json").read_text())["dtype"] == "bfloat16"


def test_frozen_weights_that_no_file_holds_are_saved(project):
    project.configure(training={"freeze": ["classifier"], "epochs": 1}).prepare().train()
    assert "classifier.weight" in saved_weights(project)


def test_a_model_of_several_files_is_published_audited_and_scored(project, shardline, monkeypatch):
    monkeypatch.setattr(safetensors_files, "MIN_SHARD_BYTES", 30_000)
    monkeypatch.chdir(project.root)
    assert project.configure(training={"epochs": 1}).prepare().train().evaluate()["news"]["test"]
    assert len(list(project.files.model.glob("model-*.safetensors"))) > 1
    assert shardline("audit", "tagger", "--verify").status == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lora", "parallel"),
    [
        ({"quantize": "nf4", "dora": True}, {"engine": "fsdp2", "ranks_per_node": 3, "recompute": "*.layers.{*}"}),
        ({}, {"engine": "deepspeed", "zero_stage": 3, "ranks_per_node": 3, "optimizer": "torch"}),
        *full_only(({"quantize": "nf4"}, {"ranks_per_node": 2}), ({}, {"engine": "fsdp2", "ranks_per_node": 2})),
    ],
    ids=str,
)
def test_adapters_on_a_bf16_base_train_alike_on_several_ranks_across_a_resume(make_run, lora, parallel):
    alone, spread = (make_run(name, lora, dtype=torch.bfloat16, learning_rate=1e-3) for name in ("alone", "spread"))
    with pytest.raises(ShardlineError, match="Saved step 8"):
        spread.configure(parallel=parallel).train(forked(stop_after=8))
    assert_agree(spread.train(forked()).steps(), alone.train().steps())
    torch.testing.assert_close(spread.weights(), alone.weights())


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_an_export_in_bf16_keeps_an_update_that_is_smaller_than_its_rounding(make_run, tmp_path, lora):
    exact, half = (make_run(name, lora, dtype=torch.bfloat16, learning_rate=3e-6) for name in ("exact", "half"))
    base = load_file(tmp_path / "base/model.safetensors")
    half.train()
    CAUSAL.from_pretrained(tmp_path / "base", dtype=torch.float32).save_pretrained(tmp_path / "base")
    exact.prepare().train()
    wanted, exported = (
        torch.cat([(weights[name].float() - base[name]).flatten() for name in base])
        for weights in (exact.weights(), half.weights())
    )
    start = torch.cat([weight.float().flatten() for weight in base.values()])
    assert ((start + wanted).bfloat16() - start) @ wanted < 0.5 * wanted @ wanted, "the nearest value would lose it"
    assert (exported @ wanted / (wanted @ wanted)).item() == pytest.approx(1, abs=0.15)
