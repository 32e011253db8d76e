"""Tests how predictions are matched with the records that they came from."""

from types import SimpleNamespace

import pytest

from workflow_lib.inference.predictor import group_by_record


@pytest.mark.parametrize(
    ("results", "expected"),
    [([(0, "a"), (2, "b"), (2, "c")], [["a"], [], ["b", "c"], []]), ([], [[], [], [], []])],
    ids=["some samples", "no samples"],
)
def test_a_record_without_samples_gets_no_predictions(results, expected):
    records = [SimpleNamespace(index=index) for index in range(4)]
    assert list(group_by_record(records, results)) == list(zip(records, expected, strict=True))
