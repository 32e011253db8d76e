"""Tests that an export gives the same outputs in other tools as in Shardline, or that they refuse to load it."""

import json
import os
import shutil
from functools import partial

import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard

from tests.support.language import rows_of, use_rows, use_task
from workflow_lib.api import TextPredictor
from workflow_lib.chat.templates import CHATML_TEMPLATE

SHORT = {"epochs": None, "max_steps": 3}
LORA = {"max_steps": 4, "learning_rate": 3e-2, "lora": {"rank": 4}}
TEXT = "Marta Okafor flew to Lisbon."


@pytest.mark.parametrize(
    "task",
    [*({"decode_type": head} for head in ("crf", "span", "biaffine")), {"scheme": "BIOES"}, {"constrained": True}],
    ids=str,
)
def test_a_tagger_that_the_pipeline_would_decode_wrongly_does_not_load_in_it(project, shardline, monkeypatch, task):
    monkeypatch.chdir(project.root)
    project.configure(task=task, training=SHORT).prepare().train()
    for folder in (project.files.model, project.store.model_dir):
        with pytest.raises(ValueError, match="shardline_ner"):
            transformers.pipeline("token-classification", str(folder))
    shardline("audit", "tagger", "--card", "card.md")
    assert ModelCard.load("card.md").data.pipeline_tag is None

    answer = next(TextPredictor(shutil.copytree(project.files.model, "exported"))(TEXT))
    project.configure(model={"name": "exported"}, training={"max_steps": 0}).prepare().train()
    assert next(TextPredictor(project.files.model)(TEXT)) == answer, "it is still a base model"
    assert shardline("audit", "tagger", "--verify").status == 0


def test_a_runs_model_follows_a_change_to_how_it_predicts(project, shardline, monkeypatch):
    monkeypatch.chdir(project.root)
    project.configure(task={"constrained": True}, training=SHORT).prepare().train()
    project.configure(task={"constrained": False}).prepare().train().evaluate()
    assert project.outcomes() == ["finished"]
    assert project.provenance()["config"]["runs"]["tagger"]["task"]["constrained"] is False
    assert transformers.pipeline("token-classification", str(project.files.model))
    assert shardline("audit", "tagger", "--verify").status == 0


def test_the_tokenizer_knows_the_models_length_and_colleagues_can_read_the_weights(project, request):
    request.addfinalizer(partial(os.umask, os.umask(0o027)))
    folder = project.configure(training=SHORT).prepare().train().files.model
    tagger = transformers.pipeline("token-classification", str(folder), aggregation_strategy="first", stride=16)
    assert tagger.tokenizer.model_max_length == 128
    assert max(entity["end"] for entity in tagger(TEXT * 100, ignore_labels=[])) > 2500
    assert (folder / "model.safetensors").stat().st_mode & 0o777 == 0o640


def assert_adapter_matches_merged(folder):
    """Asserts that the adapter, loaded by peft on its base model, gives the merged model's logits."""
    ids = torch.arange(5, 20)[None]
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter")
    merged = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapter_that_grew_the_vocabulary_loads_on_its_base(project, language_models, family):
    use_task(project, "sft", language_models).configure(model={"name": str(language_models[family])}, training=LORA)
    assert project.prepare().train().store.spec.tokenizer.added == 2
    assert_adapter_matches_merged(project.files.model)


def test_the_adapter_of_a_run_on_another_run_loads_on_that_runs_model(project, language_models, tmp_path, monkeypatch):
    use_task(project, "sft", language_models).configure(training={"max_steps": 4, "learning_rate": 3e-2})
    use_rows(project, {"train": rows_of("preferences", "train", 16)}, name="pairs")
    project.configure({"runs": {"sft": project.config["runs"]["tagger"]}}, model={"name": "sft"}, training=LORA)
    project.configure(task={"kind": "dpo"}, data={"datasets": ["pairs"]})
    project.prepare("sft").train(run="sft").prepare("tagger").train()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    base = json.loads((project.files.model / "adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    assert os.path.isdir(base)
    assert_adapter_matches_merged(project.files.model)


def test_an_adapter_holds_the_head_that_was_trained_with_it(project, tiny_bert):
    folder = project.configure(training=LORA | SHORT).prepare().train().files.model
    load = transformers.BertForTokenClassification.from_pretrained
    merged, ids = load(folder), torch.arange(5, 20)[None]
    adapted = peft.PeftModel.from_pretrained(load(tiny_bert, config=merged.config), folder / "adapter")
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("blocks", "why"),
    [
        ({"task": {"decode_type": "crf"}}, "peft cannot build this task's model"),
        ({"model": {"overrides": {"hidden_act": "relu"}}}, "the base model lacks model.overrides.hidden_act"),
    ],
)
def test_where_an_adapter_could_not_equal_the_model_the_log_says_why_there_is_none(project, caplog, blocks, why):
    project.configure(training=LORA | SHORT, **blocks).prepare().train()
    assert not (project.files.model / "adapter").exists()
    assert f"with no adapter: {why}" in caplog.text


def test_a_runs_model_follows_edits_that_change_no_trained_token(project, language_models, shardline, monkeypatch):
    monkeypatch.chdir(project.root)
    use_task(project, "sft", language_models).configure(training={"max_steps": 2})
    unused_branch = "{% if messages[0].role == 'system' %}Rules first. {% endif %}"
    project.configure(model={"chat_template": unused_branch + CHATML_TEMPLATE}, batching={"cutoff_len": 200})
    project.configure(model={"special_tokens": ["<|im_start|>", "<|im_end|>"]})
    earlier = project.prepare().train().store.identity
    project.configure(
        model={"chat_template": unused_branch.replace("first", "last") + CHATML_TEMPLATE}, batching={"cutoff_len": 300}
    )
    assert project.prepare().train().store.identity == earlier
    assert "Rules last." in transformers.AutoTokenizer.from_pretrained(project.files.model).chat_template
    assert project.provenance()["config"]["runs"]["tagger"]["batching"]["cutoff_len"] == 300
    assert shardline("audit", "tagger", "--verify").status == 0
