"""Sweeps, and the page and tables that compare their runs."""

import csv
import json
import re
from statistics import fmean, stdev

import numpy as np
import pytest
from scipy import stats

from workflow_lib.config.loading import load_config
from workflow_lib.core.errors import ShardlineError
from workflow_lib.scoring.resampling import holm_correction
from workflow_lib.scoring.scorecard import SplitScores, compare_scores

RATES = {"grid": {"training.learning_rate": [1e-2, 1e-6]}, "seeds": [0, 1]}


def test_a_sweep_expands_into_runs_with_configs_of_their_own(project):
    variants = {"plain": None, "crf": {"task": {"decode_type": "crf"}, "batching.cutoff_len": 64}}
    config = project.configure(sweep=RATES | {"variants": variants}).snapshot().config
    assert len(config.runs) == 8
    name = "tagger.crf.learning_rate-1e-6.seed-1"
    assert config.sweeps["tagger"]["crf.learning_rate-1e-6"] == [name.replace("seed-1", "seed-0"), name]
    run = config.runs[name]
    assert (run.task.decode_type, run.batching.cutoff_len, run.batching.global_batch_size) == ("crf", 64, 8)
    assert (run.training.learning_rate, run.training.seed, run.training.epochs) == (1e-6, 1, 2)
    standalone = load_config([project.write("cell.yaml", json.dumps(config.dump_resolved(name)))])
    assert standalone.runs == {name: run}
    with pytest.raises(ShardlineError, match=r"'tagger' is a sweep\. Name one of its runs, such as 'tagger\.plain"):
        config.get_run("tagger")


def test_a_sweeps_runs_share_every_stage_before_the_plan(project):
    jobs = dict(re.findall(r"^(\w+) +(\d+)$", project.configure(sweep=RATES).snakemake("-n"), re.MULTILINE))
    counts = [jobs[rule] for rule in ("fetch_weights", "convert", "encode", "train", "compare")]
    assert counts == ["1", "3", "3", "4", "1"]


def test_runs_that_differ_only_in_prediction_train_once(project):
    project.configure(sweep={"grid": {"task": {"constrained": [False, True]}}}).prepare()
    first, second = "tagger.constrained-false", "tagger.constrained-true"
    inputs = re.search(rf"rule train:\n +input: .*runs/{second}/staging.*", project.snakemake("-n"))[0]
    assert f"runs/{first}/steps.jsonl" in inputs
    project.train(run=first).train(run=second)
    (store,) = project.layout.list_store_dirs()
    assert len(list((store / "attempts").iterdir())) == 1


@pytest.mark.parametrize(
    ("sweep", "line", "message"),
    [
        ("grid:\n        training.learning_rat: [1e-4, 2e-4]", 9, "unknown key. Did you mean 'learning_rate'?"),
        ("grid:\n        trainin.epochs: [1, 2]", 9, "unknown key. Did you mean 'training'?"),
        ("grid:\n        training.epochs: 2", 9, "should be a valid list"),
        ("grid:\n        training.epochs: [2, 2]", 9, "lists a value twice"),
        ("grid:\n        training.seed: [1, 2]", 7, "List the seeds under `seeds`"),
        ("grid:\n        parallel.ranks_per_node: [1, 2]", 3, "would train exactly what"),
        ("variants:\n        a: {training: {epochs: -1}}\n      seeds: [0, 1]", 9, "should be greater than 0"),
        ("seed: [0, 1]", 8, "or write 'seeds'"),
        ("{}", 7, "is empty"),
        ("{grid: {training.epochs: [1]}, variants: {a: {training: {epochs: 2}}}}", 7, "would override it"),
        ("grid:\n        learning_rate: [1e-4]", 9, ".training.learning_rate"),
    ],
)
def test_a_bad_sweep_is_named_once_at_its_line(tmp_path, sweep, line, message):
    run = "  a:\n    model: {name: m}\n    task: {kind: ner}\n    data: {datasets: [d]}\n"
    text = f"datasets: {{d: {{format: conll, splits: {{train: x}}}}}}\nruns:\n{run}    sweep:\n      {sweep}\n"
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(ShardlineError) as error:
        load_config([path])
    (reported,) = str(error.value).splitlines()
    assert reported.startswith(f"{path}:{line}: ")
    assert message in reported


def test_variants_are_ranked_on_validation_and_tested_against_each_other(project):
    project.configure(sweep=RATES, training={"epochs": 1}).prepare()  # at 1e-2 it learns to tag nothing
    scores = {}
    for run in project.snapshot().config.runs:
        scores[run] = project.train(run=run).evaluate(run)["news"]["validation"]["lenient"]["f1"]
    project.execute("compare")
    with project.layout.comparison_table("csv").open() as file:
        best, worst = csv.DictReader(file)
    assert [(row["rank"], row["seeds"]) for row in (best, worst)] == [("1", "2"), ("2", "2")]
    values, others = ([scores[run] for run in row["runs"].split()] for row in (best, worst))
    assert (fmean(values) > fmean(others), best["variant"]) == (True, "learning_rate-1e-6")
    shown = [float(best[f"news/validation F1 {part}"]) for part in ("mean", "sd")]
    assert shown == [100 * fmean(values), 100 * stdev(values)]
    assert 0 < float(worst["news/test p against the first"]) <= 1
    row = rf"learning\_rate-1e-6 & 2 & ${100 * fmean(values):.2f} \pm {100 * stdev(values):.2f}$ & "
    assert row in project.layout.comparison_table("tex").read_text()
    page = project.layout.report.read_text()
    assert "Ranked on news/validation" in page
    assert not re.search(r"(src|href)=\"(https?:)?//", page)


def scores_of(values):
    units = [(float(value), 1.0) for value in values]
    return SplitScores(headline={"m": fmean(values)}, lower_is_better=False, exponential=False, basis="", units=units)


def test_p_values_agree_with_the_t_test_and_count_the_spread_over_seeds():
    random = np.random.RandomState(0)
    scores_a = random.normal(size=3000)
    scores_b = scores_a + random.normal(0.03, 1, 3000)
    result = compare_scores([scores_of(scores_a)], [scores_of(scores_b)])
    assert result.p_value == pytest.approx(stats.ttest_rel(scores_a, scores_b).pvalue, abs=0.03)

    left, right = [0.0, 0.3, 0.1, 0.5, 0.2, 0.4, 0.1, 0.3], [0.3, 0.5, 0.2, 0.6, 0.4, 0.7, 0.2, 0.4]
    result = compare_scores(*([scores_of(scores_a[:50] + shift) for shift in side] for side in (left, right)))
    assert result.p_value == pytest.approx(stats.ttest_ind(left, right, equal_var=False).pvalue, abs=0.03)
    assert holm_correction([0.01, 0.04, 0.03]) == pytest.approx([0.03, 0.06, 0.06])
