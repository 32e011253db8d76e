"""Tests `data.apply_to`, calibrated confidences and the word rule, on a tagger that has learned easy sentences."""

import contextlib
import json
from unittest import mock

import datasets
import pandas as pd
import pytest

from tests.support.language import jsonl, use_task
from tests.support.project import easy_text
from workflow_lib.config.problems import ConfigError
from workflow_lib.core.errors import ShardlineError
from workflow_lib.inference import answer_files
from workflow_lib.inference.text_predictor import TextPredictor
from workflow_lib.stages.jobs import iter_run_jobs


def make_rows(start, count):
    return [{"id": f"doc-{n}", "text": f"{'abc'[n % 3]} met x q {n}"} for n in range(start, start + count)]


def add_corpus(project):
    project.write("web/a.jsonl", jsonl(make_rows(0, 25)))
    web = {"format": "jsonl", "splits": {"all": "web"}, "parts": 2, "shard_samples": 10}
    return project.configure({"datasets": {"web": web}}, data={"apply_to": "web"})


def apply(project):
    """Returns the table, and how many texts the model was given."""
    snapshot = project.convert().validate().snapshot()
    with mock.patch.object(TextPredictor, "_answer", autospec=True, side_effect=TextPredictor._answer) as answer:
        for stage, wildcards in iter_run_jobs(snapshot, "tagger"):
            if stage.startswith("apply"):
                project.execute(stage, snapshot, **wildcards)
    return pd.read_parquet(project.files.applied("web")), sum(len(call.args[1]) for call in answer.call_args_list)


def predict(shardline, project, *arguments):
    result = shardline("predict", project.files.model, "--json", *arguments)
    return list(map(json.loads, result.out.splitlines())), result.err


@pytest.fixture
def tagger(project):
    project.with_easy_data().write("data/validation.tsv", easy_text(30, start=500))
    add_corpus(project).prepare().train().evaluate()
    return project


def test_every_record_gets_the_answer_of_predict_with_its_origin(tagger, shardline, tmp_path):
    table, _ = apply(tagger)
    assert table[["id", "text"]].to_dict("records") == make_rows(0, 25)
    assert (list(table.line), set(table.file)) == (list(range(1, 26)), {"web/a.jsonl"})
    assert set(table.model) == {tagger.store.identity}
    opened = datasets.load_dataset(str(tagger.files.applied("web")), cache_dir=tmp_path / "cache")["train"]
    answers, _ = predict(shardline, tagger, *table.text)
    for stored, answer in zip(opened["entities"], answers, strict=True):
        assert stored == [pytest.approx(entity, abs=0.01) for entity in answer["entities"]] != []


def test_only_what_is_new_or_unfinished_is_answered(tagger):
    write, calls = answer_files.write_answers, iter(range(9))

    def write_once(*arguments):
        if next(calls):
            raise KeyboardInterrupt
        write(*arguments)

    with mock.patch.object(answer_files, "write_answers", write_once), pytest.raises(KeyboardInterrupt):
        apply(tagger)
    assert apply(tagger)[1] == 15
    tagger.write("web/0.jsonl", jsonl(make_rows(100, 12)))
    table, count = apply(tagger)
    assert (list(table.id), count) == ([row["id"] for row in make_rows(100, 12) + make_rows(0, 25)], 12)

    tagger.write("data/validation.tsv", easy_text(30, start=500).replace("B-ORG", "O", 20))
    tagger.prepare().evaluate()
    recalibrated, count = apply(tagger)
    (before, *_), (after, *_) = table.entities[0], recalibrated.entities[0]
    assert (count, after["raw_confidence"]) == (0, before["raw_confidence"])
    assert after["confidence"] != before["confidence"]

    (tagger.root / "web/a.jsonl").unlink()
    assert len(apply(tagger)[0]) == 12
    assert sum(len(pd.read_parquet(path)) for path in tagger.files.applied_dir.rglob(".parts/*/*/*.parquet")) == 12


@pytest.mark.parametrize(
    ("format", "content"), [("conll", "a\nmet\n1.5-2\n"), ("jsonl", '{"tokens": ["a", "met", "1.5-2"]}')]
)
def test_words_need_no_tags(tagger, format, content):
    tagger.write("words", content)
    tagger.configure({"datasets": {"web": {"format": format, "splits": {"all": "words"}, "unlabelled": True}}})
    assert list(apply(tagger)[0].text) == ["a met 1.5-2"]
    with pytest.raises(ConfigError, match="can only be listed under `apply_to`"):
        tagger.configure(data={"evaluate_on": "web"}).snapshot()


def test_gc_frees_the_answers_to_a_dataset_that_is_no_longer_listed(tagger, shardline):
    apply(tagger)
    with contextlib.chdir(tagger.root):
        assert "applied" not in shardline("gc", "--json").out
        tagger.configure(data={"apply_to": []})
        assert shardline("gc", "--delete").status == 0
    assert not list(tagger.files.applied_dir.rglob("*.parquet"))


def test_removing_a_text_reaches_the_answers(tagger, shardline):
    tagger.write("web/a.jsonl", jsonl([{"text": "a met Zebulon Quill"}]))
    apply(tagger)
    with contextlib.chdir(tagger.root):
        assert "applied/web/all-000000.parquet" in shardline("gc", "--containing", "Zebulon Quill", "--json").out


@pytest.mark.parametrize(("task", "column"), [("classification", "label"), ("causal_lm", "output"), ("sft", "output")])
def test_other_tasks_have_their_own_columns(project, language_models, task, column):
    add_corpus(use_task(project, task, language_models)).write("web/a.jsonl", jsonl(make_rows(0, 2)))
    project.configure(training={"max_steps": 1}).prepare().train().evaluate()
    if task == "classification":
        with pytest.raises(ShardlineError, match="classifies pairs"):
            apply(project)
        project.write("web/a.jsonl", jsonl(row | {"text_pair": "b"} for row in make_rows(0, 2)))
        project.configure({"datasets": {"web": {"unlabelled": True}}})
    elif task == "sft":  # the second prompt is longer than the model's positions
        asked = ({"messages": [{"role": "user", "content": text}]} for text in ("Hi", "Hi there " * 400))
        project.configure({"datasets": {"web": {"unlabelled": True}}}).write("web/a.jsonl", jsonl(asked))
        assert apply(project)[0].output[1] == ""
        assert "left unanswered" in project.files.applied_manifest("web").read_text()
    assert [type(value) for value in apply(project)[0][column]] == [str, str]


def test_an_unknown_dataset_and_int8_on_a_gpu_are_config_errors(project):
    with pytest.raises(ConfigError, match="there is no dataset 'new'"):
        project.configure(data={"apply_to": ["new"]}).snapshot()
    with pytest.raises(ConfigError, match="CPUs only"):
        project.configure(
            data={"apply_to": []}, inference={"precision": "int8"}, parallel={"device": "auto"}
        ).snapshot()


def test_int8_is_scored_as_such_without_a_new_training(tagger):
    identity, scores = tagger.store.identity, tagger.evaluate()["news"]["test"]["lenient"]
    fp32 = tagger.files.predictions("news", "test").read_text()
    tagger.configure(inference={"precision": "int8"}).prepare_for_snakemake()
    assert (tagger.evaluate()["news"]["test"]["lenient"], tagger.store.identity) == (scores, identity)
    assert tagger.files.predictions("news", "test").read_text() != fp32
    tagger.execute("report", run="tagger")
    assert "predicted in int8" in (page := tagger.files.report.read_text())
    assert "--min-confidence" in page


def test_a_least_confidence_drops_entities_and_says_what_it_buys(tagger, shardline):
    ((answer,), _), text = predict(shardline, tagger, "a met x q 7"), "a met x q 7"
    highest = max(entity["confidence"] for entity in answer["entities"])
    (kept,), said = predict(shardline, tagger, text, "--min-confidence", highest)
    assert kept["entities"] == [entity for entity in answer["entities"] if entity["confidence"] == highest]
    assert "On news/validation" in said
    assert shardline("export", tagger.files.model, "--out", out := tagger.root / "out").status == 0
    assert list(TextPredictor(out)(text)) == [answer]
    tagger.files.calibration.unlink()
    assert "not calibrated" in predict(shardline, tagger, text, "--min-confidence", 0.5)[1]


def test_new_text_is_split_into_the_words_of_the_training_data(project, make_project):
    project.with_easy_data().write("data/train.tsv", easy_text(73).replace("q\t", "@q\t"))
    project.prepare().train()
    for folder in (project.files.model, project.store.checkpoint_dir(project.store.spec.steps)):
        (answer,) = TextPredictor(folder)("a met x @q 7")
        assert answer["entities"][-1]["text"] == "@q"

    # A run that only applies the model needs no labelled data.
    other = add_corpus(make_project("other", model={"name": str(project.files.model)}))
    other.config["runs"]["tagger"] |= {"data": {"apply_to": "web"}, "training": {"max_steps": 0}}
    other.configure().write("web/a.jsonl", jsonl([{"text": "a met x @q 7"}]))
    assert apply(other.run_all())[0].entities[0][-1]["text"] == "@q"


def test_a_file_gives_each_sentence_its_context_as_a_held_out_split_does(project, shardline):
    project.with_easy_data().configure(task={"context": 8}).prepare().train().evaluate()
    rows = map(json.loads, project.files.predictions("news", "test").read_text().splitlines())
    with mock.patch("workflow_lib.inference.text_predictor.TEXTS_PER_CHUNK", 3):
        answers, _ = predict(shardline, project, "--file", project.root / "data/test.tsv")
    found = [entity["raw_confidence"] for answer in answers for entity in answer["entities"]]
    assert found == pytest.approx([span["confidence"] for row in rows for span in row["spans"]], abs=2e-4)
    assert found


@pytest.mark.slow
def test_the_workflow_applies_the_model_and_then_only_to_a_new_file(project):
    add_corpus(project).configure(training={"epochs": 1}).prepare_for_snakemake().train()
    assert "applied/web" in project.snakemake()
    assert not project.would_run()
    project.write("web/b.jsonl", jsonl(make_rows(25, 3)))
    assert not {"train tagger", "score tagger"} & project.would_run()
    project.snakemake()
    assert list(pd.read_parquet(project.files.applied("web")).id) == [row["id"] for row in make_rows(0, 28)]
