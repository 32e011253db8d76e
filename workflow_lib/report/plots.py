"""Draws the reports' plots. Each function returns an `<svg>` element, with the same bytes for the same data."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from workflow_lib.batching.lengths import LengthAnalysis
from workflow_lib.core.arrays import Array
from workflow_lib.core.formatting import is_share, scale_score
from workflow_lib.scoring.calibration import Calibration

MAX_POINTS = 400
"""A curve with more points than this is averaged down."""
SMOOTHED_POINTS = 60
"""The most points in a smoothed curve."""
MAX_BINS = 60
"""The most bins in the histogram of sample lengths."""
MAX_PANELS = 4
"""The most validation metrics that are plotted."""

matplotlib.rc("svg", fonttype="none", hashsalt="shardline")
matplotlib.rc("font", size=9)
matplotlib.rc("axes", titlelocation="left")
matplotlib.rc("axes.spines", top=False, right=False)
matplotlib.rc("legend", frameon=False)

LogRecords = Sequence[Mapping[str, Any]]
"""The lines of a JSONL log, each of which has a `step`."""
Curve = Sequence[tuple[int, Sequence[float]]]
"""Numbers of training samples in rising order, each with a score for every seed."""


def plot_lengths(analysis: LengthAnalysis) -> str:
    """Plots the histogram and the cumulative distribution of each split's sample lengths."""
    figure, (shares, cumulative) = _create_figure("Sample lengths", "Share of samples up to a length")
    longest = max((split.max for split in analysis.splits), default=1)
    width = -(-longest // MAX_BINS)
    edges = np.arange(0, longest + 2 * width, width) + 0.5
    for split in analysis.splits:
        lengths, counts = np.array(list(split.histogram.items())).T
        label = f"{split.dataset}/{split.split}"
        heights = np.histogram(lengths, edges, weights=counts)[0] / split.samples
        shares.stairs(heights, edges, label=label, linewidth=1.3)
        cumulative.step(lengths, np.cumsum(counts) / split.samples, where="post", label=label)
    if analysis.cutoff_len < 1.5 * longest:
        cumulative.axvline(analysis.cutoff_len, color="grey", linestyle=":", label="cutoff_len")
    for axes in (shares, cumulative):
        axes.set_xlabel("tokens")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if analysis.splits:
        cumulative.legend()
    return _to_svg(figure)


def plot_training(steps: LogRecords) -> str:
    """Plots the loss, the learning rate and the throughput over the steps.

    Each line of `steps` has one optimizer step's `loss`, `learning_rate`, `tokens` and `seconds`.
    """
    figure, (loss, rate, speed) = _create_figure("Loss", "Learning rate", "Tokens a second")
    loss.plot(*_downsample_curve(steps, "loss", MAX_POINTS), alpha=0.3, linewidth=0.8)
    loss.plot(*_downsample_curve(steps, "loss", SMOOTHED_POINTS), color="C0")
    loss.set_yscale(_loss_axis_scale(steps))
    rate.plot(*_downsample_curve(steps, "learning_rate", MAX_POINTS))
    rate.ticklabel_format(axis="y", style="sci", scilimits=(0, 0))
    rate.set_title("Learning rate", loc="right")
    rate.set_title("")
    step_numbers, tokens = _downsample_curve(steps, "tokens", SMOOTHED_POINTS)
    speed.plot(step_numbers, tokens / _downsample_curve(steps, "seconds", SMOOTHED_POINTS)[1])
    speed.set_ylim(bottom=0)
    for axes in (loss, rate, speed):
        axes.set_xlabel("step")
    return _to_svg(figure)


def plot_rank_balance(rank_times: LogRecords) -> str:
    """Plots how evenly the ranks share the tokens and the forward time: over the steps, and by rank.

    Each line of `rank_times` lists every rank's `tokens` and `forward` seconds. Ranks wait for one another in the
    backward pass, so only the forward time shows which rank is slow.
    """
    figure, (lag, shares) = _create_figure("Slowest rank over the mean", "Each rank's share, at the last placement")
    for key, label in (("forward", "forward time"), ("tokens", "tokens")):
        ratios = [{"step": line["step"], key: max(line[key]) / (np.mean(line[key]) or 1)} for line in rank_times]
        lag.plot(*_downsample_curve(ratios, key, SMOOTHED_POINTS), label=label)
        ranks = len(rank_times[-1][key])
        totals = np.sum([line[key] for line in rank_times if len(line[key]) == ranks], axis=0)
        shares.bar(np.arange(ranks) + (0.2 if key == "tokens" else -0.2), totals / (totals.sum() or 1), 0.4)
    lag.set(xlabel="step")
    lag.legend()
    shares.set(xlabel="rank")
    shares.xaxis.set_major_locator(MaxNLocator(integer=True))
    shares.yaxis.set_major_formatter(PercentFormatter(1))
    return _to_svg(figure)


def plot_validation(validations: LogRecords) -> str:
    """Plots each validation metric over the steps, in a panel of its own."""
    metrics = [key for key in validations[-1] if key not in ("step", "data", "samples")][:MAX_PANELS]
    figure, panels = _create_figure(*(f"Validation {metric}" for metric in metrics))
    for axes, metric in zip(panels, metrics, strict=True):
        axes.plot(*_downsample_curve([line for line in validations if metric in line], metric, MAX_POINTS), marker=".")
        axes.set(xlabel="step")
        if is_share(metric):
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _to_svg(figure)


def plot_losses(runs: Mapping[str, LogRecords]) -> str:
    """Plots the smoothed training loss of several runs, given each run's step log by its name."""
    figure, (loss,) = _create_figure("Training loss")
    for name, steps in runs.items():
        loss.plot(*_downsample_curve(steps, "loss", SMOOTHED_POINTS), label=name)
    loss.set(xlabel="step", yscale=_loss_axis_scale([step for steps in runs.values() for step in steps]))
    loss.legend()
    return _to_svg(figure)


def plot_learning_curves(panels: Mapping[tuple[str, str], Mapping[str, Curve]]) -> str:
    """Plots the mean score against the training samples, in a band of one standard deviation over the seeds.

    `panels` has the curves by name, for each split and metric.
    """
    shown = list(panels)[:MAX_PANELS]
    figure, all_axes = _create_figure(*map(" ".join, shown))
    for axes, (split, metric) in zip(all_axes, shown, strict=True):
        for name, curve in panels[split, metric].items():
            sizes, by_seed = zip(*curve, strict=True)
            scores = scale_score(metric, 1) * np.array(by_seed)
            means, spreads = scores.mean(axis=1), scores.std(axis=1, ddof=min(1, scores.shape[1] - 1))
            (line,) = axes.plot(sizes, means, marker="o", markersize=4, label=name)
            axes.fill_between(sizes, means - spreads, means + spreads, color=line.get_color(), alpha=0.2, linewidth=0)
        axes.set(xlabel="training samples", xscale="log")
        ticks = sorted({size for curve in panels[split, metric].values() for size, _ in curve})
        axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        axes.set_xticks([], minor=True)
    if len(panels[shown[0]]) > 1:
        all_axes[0].legend()
    return _to_svg(figure)


def plot_reliability(calibration: Calibration) -> str:
    """Plots how often predictions of each confidence are right, for the first splits. A dot's area is its count."""
    splits = list(calibration.splits)[:MAX_PANELS]
    figure, panels = _create_figure(*splits)
    for axes, split in zip(panels, splits, strict=True):
        axes.plot([0, 1], [0, 1], color="grey", linestyle=":", linewidth=1)
        for name, each, color in (("raw", calibration.raw_splits, "C1"), ("calibrated", calibration.splits, "C0")):
            confidence, share, count = np.reshape(each[split].bins, (-1, 3)).T
            axes.plot(confidence, share, color=color, linewidth=1, label=f"{name}, error {each[split].error:.3f}")
            axes.scatter(confidence, share, 6 + 200 * count / max(count.sum(), 1), color=color, clip_on=False)
        axes.set(xlim=(0, 1.03), ylim=(0, 1.03), xlabel="confidence", ylabel="share that is right")
        axes.legend(loc="upper left")
    return _to_svg(figure)


def _loss_axis_scale(steps: LogRecords) -> str:
    """Picks a log scale if the loss spans over a factor of ten, unless that would hide a loss of zero or less."""
    losses = [step["loss"] for step in steps]
    return "log" if max(losses) > 10 * min(losses) > 0 else "linear"


def _downsample_curve(steps: LogRecords, key: str, points: int) -> tuple[Array, Array]:
    """Returns the mean step and the mean of `key` in each of at most `points` equal windows."""
    table = np.array([(step["step"], step[key]) for step in steps], dtype=float)
    width = -(-len(table) // points)
    means = np.array([table[start : start + width].mean(axis=0) for start in range(0, len(table), width)])
    return means[:, 0], means[:, 1]


def _create_figure(*titles: str) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(9.6, 2.9), layout="constrained")
    panels = list(figure.subplots(1, len(titles), squeeze=False)[0])
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(title)
    return figure, panels


def _to_svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]
