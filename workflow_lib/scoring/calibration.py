"""Calibrates confidences by Platt scaling, and measures what they are worth.

A confidence is calibrated if, of the predictions that have 0.8, about 80% are exactly right. A raw confidence is the
model's own probability, which is usually too high.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.settings import FrozenModel, VersionedModel

CALIBRATION_FILE = "calibration.json"
MIN_PREDICTIONS = 30
"""Fewer validation predictions than this calibrate nothing."""
NUM_BINS = 10
"""The number of equally wide bins of confidence in the expected calibration error and the reliability plot."""
NUM_THRESHOLDS = 100
LEAST_DOUBT = 5e-5
"""How near a raw confidence counts as being to 0 or 1. It is half of the last digit that predictions have."""


class JudgedPredictions(NamedTuple):
    """Holds the raw confidence of each predicted entity or label, and whether it was right."""

    confidences: list[float]
    is_correct: list[bool]
    num_gold: int

    @classmethod
    def concat(cls, parts: Sequence["JudgedPredictions"]) -> "JudgedPredictions":
        """Pools the predictions of several splits."""
        confidences = [value for part in parts for value in part.confidences]
        return cls(confidences, [flag for part in parts for flag in part.is_correct], sum(p.num_gold for p in parts))


class Reliability(FrozenModel):
    """Says how far some confidences can be trusted on one split."""

    error: float
    """The expected calibration error: the mean distance of a bin's confidence from its share of right predictions."""
    bins: list[tuple[float, float, int]]
    """The mean confidence, the share of right predictions and the number of predictions, of each bin that has any."""
    thresholds: list[tuple[float | None, float]]
    """The precision and the recall of the predictions with at least each confidence of 0, 0.01 and so on up to 1."""

    @classmethod
    def measure(cls, confidences: Sequence[float], judged: JudgedPredictions) -> Self:
        """Compares a confidence for each of the predictions with whether they were right."""
        values, correct = np.array(confidences), np.array(judged.is_correct, dtype=bool)
        indices = np.minimum((values * NUM_BINS).astype(int), NUM_BINS - 1)
        masks = (indices == index for index in np.unique(indices))
        bins = [(values[mask].mean(), correct[mask].mean(), int(mask.sum())) for mask in masks]
        kept = (correct[values >= step / NUM_THRESHOLDS] for step in range(NUM_THRESHOLDS + 1))
        return cls(
            error=sum(abs(mean - share) * count for mean, share, count in bins) / max(len(values), 1),
            bins=bins,
            thresholds=[(each.mean() if len(each) else None, each.sum() / max(judged.num_gold, 1)) for each in kept],
        )

    def at_threshold(self, min_confidence: float) -> tuple[float | None, float]:
        """Returns the precision and recall at the nearest hundredth. With no prediction left, there is no precision."""
        return self.thresholds[round(min_confidence * NUM_THRESHOLDS)]


class PlattScaling(FrozenModel):
    """Maps a raw confidence `p` to `sigmoid(slope * logit(p) + intercept)`, which keeps the predictions' order."""

    slope: float
    intercept: float

    @classmethod
    def fit(cls, judged: JudgedPredictions) -> Self:
        """Fits a logistic regression by Newton's method, with Platt's smoothed targets, which keep it finite."""
        correct, logits = np.array(judged.is_correct), np.array(list(map(_logit, judged.confidences)))
        targets = np.where(correct, (correct.sum() + 1) / (correct.sum() + 2), 1 / ((~correct).sum() + 2))
        features = np.stack([logits - logits.mean(), np.ones(len(logits))], axis=1)
        weights = np.array([0, base_rate := _logit(targets.mean())])

        def loss(weights: Array) -> float:
            return float((np.logaddexp(0, scores := features @ weights) - targets * scores).sum())

        for _ in range(50):
            probs = np.exp(-np.logaddexp(0, -features @ weights))
            hessian = (features.T * probs * (1 - probs)) @ features + 1e-6 * np.eye(2)
            step = np.linalg.solve(hessian, features.T @ (probs - targets))
            weights = min((weights - step / 2**halvings for halvings in range(8)), key=loss)
        if weights[0] <= 0:  # the confidences say nothing, and their order must not be reversed
            return cls(slope=0, intercept=base_rate)
        return cls(slope=weights[0], intercept=weights[1] - weights[0] * logits.mean())

    def __call__(self, raw_confidence: float) -> float:
        """Returns the calibrated confidence."""
        return round(0.5 + math.tanh((self.slope * _logit(raw_confidence) + self.intercept) / 2) / 2, 4)


def _logit(probability: float) -> float:
    probability = min(max(probability, LEAST_DOUBT), 1 - LEAST_DOUBT)
    return math.log(probability / (1 - probability))


class Calibration(VersionedModel):
    """Holds the calibration of one model's confidences. It is a run's `calibration.json`."""

    identity: str
    """The training that the model is from."""
    step: int
    scaling: PlattScaling
    fitted_on: list[str]
    """The validation splits, each as `dataset/split`."""
    validation: Reliability
    """The calibrated confidences on those splits together."""
    splits: dict[str, Reliability]
    """The calibrated confidences on each held-out split."""
    raw_splits: dict[str, Reliability]

    @classmethod
    def fit(cls, judged: dict[str, JudgedPredictions], fitted_on: list[str], identity: str, step: int) -> Self | None:
        """Fits on some of the splits and measures all. Returns None if those have too few predictions."""
        validation = JudgedPredictions.concat([judged[split] for split in fitted_on])
        if len(validation.confidences) < MIN_PREDICTIONS:
            return None
        scaling = PlattScaling.fit(validation)

        def measure(split: JudgedPredictions) -> Reliability:
            return Reliability.measure(list(map(scaling, split.confidences)), split)

        return cls(
            identity=identity,
            step=step,
            scaling=scaling,
            fitted_on=fitted_on,
            validation=measure(validation),
            splits={name: measure(split) for name, split in judged.items()},
            raw_splits={name: Reliability.measure(split.confidences, split) for name, split in judged.items()},
        )

    @classmethod
    def find(cls, model_dir: Path, identity: str, step: int) -> Self | None:
        """Returns this model's calibration from its own folder, as in an export, or from its run's folder."""
        paths = (folder / CALIBRATION_FILE for folder in (model_dir, model_dir.resolve().parent))
        found = (cls.read(path) for path in paths if path.is_file())
        return next((each for each in found if (each.identity, each.step) == (identity, step)), None)


def calibrate_answer(answer: dict[str, Any], scaling: PlattScaling | None) -> None:
    """Sets the `confidence` of a label or of each entity in place, and keeps the model's own as `raw_confidence`."""
    for each in answer.get("entities", [answer] if "confidence" in answer else ()):
        raw = each.setdefault("raw_confidence", each["confidence"])
        each["confidence"] = scaling(raw) if scaling else raw


def drop_unsure(answer: dict[str, Any], min_confidence: float) -> None:
    """Removes the entities with a lower confidence, or sets such a label to None, in place."""
    if "entities" in answer:
        answer["entities"] = [each for each in answer["entities"] if each["confidence"] >= min_confidence]
    elif answer["confidence"] < min_confidence:
        answer["label"] = None
