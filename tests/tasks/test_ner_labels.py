"""Tests renamed types, partial labels and document context in the NER task."""

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
import transformers

from tests.support.project import NO_DROPOUT, SENTENCES, easy_text, sample_text
from tests.tasks.test_ner import METADATA
from workflow_lib.api import TextPredictor
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.core.tagged_text import Span, TaggedText
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.tokenizer import load_fast_tokenizer
from workflow_lib.shards.tars import read_split
from workflow_lib.tasks.encoder import EncoderSetup
from workflow_lib.tasks.ner import NerSettings
from workflow_lib.tasks.ner.encode import NerEncoder, SampleWords
from workflow_lib.tasks.ner.head_config import NerHeadConfig, build_new_head
from workflow_lib.tasks.ner.heads import NER_HEADS
from workflow_lib.tasks.ner.heads.losses import multiclass_loss, partial_label_loss
from workflow_lib.training.optimizer import build_param_groups
from workflow_lib.training.peek import decode_step_samples
from workflow_lib.training.settings import TrainingSettings

HEADS = ("linear", "crf", "span", "biaffine")


def read_texts(project, split="train", dataset="news"):
    return [record.content for record in read_split(project.layout.shards_dir(dataset, split))]


def predicted_types(project, dataset="news"):
    lines = project.files.predictions(dataset, "test").read_text().splitlines()
    return {span["label"] for line in lines for span in json.loads(line)["spans"]}


def test_a_datasets_label_map_renames_drops_and_hides_types(project, caplog):
    project.write("data/train.tsv", "Ana\tB-PER\nof\t?\nOslo\tB-LOC\nAB\tB-ORG\nco\tI-ORG\n")
    label_map = {"PER": "person", "LOC": None, "ORG": "?", "PRE": "x"}
    dataset = {"format": "conll", "splits": {"train": "data/train.tsv"}, "label_map": label_map}
    project.configure({"datasets": {"mapped": dataset}})
    project.config["datasets"].pop("news"), project.config["runs"]["tagger"]["data"].update(datasets=["mapped"])
    (text,) = read_texts(project.configure().convert().validate(), dataset="mapped")
    assert (text.spans, text.unknown) == ([Span("person", 0, 1)], [Span("?", 1, 2), Span("?", 3, 5)])
    assert caplog.text.count("no entity has the type") == caplog.text.count("no entity has the type 'PRE'") == 1


@pytest.mark.parametrize(("label_map", "message"), [({"B-PER": "x"}, "Name the type alone"), ({"PER": "O"}, "null")])
def test_a_label_map_of_tags_is_refused(project, label_map, message):
    with pytest.raises(ShardlineError, match=message):
        project.configure({"datasets": {"news": {"label_map": label_map}}}).snapshot()


def test_a_tasks_label_map_scores_a_trained_model_on_other_names_without_training(project):
    project.with_easy_data().prepare().train()
    before = project.evaluate()["news"]["test"]["lenient"]["by_type"]
    splits = {"test": "data/test.tsv"}
    label_map = {"PER": "person", "LOC": "place", "ORG": None}
    zero_shot = {"model": {"name": "tagger"}, "training": {"max_steps": 0}, "data": {"datasets": ["other"]}}
    zero_shot |= {"task": {"kind": "ner", "label_map": label_map}, "batching": {"cutoff_len": 128}}
    other = {"format": "conll", "splits": splits, "label_map": label_map}
    project.configure({"datasets": {"other": other}, "runs": {"zero": zero_shot}}).prepare("zero").train(run="zero")
    after = project.evaluate("zero")["other"]["test"]["lenient"]["by_type"]
    assert (after["person"], after["place"], "ORG" in after) == (before["PER"], before["LOC"], False)
    assert after["person"]["f1"] + after["place"]["f1"] > 0
    with pytest.raises(ShardlineError, match=r"names 'PRE', which is no type of the model\. Did you mean 'PER'"):
        project.configure(task={"label_map": {"PRE": "person"}}).evaluate()


def compute_loss(decode_type, outputs, spans, unknown=(), split_types=("A", "B")):
    settings = NerSettings(kind="ner", decode_type=decode_type)
    config = NerHeadConfig(decode_type=decode_type, types=["A", "B"], widest=2, has_missing_types=True)
    names = build_new_head(config, settings).labels
    torch.manual_seed(0)
    head = NER_HEADS[decode_type](settings, names, config)
    if module := head.build_module():
        torch.nn.init.normal_(next(module.parameters()), std=0.1)
    batch = head.collate_targets([SampleWords(np.arange(4), 4, 0, 0, spans, unknown, split_types)])
    batch = {key: torch.as_tensor(value) if isinstance(value, np.ndarray) else value for key, value in batch.items()}
    return head.forward(outputs[:, : len(names)], batch, module).loss


@pytest.mark.parametrize("decode_type", HEADS)
def test_the_likelihood_sums_over_all_that_the_unknown_word_may_be(decode_type):
    outputs, known = torch.randn(4, 256, generator=torch.Generator().manual_seed(1)), [Span("A", 0, 1)]
    partial = compute_loss(decode_type, outputs, known, [Span("?", 3, 4)])
    choices = [[], [Span("A", 3, 4)], [Span("B", 3, 4)]]
    choices += [choices[1] + choices[2]] if decode_type == "biaffine" else []
    summed = -torch.stack([-compute_loss(decode_type, outputs, known + more) for more in choices]).logsumexp(0)
    if decode_type in ("crf", "biaffine"):
        assert partial.item() == pytest.approx(summed.item(), rel=1e-4)
    else:  # these heads decide on each word alone, so the unknown word's outputs get no gradient
        compute_loss(decode_type, outputs.requires_grad_(), known, [Span("?", 3, 4)]).backward()
        assert outputs.grad.abs().sum(1).bool().tolist() == [True, True, True, False]


@pytest.mark.parametrize("decode_type", HEADS)
def test_a_type_that_the_dataset_does_not_annotate_costs_less_than_o(decode_type):
    outputs, known = torch.randn(4, 256, generator=torch.Generator().manual_seed(1)), [Span("A", 0, 1)]
    full, partial = (compute_loss(decode_type, outputs, known, split_types=types) for types in ("AB", "A"))
    assert 0 < partial < full == compute_loss(decode_type, outputs, known, split_types=())


@pytest.mark.parametrize("loss_type", ["ce", "focal", "lsr"])
def test_one_allowed_tag_gives_the_usual_loss(loss_type):
    logits, tags = torch.randn(6, 5), torch.tensor([0, 1, 4, 2, 2, 0])
    allowed = torch.nn.functional.one_hot(tags, 5).bool()
    torch.testing.assert_close(partial_label_loss(logits, allowed, loss_type), multiclass_loss(logits, tags, loss_type))


def test_a_mixture_neither_trains_nor_scores_a_dataset_on_the_types_that_it_lacks(project):
    for split, count in SENTENCES.items():
        project.write(f"people/{split}.tsv", easy_text(count, start=1000 + 10 * count * count))
    splits = {split: f"people/{split}.tsv" for split in SENTENCES}
    people = {"format": "conll", "splits": splits, "label_map": {"LOC": None, "ORG": None}}
    blocks = {"data": {"datasets": ["news", "people"]}, "validation": {}}
    project.with_easy_data().configure({"datasets": {"people": people}}, **blocks).prepare().train().evaluate()
    assert predicted_types(project, "people") == {"PER"} < predicted_types(project)
    identity = project.store.identity
    assert project.configure(task={"missing_types": "outside"}).prepare().store.identity != identity
    assert "has_missing_types" not in project.store.spec.head.details


def test_a_prediction_on_unknown_words_is_not_scored(project):
    project.with_easy_data()
    project.write("data/test.tsv", easy_text(14, start=200).replace("B-PER", "?"))
    scores = project.prepare().train().evaluate()["news"]["test"]["lenient"]
    assert predicted_types(project) == {"PER", "LOC", "ORG"}
    assert (scores["precision"], list(scores["by_type"])) == (1, ["LOC", "ORG"])


@pytest.mark.parametrize(("limit", "cutoff_len"), list(product((2, 50), (8, 64))))
def test_context_comes_from_the_same_document_and_fits(tiny_bert, limit, cutoff_len):
    tokenizer = load_fast_tokenizer(tiny_bert)
    sentences = [("a b c", "1"), ("d e", "1"), ("f g h i", "1"), ("j k", "2"), ("l", None), ("m", None)]
    records = [Record(n, 0, n, TaggedText(text.split(), [], []), doc) for n, (text, doc) in enumerate(sentences)]
    encoder = NerEncoder(EncoderSetup(tokenizer, METADATA, cutoff_len), 0.125, limit)
    samples = [sample for (sample,) in encoder.encode(records)]
    for sample, record in zip(samples, records, strict=True):
        assert [tokenizer.id_to_token(sample["input_ids"][at]) for at in sample["word_starts"]] == record.content.words
    fed = [tokenizer.decode(sample["input_ids"]).replace(" ", "") for sample in samples]
    expected = {2: ["abcde", "bcdefg", "defghi"], 50: ["abcdef", "bcdefg", "defghi"]}[limit]
    assert fed == (["abcdefghi"] * 3 if (limit, cutoff_len) == (50, 64) else expected) + ["jk", "l", "m"]
    assert encoder.issue_counts == {"records in no document, which get no `context`": 2}


def test_a_sentence_in_its_neighbours_context_is_no_repeat(project, caplog):
    sentences = [np.random.default_rng(n).choice(list("abcdefgh"), 20) for n in range(30)]
    text = "".join("".join(f"{word}\tB-PER\n" for word in words) + "\n" for words in [*sentences, sentences[3]])
    project.config["datasets"]["news"]["splits"] = {"train": "data/train.tsv"}
    project.write("data/train.tsv", f"-DOCSTART-\tO\n\n{text}")
    project.configure(task={"context": 40}, batching={"cutoff_len": 64}).prepare().execute("analyze", run="tagger")
    assert "3% of the samples repeat earlier training samples, first data/train.tsv:633" in caplog.text


@pytest.mark.parametrize("decode_type", HEADS)
def test_every_head_trains_packed_as_padded_with_context_and_unknown_words(make_project, decode_type):
    losses = []
    for strategy in ("packed", "padded"):
        task, batching = {"decode_type": decode_type, "context": 12}, {"strategy": strategy}
        project = make_project(strategy, **NO_DROPOUT, task=task, batching=batching, training={"epochs": 1})
        for split, count in SENTENCES.items():
            text = sample_text(split, count).replace("B-ORG", "?").replace("I-ORG", "?")
            project.write(f"data/{split}.tsv", f"-DOCSTART-\tO\n\n{text}")
        metrics = project.prepare().train().evaluate()["news"]["test"]["lenient"]
        assert metrics["support"] == sum(len(text.spans) for text in read_texts(project, "test"))
        losses.append([step["loss"] for step in project.steps()])
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)
    for _, _, (segments, trained) in decode_step_samples(project.store, 1):
        assert len(trained.split()) + 6 < len(segments[0][0].split())


@pytest.mark.parametrize("strategy", ["packed", "padded"])
@pytest.mark.parametrize("head", ["span", "biaffine"])
def test_ends_are_read_at_each_words_last_token(project, head, strategy):
    project.write("data/train.tsv", "-DOCSTART-\tO\n\nAna\tB-PER\nleft\tO\n\nto\tO\nOslo\tB-LOC\n")
    task = {"decode_type": head, "end_subword": "last", "context": 2}
    store = (
        project.configure({"datasets": {"news": {"labels": ["PER", "LOC", "ORG", "MISC"]}}}, task=task).prepare().store
    )
    rows = SequenceCollator(strategy == "packed", 0)
    batch = store.spec.task.learner(store.spec.head).collate(list(store.train_readers[0]), rows)
    ids, tokenizer = batch["input_ids"].ravel(), load_fast_tokenizer(store.tokenizer_dir)
    words = [tokenizer.encode(word, add_special_tokens=False).ids for word in ("Ana", "left", "to", "Oslo")]
    assert max(map(len, words)) > 1
    assert ids[batch["word_positions"]].tolist() == [word[0] for word in words]
    assert ids[batch["end_positions"]].tolist() == [word[-1] for word in words]


def test_word_dropout_masks_whole_words_in_training_alone(project):
    store = project.configure(task={"word_dropout": 0.25}).prepare().store
    learner, rows, mask = (
        store.spec.task.learner(store.spec.head),
        SequenceCollator(True, 0),
        store.spec.tokenizer.mask_id,
    )
    samples = list(store.train_readers[0])

    def collate(*key):
        noisy = [replace(sample, rng_key=(*key, n) if key else ()) for n, sample in enumerate(samples)]
        return learner.collate(noisy, rows)

    plain, noisy = collate(), collate(0, 1)
    ids, is_masked = plain["input_ids"][0], noisy["input_ids"][0] == mask
    is_special = np.isin(
        ids, [token for token in store.spec.tokenizer.special_ids if token != store.spec.tokenizer.unknown_id]
    )
    assert mask not in ids
    assert not is_masked[is_special].any()
    assert (noisy["input_ids"][0] == ids)[~is_masked].all()
    assert is_masked[plain["word_positions"]].mean() == pytest.approx(0.25, abs=0.06)
    inner = np.setdiff1d(np.flatnonzero(~is_special), plain["word_positions"])
    assert (is_masked[inner] == is_masked[inner - 1]).all()
    assert (collate(0, 1)["input_ids"] == noisy["input_ids"]).all()
    assert (collate(0, 2)["input_ids"] != noisy["input_ids"]).any()


def test_the_recipe_learns_and_its_model_predicts_from_its_folder_alone(project):
    task = {"decode_type": "span", "end_subword": "last", "word_dropout": 0.05}
    task |= {"letter_case": True, "adversarial_epsilon": 0.01}
    project.with_easy_data().configure(task=task, training={"layer_decay": 0.8, "epochs": 8})
    assert project.prepare().train().evaluate()["news"]["test"]["lenient"]["f1"] == 1
    (project.files.model / "provenance.json").unlink()
    (answer,) = TextPredictor(project.files.model)("a met x q 777")
    assert [entity["label"] for entity in answer["entities"]] == ["PER", "LOC", "ORG"]


def test_each_layer_learns_at_a_fraction_of_the_next_ones_rate(tiny_bert):
    net = transformers.AutoModelForTokenClassification.from_pretrained(tiny_bert)
    groups = build_param_groups(net, TrainingSettings(learning_rate=1, head_learning_rate=3, layer_decay=0.5))
    factors = {weight: group["rate_factor"] for group in groups for weight in group["params"]}
    modules = [net.bert.embeddings, *net.bert.encoder.layer, net.classifier]
    assert [{factors[weight] for weight in module.parameters()} for module in modules] == [{0.25}, {0.5}, {1}, {3}]
