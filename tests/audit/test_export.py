"""Tests that any checkpoint is a model: for `export`, `predict` and `model.name`."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from tests.support.checkpoints import assert_export_equals
from tests.support.language import use_task
from tests.support.project import one_step
from workflow_lib.api import TextPredictor
from workflow_lib.core.errors import ShardlineError

TEXT = "Marta Okafor flew to Lisbon."
TWO_CHECKPOINTS = {"training": {"epochs": None, "max_steps": 4}, "checkpoint": {"every_steps": 2}}


@pytest.fixture
def here(project, monkeypatch):
    monkeypatch.chdir(project.root)
    return project


def test_a_checkpoint_is_exported_with_its_card_and_provenance(here, shardline, tiny_bert):
    base = shutil.copytree(tiny_bert, here.root / "base")
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    here.configure({"datasets": {"news": {"license": "cc-by-4.0"}}}, model={"name": "base"}, **TWO_CHECKPOINTS)
    checkpoint = here.prepare().train().store.checkpoint_dir(2)
    here.evaluate()
    assert "at step 2 to early." in shardline("export", str(checkpoint), "--out", "early").out
    assert_export_equals(here.root / "early", checkpoint)
    card = ModelCard.load("early/README.md")
    assert "`base`: apache-2.0" in card.text
    assert "`news`: cc-by-4.0" in card.text
    assert not card.data.eval_results, "those are the final model's"
    assert shardline("audit", "early", "--verify").status == 0
    assert list(TextPredictor("early")(TEXT)) == list(TextPredictor(checkpoint)(TEXT))
    assert "is no empty folder" in shardline("export", "tagger", "--out", "early").err
    assert "has no `training.lora`" in shardline("export", "tagger", "--out", "new", "--adapter").err
    assert not (here.root / "new").exists()

    shardline("export", "tagger", "--out", "final")
    assert ModelCard.load("final/README.md").data.eval_results
    shardline("export", "tagger", "--out", "half", "--dtype", "bf16")
    assert transformers.AutoModelForTokenClassification.from_pretrained("half").dtype == torch.bfloat16
    halved = {name: weight.float() for name, weight in load_file("half/model.safetensors").items()}
    torch.testing.assert_close(halved, here.weights(), rtol=2**-7, atol=1e-9)
    assert [shardline("audit", name, "--verify").status for name in ("final", "half")] == [0, 0]
    shardline("gc", "--checkpoints", "--delete")
    assert "Leave out --dtype" in shardline("export", "tagger", "--out", "new", "--dtype", "fp16").err


def test_an_adapter_is_exported_alone_or_merged(here, shardline, language_models):
    use_task(here, "sft", language_models).configure(**TWO_CHECKPOINTS)
    here.configure(training={"learning_rate": 3e-2, "lora": {"rank": 4}}).prepare().train()
    checkpoint = str(here.store.checkpoint_dir(2))
    assert shardline("export", checkpoint, "--out", "adapter", "--adapter").status == 0
    assert shardline("export", checkpoint, "--out", "merged").status == 0
    ids, load = torch.arange(5, 20)[None], transformers.AutoModelForCausalLM.from_pretrained
    logits = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")(ids).logits
    torch.testing.assert_close(logits, load("merged")(ids).logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(logits, load(here.files.model)(ids).logits, atol=1e-3)
    assert ModelCard.load("adapter/README.md").data.library_name == "peft"
    assert shardline("audit", "adapter", "--verify").status == 0


def test_an_unfinished_training_predicts_and_is_a_base_model(here, shardline):
    checkpoint = one_step(here.configure(task={"decode_type": "crf"}).prepare()).store.checkpoint_dir(1)
    answer = shardline("predict", "tagger", TEXT, "--json")
    assert "its checkpoint of step 1" in answer.err
    assert json.loads(answer.out) == json.loads(shardline("predict", str(checkpoint), TEXT, "--json").out)

    parent = here.store.identity
    here.configure(model={"name": str(checkpoint)}, training={"epochs": None, "max_steps": 0})
    assert shardline("check").status == 0
    here.prepare().train()
    assert next(TextPredictor(here.files.model)(TEXT)) == json.loads(answer.out)
    assert [here.provenance()["initialised_from"][key] for key in ("identity", "step")] == [parent, 1]
    assert shardline("audit", "tagger", "--verify").status == 0

    moved = shutil.copytree(checkpoint, here.root / "moved")
    assert "is outside its store" in shardline("predict", "moved", TEXT).err
    assert shardline("export", "moved", "--out", "exported").status == 0
    with pytest.raises(ShardlineError, match="is outside its store"):
        here.configure(model={"name": str(moved)}).snapshot()


def test_sampling_follows_its_seed_and_the_report_shows_greedy_replies(here, shardline, language_models):
    use_task(here, "sft", language_models).configure(task={"shown_replies": 2}, **TWO_CHECKPOINTS).run_all()

    def replies(**options):
        return [each["output"] for each in TextPredictor(here.files.model, max_new_tokens=12, **options)(["Hi"] * 2)]

    state, sampled = torch.get_rng_state(), replies(temperature=1.0)
    assert sampled[0] != sampled[1]
    assert sampled == replies(temperature=1.0) != replies(temperature=1.0, seed=1)
    assert replies(temperature=1.0, top_p=1e-6) == replies()
    assert torch.equal(state, torch.get_rng_state())
    assert "Give --temperature too" in shardline("predict", "tagger", "Hi", "--seed", "3").err

    path = next(here.files.predictions_dir.glob("*.jsonl"))
    examples = [row.get("example") for row in map(json.loads, path.read_text().splitlines())]
    assert all(examples[:2])
    assert not any(examples[2:])
    model, tokenizer = (
        auto.from_pretrained(here.files.model)
        for auto in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    ids = tokenizer(examples[0]["prompt"], return_tensors="pt", add_special_tokens=False).input_ids
    expected = tokenizer.decode(model.generate(ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :])
    assert examples[0]["reply"][:2] == expected[:2]
    assert "Replies on " in here.files.report.read_text()
