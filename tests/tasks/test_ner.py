"""Tests the NER task: its windows, its word tokenization, and training with the default head."""

import json
from itertools import accumulate, pairwise
from unittest.mock import ANY

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.models import save_tiny_model
from tests.support.project import sample_text
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.core.tagged_text import TaggedText
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.models.tokenizer import load_fast_tokenizer
from workflow_lib.tasks.encoder import EncoderSetup
from workflow_lib.tasks.ner.encode import NerEncoder, plan_windows

METADATA = TokenizerMetadata(name="", commit=None, files={}, vocabulary=999, pad_id=0, unknown_id=1, max_length=None)


def encode(tokenizer, words, cutoff_len=64):
    """Returns the samples of one record, and the issues that the encoder counted."""
    encoder = NerEncoder(EncoderSetup(tokenizer, METADATA, cutoff_len), 0.125)
    return next(encoder.encode([Record(0, 0, 1, TaggedText(words, [], []))])), +encoder.issue_counts


@given(data=st.data(), max_tokens=st.integers(1, 30), context_ratio=st.floats(0, 0.4))
def test_windows_fit_and_make_every_word_a_target_once(data, max_tokens, context_ratio):
    offsets = [0, *accumulate(data.draw(st.lists(st.integers(1, max_tokens), min_size=1, max_size=60)))]
    windows = list(plan_windows(offsets, max_tokens, int(max_tokens * context_ratio)))
    assert [word for window in windows for word in window.target_words] == list(range(len(offsets) - 1))
    for inputs, targets in windows:
        assert inputs.start <= targets.start < targets.stop <= inputs.stop
        assert offsets[inputs.stop] - offsets[inputs.start] <= max_tokens
    assert (len(windows) == 1) == (offsets[-1] <= max_tokens)


@pytest.mark.parametrize("splitter", [pre_tokenizers.ByteLevel(add_prefix_space=False), pre_tokenizers.Metaspace()])
def test_words_get_the_tokens_that_they_have_in_running_text(splitter):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    tokenizer.train_from_iterator(["a cat in Oslo", "Oslo is in it"], trainers.BpeTrainer(show_progress=False))
    (sample,), _ = encode(tokenizer, ["in", "Oslo"])
    assert (sample["input_ids"], sample["word_starts"]) == (
        tokenizer.encode("in Oslo").ids,
        [0, len(tokenizer.encode("in"))],
    )


@pytest.mark.parametrize(
    "splitter",
    [
        pre_tokenizers.BertPreTokenizer(),
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        pre_tokenizers.Metaspace(),
        pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]),
    ],
    ids=["wordpiece", "byte-level", "llama", "sentencepiece"],
)
def test_each_chinese_character_is_labelled_on_its_own_token_with_no_space_added(splitter):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    tokenizer.train_from_iterator(["去黄山3号", "a in it"], trainers.BpeTrainer(show_progress=False))
    (sample,), _ = encode(tokenizer, list("山黄去3"))
    tokens = [tokenizer.id_to_token(token) for token in sample["input_ids"]]
    words = ["".join(tokens[start:end]) for start, end in pairwise([*sample["word_starts"], len(tokens)])]
    as_bytes = isinstance(splitter, pre_tokenizers.ByteLevel)
    assert [decoders.ByteLevel().decode([word]) if as_bytes else word for word in words] == list("山黄去3")


def test_odd_words_keep_their_place_and_are_counted(tiny_bert):
    tokenizer = load_fast_tokenizer(tiny_bert)
    samples, counts = encode(tokenizer, ["\u200b", "[SEP]", "q" * 50], cutoff_len=16)
    assert sum(sample["targets"][0] for sample in samples) == 3
    assert all(sample["input_ids"].count(tokenizer.token_to_id("[SEP]")) == 1 for sample in samples)
    assert counts == {
        "words with no token, given the unknown token": 1,
        "words cut to cutoff_len": 1,
        "records split into windows": 1,
    }


@pytest.mark.parametrize("head", ["linear", "crf", "span", "biaffine"])
def test_long_text_is_trained_predicted_and_scored_whole(project, head):
    project.with_leaks().configure(task={"decode_type": head})
    long = "".join("Oslo\tB-LOC\n" if number in (2, 290) else "the\tO\n" for number in range(300))
    project.write("data/test.tsv", long)
    project.write("data/train.tsv", sample_text("train", 20) + long)
    metrics = project.configure(batching={"cutoff_len": 64}).prepare().train().evaluate()
    (prediction,) = map(json.loads, project.files.predictions("news", "test").read_text().splitlines())
    words = sum(bool(line) for line in (project.root / "data/train.tsv").read_text().splitlines())
    assert (metrics["news"]["test"]["lenient"]["support"], len(prediction["words"])) == (2, 300)
    assert project.store.plan.targets.sum() == words


def test_a_tiny_model_learns_its_data_and_transformers_pipeline_agrees(project, shardline):
    project.with_leaks().write("data/train.tsv", text := sample_text("train", 16))
    project.write("data/validation.tsv", text)
    project.write("data/test.tsv", sample_text("train", 16, start=8))
    metrics = project.configure(training={"epochs": 60, "head_learning_rate": 3e-2}).prepare().train().evaluate()
    assert metrics["news"]["validation"]["strict"]["f1"] == 1

    predictions = project.files.predictions("news", "test")
    scored = shardline("score", project.root / "data/test.tsv", predictions.with_suffix(".conll"), "--json")
    assert scored.json | {"leaked": 8, "without_leaks": ANY} == metrics["news"]["test"]
    assert 0 < scored.json["lenient"]["f1"] < 1

    tagger = transformers.pipeline("token-classification", str(project.files.model), aggregation_strategy="first")
    rows = [json.loads(line) for line in project.files.predictions("news", "validation").read_text().splitlines()]
    for row in filter(lambda row: all(word.isalnum() or len(word) == 1 for word in row["words"]), rows):
        sentence = " ".join(row["words"])
        entities = [(entity["entity_group"], sentence[entity["start"] : entity["end"]]) for entity in tagger(sentence)]
        assert entities == [(span["label"], span["text"]) for span in row["spans"]]


def test_constrained_decoding_leaves_no_ill_formed_entity_and_does_not_retrain(project):
    def ill_formed():
        project.evaluate()
        return project.files.predictions("news", "test").read_text().count('"well_formed": false')

    project.configure(training={"learning_rate": 1e-6}).prepare().train()
    assert ill_formed() > 0
    assert project.configure(task={"constrained": True}).prepare().store.is_finished
    assert ill_formed() == 0


def test_max_steps_zero_scores_a_model_as_it_is(make_project):
    trained = make_project("trained", training={"epochs": 10, "learning_rate": 1e-2}).prepare().train()
    scored = make_project("scored", model={"name": str(trained.files.model)}, training={"epochs": None, "max_steps": 0})
    del scored.config["datasets"]["news"]["splits"]["train"]
    assert scored.configure().prepare().train().evaluate() == trained.evaluate()
    assert (scored.steps(), scored.provenance()["stretches"]) == ([], [])


def test_max_steps_zero_needs_a_trained_head(project):
    with pytest.raises(ShardlineError, match=r"runs.tagger: The model has no trained NER head"):
        project.configure(training={"epochs": None, "max_steps": 0}).prepare()


@pytest.mark.parametrize(("third", "inherited"), [("PER", True), ("DRUG", False)])
def test_a_head_is_kept_only_for_the_same_tags(project, tmp_path, third, inherited):
    tags = [*(f"{prefix}-{label}" for label in (third, "ORG", "LOC") for prefix in "IB"), "O"]
    base = save_tiny_model(
        tmp_path / "base", "bert", transformers.AutoModelForTokenClassification, id2label=dict(enumerate(tags))
    )
    project.configure(model={"name": str(base)}, training={"epochs": None, "max_steps": 1}).prepare().train()
    before = transformers.AutoModelForTokenClassification.from_pretrained(base).classifier.weight
    assert project.weights()["classifier.weight"].equal(before) == inherited  # the first step's rate is 0
    assert (project.provenance()["labels"] == tags) == inherited


def test_datasets_with_other_labels_mix(project):
    project.write("data/drugs.tsv", "take\tO\naspirin\tS-DRUG\n\nsee\tO\nDr\tO\nAna\tB-PER\nLee\tE-PER\n")
    project.configure({"datasets": {"drugs": {"format": "conll", "splits": {"train": "data/drugs.tsv"}}}})
    store = project.configure(data={"datasets": ["news", "drugs"]}).prepare().store
    learner, read = store.spec.task.learner(store.spec.head), store.open_sample_reader()
    labels = learner.collate([read(73), read(74)], SequenceCollator(packed=True, pad_id=0))["labels"]
    assert [store.spec.head.labels[label] for label in labels] == ["O", "B-DRUG", "O", "O", "B-PER", "I-PER"]
