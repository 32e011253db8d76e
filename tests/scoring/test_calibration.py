"""Tests Platt scaling against scikit-learn, and the measures of reliability."""

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from workflow_lib.scoring.calibration import Calibration, JudgedPredictions, PlattScaling, Reliability


def overconfident(seed, count=20_000):
    random = np.random.default_rng(seed)
    logits = random.uniform(-1, 9, count)
    return JudgedPredictions(expit(logits).tolist(), (random.random(count) < expit(0.4 * logits - 1)).tolist(), count)


def test_the_fit_is_logistic_regression_and_holds_on_other_data():
    judged = {"a/validation": overconfident(0), "a/test": overconfident(1)}
    calibration = Calibration.fit(judged, ["a/validation"], "", 1)
    confidences, is_correct, _ = judged["a/validation"]
    oracle = LogisticRegression(C=1e9).fit(logit(confidences)[:, None], is_correct)
    scaling = calibration.scaling
    assert (scaling.slope, scaling.intercept) == pytest.approx(
        (oracle.coef_.item(), oracle.intercept_.item()), abs=0.01
    )
    assert calibration.splits["a/test"].error < 0.02 < 0.2 < calibration.raw_splits["a/test"].error


@pytest.mark.parametrize(
    ("confidences", "is_correct", "expected"),
    [
        ([1.0] * 40, [True] * 40, 41 / 42),
        ([0.6, 0.9] * 20, [True, False] * 20, 0.5),
        ([0.0] * 40, [False] * 40, 1 / 42),
    ],
    ids=["all right", "reversed", "all wrong"],
)
def test_confidences_that_say_nothing_become_the_share_that_was_right(confidences, is_correct, expected):
    scaling = PlattScaling.fit(JudgedPredictions(confidences, is_correct, 40))
    assert [scaling(value) for value in confidences] == pytest.approx([expected] * 40, abs=1e-3)


def test_too_few_predictions_calibrate_nothing():
    assert Calibration.fit({"a/validation": overconfident(0, 29)}, ["a/validation"], "", 1) is None


def test_the_error_and_the_thresholds_are_as_by_hand():
    judged = JudgedPredictions([0.55, 0.55, 0.9, 1.0], [True, False, True, False], 5)
    reliability = Reliability.measure(judged.confidences, judged)
    assert reliability.error == pytest.approx((0.05 + 0.45) / 2)
    assert [reliability.at_threshold(value) for value in (0.55, 0.9, 0.91)] == [(0.5, 0.4), (0.5, 0.2), (0, 0)]
