"""Leaks, mismatched labels and a model that predicts nothing are reported wherever a score is shown."""

import json
import shutil

import pytest
from huggingface_hub import ModelCard

from tests.support.language import use_rows
from tests.support.project import sample_text
from workflow_lib.core.errors import ShardlineError

LEARNS = {"epochs": 50, "head_learning_rate": 3e-2}
CLEAN = sample_text("test", 8)


@pytest.fixture
def leaky(project, monkeypatch):
    monkeypatch.chdir(project.root)
    project.write("data/train.tsv", sample_text("train", 24))
    project.write("data/test.tsv", sample_text("train", 11) + CLEAN)
    return project


def write_reports(project):
    """Writes the run's report and the comparison, and returns the project."""
    for stage in ("analyze", "report"):
        project.execute(stage, run="tagger")
    project.execute("compare")
    return project


def test_by_default_held_out_records_are_not_trained_on(leaky):
    scores = leaky.prepare().train().evaluate()["news"]["test"]
    assert len(leaky.store.plan.lengths) == 24 - 11
    assert (scores["leaked"], "without_leaks" in scores) == (0, False)


def test_splits_that_are_the_same_are_an_error_that_names_the_setting(leaky):
    leaky.write("data/test.tsv", sample_text("train", 24))
    with pytest.raises(ShardlineError, match=r"Every training record is also held out.*set `leaks: warn`"):
        leaky.prepare()


@pytest.mark.parametrize("through", ["warn", "evaluate_on"])
def test_where_leaks_remain_every_score_is_also_shown_without_them(leaky, shardline, through):
    dataset = "news" if through == "warn" else "other"
    if through == "warn":
        leaky.configure({"datasets": {"news": {"leaks": "warn"}}})
    else:
        other = {"format": "conll", "splits": {"test": leaky.config["datasets"]["news"]["splits"].pop("test")}}
        leaky.configure({"datasets": {"other": other}}, data={"evaluate_on": ["other"]})
    scores = leaky.configure(training=LEARNS).prepare().train().evaluate()[dataset]["test"]
    assert scores["leaked"] == 11

    lines = leaky.files.predictions(dataset, "test").read_text().splitlines(keepends=True)
    clean_only = shardline(
        "score", leaky.write("clean.tsv", CLEAN), leaky.write("rest.jsonl", "".join(lines[11:])), "--json"
    )
    assert scores["without_leaks"] == clean_only.json
    inflated, honest = scores["lenient"]["f1"], clean_only.json["lenient"]["f1"]
    assert inflated > honest + 0.05

    write_reports(leaky)
    shardline("audit", "tagger", "--card", "card.md")
    places = {
        "report": leaky.files.report.read_text(),
        "comparison": leaky.layout.report.read_text(),
        "card": (leaky.root / "card.md").read_text(),
        "diff": shardline("diff", "tagger", "tagger").out,
        "terminal": leaky.summary(),
    }
    for place, text in places.items():
        expected = (f"{100 * inflated:.2f}", f"{100 * honest:.2f}", "without leaks", "11 of its 19 records")
        assert [part for part in expected if part not in " ".join(text.split())] == [], place
    cells = f"${100 * inflated:.2f}$ (11 leaked) & ${100 * honest:.2f}$"
    assert cells in leaky.layout.comparison_table("tex").read_text()
    assert f"{dataset}/test without leaks F1 mean" in leaky.layout.comparison_table("csv").read_text()
    on_card = {(r.dataset_split, r.metric_type): r.metric_value for r in ModelCard.load("card.md").data.eval_results}
    assert (on_card["test", "f1"], on_card["test", "f1_without_leaks"]) == (inflated, honest)


def test_what_the_base_run_trained_on_counts_as_leaked(leaky):
    leaky.write("data/more.tsv", sample_text("train", 8, start=100))
    first = {"format": "conll", "splits": {"train": "data/train.tsv"}}
    base = leaky.config["runs"]["tagger"] | {"data": {"datasets": ["first"]}}
    leaky.configure(
        {"datasets": {"first": first, "news": {"splits": {"train": "data/more.tsv"}}}, "runs": {"base": base}}
    )
    leaky.configure(model={"name": "base"}).prepare("base").train(run="base").prepare("tagger").train()
    assert leaky.evaluate()["news"]["test"]["leaked"] == 11


def test_types_with_no_name_in_common_are_an_error_that_names_both_sets(project, shardline):
    renamed = sample_text("test", 14).replace("-PER", "-person").replace("-LOC", "-location").replace("-ORG", "-group")
    gold = project.write("data/other.tsv", renamed)
    other = {"format": "conll", "splits": {"test": "data/other.tsv"}}
    project.configure({"datasets": {"other": other}}, data={"evaluate_on": ["other"]}).prepare().train()
    both = r"\(group, location, person\) have none in common with .*\(LOC, ORG, PER\)"
    with pytest.raises(ShardlineError, match=rf"scored on other/test.*{both}"):
        project.evaluate()
    with pytest.raises(ShardlineError, match=rf"other/test {both}"):
        project.execute("analyze", run="tagger")
    result = shardline("score", gold, project.root / "data/test.tsv")
    assert result.status == 1
    assert "(group, location, person)" in result.err
    assert "(LOC, ORG, PER)" in result.err


def test_a_model_that_predicts_no_entity_says_so(project, shardline, caplog):
    project.configure(task={"decode_type": "span"}, training={"epochs": None, "max_steps": 1, "learning_rate": 1e-9})
    assert project.prepare().train().evaluate()["news"]["test"]["lenient"]["f1"] == 0
    predictions = project.files.predictions("news", "test")
    assert not any(json.loads(line)["spans"] for line in predictions.read_text().splitlines())
    scored = shardline("score", project.root / "data/test.tsv", predictions).err
    for text in (caplog.text, write_reports(project).files.report.read_text(), project.summary(), scored):
        assert "No entity at all was predicted" in text


def test_a_boundary_that_only_the_gold_gives_earns_no_score(project):
    rows = [
        {"text": "we met in Oslo", "label": [[10, 14, "LOC"]]},
        {"text": "an Osloman came", "label": [[3, 7, "LOC"]]},
    ]
    use_rows(project, {"train": rows, "test": rows}, leaks="warn").configure(training=LEARNS)
    assert project.prepare().train().evaluate()["news"]["test"]["lenient"]["recall"] == 0.5
    last = json.loads(project.files.predictions("news", "test").read_text().splitlines()[1])
    assert [span["text"] for span in last["spans"]] == ["Osloman"]


def test_what_a_base_folder_was_trained_on_counts_or_is_said_not_to(leaky):
    shutil.copytree(leaky.with_leaks().prepare().train().files.model, "base")
    leaky.write("data/more.tsv", sample_text("train", 8, start=100))
    later = {"format": "conll", "splits": {"train": "data/more.tsv", "test": "data/test.tsv"}}
    leaky.configure({"datasets": {"later": later}}, model={"name": "base"}, data={"datasets": ["later"]})
    assert leaky.prepare().train().evaluate()["later"]["test"]["leaked"] == 11
    shutil.rmtree(leaky.layout.dataset_dir("news"))
    leaky.evaluate()
    assert "leaks from news of " in leaky.store.scores_path("tagger").read_text()
