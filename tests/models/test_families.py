"""Every supported family loads, gives transformers' loss and gradients, and runs from its name alone."""

import json
import sys
from functools import cache
from itertools import accumulate, chain

import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional

from tests.support.families import FAMILIES, WINDOW, save_family
from tests.support.language import rows_of, sentences, use_rows
from tests.support.project import one_step
from tests.support.tables import covering
from workflow_lib.batching.generator import to_device
from workflow_lib.core.errors import ShardlineError
from workflow_lib.inference.text_predictor import TextPredictor
from workflow_lib.kernels.attention import blockwise
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.packable import TESTED_TYPES
from workflow_lib.tasks.causal_lm.model import split_segments
from workflow_lib.tasks.ner.encode import WORD_STARTS
from workflow_lib.training.builders import build_model

TABLE = [(name, task) for name, family in FAMILIES.items() for task in family.tasks]
AUTO_CLASSES = {
    "ner": transformers.AutoModelForTokenClassification,
    "classification": transformers.AutoModelForSequenceClassification,
    "causal_lm": transformers.AutoModelForCausalLM,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
}
DATA = {"classification": "labels", "causal_lm": "text", "seq2seq": "examples", "sft": "conversations"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return cache(lambda name: save_family(root / name, name))


@pytest.fixture
def use(project, saved):
    def configure(name, task):
        if task in DATA:
            use_rows(project, {split: rows_of(DATA[task], split, size) for split, size in [("train", 12), ("test", 3)]})
        prompt = {"prompt": "{text}", "max_target_len": 16} if task == "seq2seq" else {}
        return project.configure(
            model={"name": str(saved(name))}, task={"kind": task, **prompt}, training={"epochs": None, "max_steps": 3}
        )

    return configure


def transformers_loss(reference, task, learner, samples):
    """Returns the summed loss of the samples, with each sequence run alone and with no mask."""
    total, router_logits, num_labels = 0, [], 0
    for sample in samples:
        batch = to_device(learner.collate([sample], SequenceCollator(packed=False, pad_id=0)), "cpu")
        ids = batch["input_ids"]
        if task == "ner":
            logits = reference(ids).logits[0, batch["word_positions"]]
            total += learner.entity_head.forward(logits, batch, None).loss
        elif task == "classification":
            types = (
                {"token_type_ids": batch["token_type_ids"]}
                if getattr(reference.config, "type_vocab_size", 0) > 1
                else {}
            )
            total += functional.cross_entropy(reference(ids, **types).logits, batch["labels"])
        elif task == "seq2seq":
            total += reference(ids, labels=batch["labels"][None]).loss * len(batch["labels"])
        else:
            for inputs, labels in split_segments(sample):
                outputs = reference(input_ids=torch.tensor(inputs.astype(int))[None], output_router_logits=True)
                logits = outputs.logits[0, : len(labels)]
                total += functional.cross_entropy(logits, torch.tensor(labels.astype(int)), reduction="sum")
                router_logits.append(outputs.get("router_logits"))
                num_labels += len(labels)
    if reference.config.model_type in ("mixtral", "qwen3_moe", "gpt_oss"):
        balance = sys.modules[type(reference).__module__].load_balancing_loss_func
        layers, config = tuple(map(torch.cat, zip(*router_logits, strict=True))), reference.config
        total += config.router_aux_loss_coef * num_labels * balance(layers, 4, config.num_experts_per_tok)
    return total


@pytest.mark.parametrize(("name", "task"), TABLE)
def test_the_weights_loss_and_gradients_are_those_of_transformers(use, saved, monkeypatch, name, task):
    monkeypatch.setattr(blockwise, "QUERY_BLOCK_SIZE", 16)
    project = use(name, task).configure(batching={"cutoff_len": 64}).prepare()
    store, spec = project.store, project.store.spec
    packed = spec.resolve_batching(project.snapshot().config.runs["tagger"].batching).packed
    assert packed == FAMILIES[name].packs
    assert spec.hf_config["model_type"] in TESTED_TYPES
    assert spec.head.inherited == (not spec.head.labels), "a language model keeps its head"

    head = {"id2label": dict(enumerate(spec.head.labels))} if spec.head.labels else {}
    reference, info = AUTO_CLASSES[task].from_pretrained(
        saved(name), attn_implementation="eager", output_loading_info=True, **head
    )
    ours, theirs = ModelLoader(store.weights_dir).load(AUTO_CLASSES[task], **head).state_dict(), reference.state_dict()
    assert ours.keys() == theirs.keys()
    assert all("pooler" in key or "classifier" in key for key in info["missing_keys"])
    assert all(torch.equal(ours[key], theirs[key]) for key in ours.keys() - info["missing_keys"])

    model, learner = build_model(store, packed).eval(), spec.task.learner(spec.head)
    model.training = True  # for the router loss; dropout stays off in the layers
    reference.load_state_dict(model.net.state_dict())
    samples = list(store.train_readers[0])[:7]
    assert max(len(sample.fields["input_ids"]) for sample in samples) > max(2 * WINDOW, blockwise.QUERY_BLOCK_SIZE)
    loss = model(to_device(learner.collate(samples, SequenceCollator(packed, spec.tokenizer.pad_id)), "cpu")).loss
    expected = transformers_loss(reference, task, learner, samples)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    (loss + expected).backward()
    gradients = [
        {key: p.grad for key, p in net.named_parameters() if p.grad is not None} for net in (model.net, reference)
    ]
    largest = max(float(gradient.abs().max()) for gradient in gradients[1].values())
    torch.testing.assert_close(*gradients, atol=1e-5 * largest, rtol=1e-3)


IN_CI = [("DeBERTa-v3", "ner"), ("ModernBERT", "classification")]
IN_CI += [(name, "causal_lm") for name in ("Llama-4", "Qwen3.5", "Gemma-3-4B", "gpt-oss")]


@pytest.mark.parametrize(("name", "task"), covering(TABLE, *IN_CI))
def test_a_family_trains_resumes_exports_and_predicts_from_its_name_alone(use, caplog, name, task):
    project = use(name, task).prepare()
    project.execute("analyze", run="tagger")
    notes = [record.levelname for record in caplog.records if "cannot pack" in record.getMessage()]
    assert set(notes) == (set() if FAMILIES[name].packs else {"INFO"})

    one_step(project).train()
    assert project.outcomes() == ["stopped", "finished"]
    assert np.isfinite([step["loss"] for step in project.steps()]).sum() == 3
    strategies = {stretch["batching"]["strategy"] for stretch in project.provenance()["stretches"]}
    assert strategies == {"packed" if FAMILIES[name].packs else "padded"}
    exported, info = AUTO_CLASSES[task].from_pretrained(project.files.model, output_loading_info=True)
    assert not any(info.values()), info
    start = build_model(project.store, packed=False).net.get_input_embeddings().weight
    assert 0 < (exported.get_input_embeddings().weight - start).abs().max() < 0.02
    assert project.evaluate()["news"]["test"]
    (answer,) = TextPredictor(project.files.model, device="cpu", max_new_tokens=2 * WINDOW)([sentences()[0]])
    assert answer.keys() & {"entities", "label", "output"}


@pytest.mark.parametrize("name", covering(["Gemma-3-4B", "Llama-4", "Qwen3.5"], "Gemma-3-4B"))
def test_a_composite_model_is_read_through_its_text_config(use, saved, name):
    (answer,) = TextPredictor(saved(name), device="cpu", max_new_tokens=2)(["Hello"])
    assert "output" in answer

    project = use(name, "sft").configure(model={"overrides": {"max_position_embeddings": 100}})
    with pytest.raises(ShardlineError, match=r"is 128, but .* has 100 positions"):
        project.prepare()
    with pytest.raises(ShardlineError, match="Put the text model's keys directly in `overrides`"):
        project.configure(model={"overrides": {"text_config": {}}}).prepare()

    project.config["runs"]["tagger"]["model"]["overrides"] = {"attention_dropout": 0.25}
    project.configure(training={"lora": {"rank": 2}}).prepare().train()
    config = json.loads((project.files.model / "config.json").read_text())
    assert config.get("text_config", config)["attention_dropout"] == 0.25
    adapter = load_file(project.files.model / "adapter/adapter_model.safetensors")
    assert {"vision" in key for key in adapter} == {False}
    assert project.evaluate()["news"]["test"]["loss"] > 0


def test_debertas_sentencepiece_model_gives_each_word_its_own_pieces(use, saved):
    pieces = sentencepiece.SentencePieceProcessor(str(saved("DeBERTa-v3") / "spm.model"))
    samples = list(use("DeBERTa-v3", "ner").prepare().store.train_readers[0])
    for sample, sentence in zip(samples[:20], sentences(), strict=False):
        words = [pieces.encode(word) for word in sentence.split()]
        assert sample.fields["input_ids"].tolist() == [pieces.bos_id(), *chain(*words), pieces.eos_id()]
        assert sample.fields[WORD_STARTS].tolist() == list(accumulate(map(len, words[:-1]), initial=1))
