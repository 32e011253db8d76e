"""Tests the comparison's CSV and LaTeX, and the loss plots, on made-up results."""

import csv
from statistics import fmean, stdev
from types import SimpleNamespace

import pytest
from pydantic import TypeAdapter, ValidationError

from workflow_lib.core.settings import Name
from workflow_lib.report.leaderboard import VariantResults, build_leaderboards
from workflow_lib.report.plots import _loss_axis_scale
from workflow_lib.report.tables import render_csv, render_latex
from workflow_lib.scoring.scorecard import Scorecard, SplitScores


def make_variant(name, sweep, split, values, leaked=0):
    """Returns a variant with one seed for each value, or with no scores if `split` is None."""
    runs, unmeasured = [], {"confidence_intervals": {}, "breakdowns": {}}
    for seed, value in enumerate(values):
        scores = SplitScores(
            headline={"top_1%": value}, lower_is_better=False, exponential=False, basis="", units=[], leaked=leaked
        )
        scorecard = Scorecard(splits={split: scores} if split else {})
        runs.append(SimpleNamespace(name=f"{name}.{seed}", task_kind="ner", scorecard=scorecard, **unmeasured))
    return VariantResults(name, runs, sweep, ["my_news/validation"])


@pytest.fixture
def leaderboards():
    return build_leaderboards(
        [
            make_variant("worse", "rates", "my_news/validation", [0.1, 0.2, 0.7]),
            make_variant("better", "rates", "my_news/validation", [1.0, 1.0]),
            make_variant("a_b&c", None, "my_news/test", [0.5], leaked=1200),
            make_variant("007", None, None, [0.0]),
        ]
    )


def test_the_csv_keeps_integers_and_every_digit_beside_empty_cells(leaderboards):
    header, *rows = csv.reader(render_csv(leaderboards).splitlines())
    scores = [f"my_news/{split} top_1% {part}" for split in ("validation", "test") for part in ("mean", "sd")]
    assert header == ["sweep", "variant", "rank", "seeds", "runs", *scores, "my_news/test leaked"]
    mean, sd = (repr(statistic([0.1, 0.2, 0.7])) for statistic in (fmean, stdev))
    assert rows == [
        ["rates", "better", "1", "2", "better.0 better.1", "1.0", "0.0", "", "", ""],
        ["rates", "worse", "2", "3", "worse.0 worse.1 worse.2", mean, sd, "", "", ""],
        ["", "a_b&c", "", "1", "a_b&c.0", "", "", "0.5", "", "1200"],
        ["", "007", "", "1", "007.0", "", "", "", "", ""],
    ]


@pytest.mark.parametrize("start", "=+-@\t\r")
def test_no_name_in_the_csv_can_start_as_a_spreadsheet_formula_does(start):
    with pytest.raises(ValidationError):
        TypeAdapter(Name).validate_python(f"{start}A1")


def test_latex_escapes_names_and_headings_but_not_scores(leaderboards):
    lines = render_latex(leaderboards).splitlines()
    assert r"Variant & Seeds & my\_news/test top\_1\% \\" in lines
    assert r"better & 2 & $1.0000 \pm 0.0000$ \\" in lines
    assert r"a\_b\&c & 1 & $0.5000$ (1,200 leaked) \\" in lines
    assert r"007 & 1 & -- \\" in lines


@pytest.mark.parametrize(("last", "scale"), [(1.0, "linear"), (0.01, "log"), (0.0, "linear"), (-1.0, "linear")])
def test_a_log_scale_never_hides_a_loss(last, scale):
    assert _loss_axis_scale([{"loss": 2.0}, {"loss": last}]) == scale
