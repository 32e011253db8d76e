"""Tests the parts of a study: cross-validation, label issues, baselines, learning curves and the tables."""

import csv
import json
from collections import Counter

import pytest

from tests.support.project import easy_text, sample_text
from workflow_lib.batching.folds import assign_folds
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.formatting import format_score, keep_cell_as_text
from workflow_lib.core.records import Record
from workflow_lib.core.tagged_text import Span, TaggedText
from workflow_lib.scoring.entities import EntityPrediction
from workflow_lib.scoring.entity_errors import analyze_entity_errors
from workflow_lib.scoring.label_issues import find_entity_issues
from workflow_lib.training.store import RunStore


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def tagged(index, text, *spans, **ids):
    return Record(index, 0, index + 1, TaggedText(text.split(), list(spans), []), **ids)


def test_folds_balance_types_and_keep_groups_copies_and_documents_together():
    labels = ["rare"] * 5 + ["common"] * 50 + [None] * 145
    texts = [f"text {n if n < 190 else n - 100}" for n in range(200)]
    records = [
        tagged(n, texts[n], *([Span(label, 0, 1)] if label else []), group=f"g{n // 2}" if n > 99 else None)
        for n, label in enumerate(labels)
    ]
    folds = assign_folds({"a": records}, 5, by_document=False)["a"]
    assert sorted(folds[n] for n in range(5)) == [1, 2, 3, 4, 5]
    assert set(Counter(folds[n] for n in range(5, 55)).values()) <= {9, 10, 11}
    assert set(Counter(folds.values()).values()) <= set(range(38, 43))
    assert all(folds[n] == folds[n + 1] for n in range(100, 200, 2))
    assert all(folds[n] == folds[n + 100] for n in range(90, 100))
    in_documents = [tagged(n, f"text {n}", document=str(n // 10)) for n in range(30)]
    assert list(Counter(assign_folds({"a": in_documents}, 3, by_document=True)["a"].values()).values()) == [10] * 3
    with pytest.raises(ShardlineError, match="fill only 3 of 4 folds"):
        assign_folds({"a": in_documents}, 4, by_document=True)


def test_each_record_is_predicted_by_the_one_run_that_never_saw_it(project):
    project.with_easy_data().write("data/train.tsv", easy_text(72) + easy_text(1, start=72).replace("B-LOC", "O"))
    identity = project.prepare().store.identity
    project.configure(data={"folds": 3}).run_all()
    assert project.store.identity == identity
    assert len(list((project.layout.root / "tokens").glob("*/*"))) == 1
    pooled = [json.loads(line) for line in project.files.predictions("news", "out_of_fold").read_text().splitlines()]
    predicted = []
    for fold in (1, 2, 3):
        run = f"tagger.fold-{fold}"
        store = RunStore.for_run(project.layout, run)
        samples = list(store.train_readers[0])
        seen = {f"data/train.tsv:{samples[index].origin.line}" for index in store.plan.order}
        rows = list(map(json.loads, project.layout.run(run).predictions("news", "train").read_text().splitlines()))
        assert seen.isdisjoint(row["source"] for row in rows)
        assert len(seen) + len(rows) == len(samples) == len(pooled)
        predicted += rows
    assert sorted(predicted, key=lambda row: int(row["source"].rpartition(":")[2])) == pooled
    metrics = json.loads(project.files.metrics.read_text())["news"]["out_of_fold"]
    scores = [run["scores"]["F1"] for run in metrics["folds"]["runs"]]
    assert min(scores) <= metrics["lenient"]["f1"] <= max(scores) > 0 == metrics["leaked"]
    assert format_score("F1", metrics["folds"]["sd"]["F1"]) in project.files.report.read_text()
    assert "over 3 folds" in (summary := project.summary())
    assert "fold-1" not in summary
    assert [row["variant"] for row in read_csv(project.layout.comparison_table("csv"))] == ["tagger"]
    issues = read_csv(project.files.label_issues)
    assert list(issues[0]) == ["file", "line", "text", "gold", "suggested", "score"]
    assert list(issues[0].values())[:5] == ["data/train.tsv", "433", "a met x q 72", "O", "LOC: x"]
    assert [row["score"] for row in issues] == sorted((row["score"] for row in issues), reverse=True)

    project.configure(data={"folds": None}).execute("score", run="tagger")
    assert not project.files.label_issues.exists()
    assert not project.files.predictions("news", "out_of_fold").exists()


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ({"data": {"folds": 1}}, "folds: should be greater than or equal to 2"),
        ({"data": {"folds": 2}, "task": {"kind": "masked_lm"}}, "does not work with `kind: masked_lm`"),
        ({"data": {"fold": 2}}, "must be one of `folds`"),
    ],
)
def test_folds_that_cannot_work_are_refused_once(project, blocks, message):
    with pytest.raises(ShardlineError, match=message) as raised:
        project.configure(**blocks).snapshot()
    assert str(raised.value).count(message) == 1


def test_the_folds_of_a_run_that_is_named_after_its_model_start_from_that_model(project):
    config = project.configure(model={"name": "tagger"}, data={"folds": 2}).snapshot().config
    assert config.base_run("tagger.fold-1") is None


def test_label_issues_rank_what_the_rest_of_the_corpus_contradicts_first():
    full, short = Span("D", 1, 3), Span("D", 2, 3)
    gold = [tagged(n, "has breast cancer", full) for n in range(4)]
    gold += [tagged(4, "has breast cancer", short), tagged(5, "a cold day"), tagged(6, "a cold night")]
    spans = [full, full, full, short, full, Span("D", 1, 2), None]
    pairs = [
        EntityPrediction(record, TaggedText([], [span] if span else [], []), {span: 0.9})
        for record, span in zip(gold, spans, strict=True)
    ]
    issues = sorted(find_entity_issues(pairs), key=lambda issue: -issue.score)
    assert [(issue.record.index, issue.gold, issue.suggested) for issue in issues] == [
        (4, "D: cancer", "D: breast cancer"),
        (3, "D: breast cancer", "D: cancer"),
        (5, "O", "D: cold"),
    ]


def test_cells_stay_text_in_a_spreadsheet():
    cells = ["=1+1", " @home", "-2", "1/2", "007", "plain, text"]
    assert list(map(keep_cell_as_text, cells)) == [*(f"'{cell}" for cell in cells[:-1]), cells[-1]]


def test_mistakes_are_grouped_by_text_and_ranked_by_count_and_confidence():
    span, mistakes = Span("X", 0, 1), [("a", 0.5), ("b", 0.9), ("C", 0.2), ("c", 0.4)]
    pairs = [
        EntityPrediction(tagged(n, word), TaggedText([word], [span], []), {span: confidence})
        for n, (word, confidence) in enumerate(mistakes)
    ]
    groups = analyze_entity_errors(pairs, [])["examples"]["spurious"]
    assert [(each["predicted"]["text"], each["count"], each["others"]) for each in groups] == [
        ("C", 2, [[0, 4]]),
        ("b", 1, []),
        ("a", 1, []),
    ]
    assert groups[0]["confidence"] == pytest.approx(0.3)


def test_a_sweep_over_sizes_gets_a_curve_and_a_baseline_joins_its_tables(project):
    project.write("theirs.txt", sample_text("test", 14).replace("B-ORG", "O").replace("I-ORG", "O"))
    sweep = {"grid": {"data.datasets.news.max_samples": [8, 16]}, "seeds": [0, 1]}
    top = {"baselines": {"their_system": {"news": {"test": "theirs.txt"}}}}
    project.configure(top, sweep=sweep, training={"epochs": 1}).run_all()
    *variants, baseline = read_csv(project.layout.comparison_table("csv"))
    metrics = json.loads(project.layout.baseline_metrics("their_system").read_text())["news"]["test"]["lenient"]
    assert (baseline["variant"], baseline["rank"], len(variants)) == ("their_system", "", 2)
    assert float(baseline["news/test F1 mean"]) == pytest.approx(100 * metrics["f1"])
    assert metrics["precision"] == 1
    assert float(baseline["news/test F1 low"]) == pytest.approx(100 * metrics["f1_interval"][0])
    assert float(baseline["news/test p against the first"]) < 0.05
    assert baseline["news/test mark"] == "*"
    latex = project.layout.comparison_table("tex").read_text()
    assert rf"their\_system & -- & -- & ${100 * metrics['f1']:.2f}$\textsuperscript{{*}}" in latex
    assert "F1 by type on news/test" in latex
    by_type = {(row["variant"], row["type"], row["metric"]): row for row in read_csv(project.layout.breakdown_table)}
    assert [float(by_type["their_system", label, "f1"]["mean"]) for label in ("PER", "ORG")] == [100, 0]
    assert "training samples" in project.layout.report.read_text()

    project.write("theirs.txt", sample_text("test", 13))
    with pytest.raises(ShardlineError, match=r"baselines\.their_system\.news\.test: Sentence 14 differs in length"):
        project.execute("score_baseline", baseline="their_system")


@pytest.mark.parametrize(
    ("files", "message"),
    [({"news": {"tset": "data/test.tsv"}}, "Did you mean 'test'"), ({"news": {"test": "no.txt"}}, "no file no.txt")],
)
def test_a_baseline_names_its_mistake(project, files, message):
    with pytest.raises(ShardlineError, match=message):
        project.configure({"baselines": {"theirs": files}}).snapshot()


@pytest.mark.slow
def test_the_workflow_runs_folds_and_baselines_and_reruns_only_what_changed(project):
    project.write("theirs.txt", easy_text(14, start=200))
    top = {"baselines": {"theirs": {"news": {"test": "theirs.txt"}}}}
    project.with_easy_data().configure(top, data={"folds": 2}).prepare_for_snakemake()
    for run in ("tagger", "tagger.fold-1", "tagger.fold-2"):
        project.train(run=run)
    assert "over 2 folds" in project.snakemake()
    project.write("theirs.txt", easy_text(14, start=200).replace("B-ORG", "O"))
    assert project.would_run() == {"score_baseline", "compare"}
