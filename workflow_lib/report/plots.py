"""Plots as SVG text, the same bytes for the same data."""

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

MAX_POINTS = 400
MAX_BINS = 60
MAX_PANELS = 4
SMOOTHED_POINTS = 60

matplotlib.rcParams.update(
    {
        "svg.fonttype": "none",
        "svg.hashsalt": "shardline",
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlelocation": "left",
        "legend.frameon": False,
    }
)

LogRecords = Sequence[Mapping[str, Any]]


def plot_lengths(analysis: LengthAnalysis) -> str:
    figure, (shares, cumulative) = _create_figure("Sample lengths", "Share of samples up to a length")
    longest = max(split.max for split in analysis.splits)
    width = -(-longest // MAX_BINS)
    edges = np.arange(0, longest + 2 * width, width) + 0.5
    for split in analysis.splits:
        lengths, counts = np.array(list(split.histogram.items())).T
        label = f"{split.dataset}/{split.split}"
        shares.stairs(
            np.histogram(lengths, edges, weights=counts)[0] / split.samples, edges, label=label, linewidth=1.3
        )
        cumulative.step(lengths, np.cumsum(counts) / split.samples, where="post", label=label)
    if analysis.cutoff_len < 1.5 * longest:
        cumulative.axvline(analysis.cutoff_len, color="grey", linestyle=":", label="cutoff_len")
    for axes in (shares, cumulative):
        axes.set_xlabel("tokens")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    cumulative.legend()
    return _to_svg(figure)


def plot_training(steps: LogRecords) -> str:
    figure, (loss, rate, speed) = _create_figure("Loss", "Learning rate", "Tokens a second")
    loss.plot(*_downsample_curve(steps, "loss", MAX_POINTS), alpha=0.3, linewidth=0.8)
    loss.plot(*_downsample_curve(steps, "loss", SMOOTHED_POINTS), color="C0")
    loss.set_yscale(_loss_axis_scale(steps))
    rate.plot(*_downsample_curve(steps, "learning_rate", MAX_POINTS))
    rate.ticklabel_format(axis="y", style="sci", scilimits=(0, 0))
    rate.set_title("Learning rate", loc="right")
    rate.set_title("")
    numbers, tokens = _downsample_curve(steps, "tokens", SMOOTHED_POINTS)
    speed.plot(numbers, tokens / _downsample_curve(steps, "seconds", SMOOTHED_POINTS)[1])
    speed.set_ylim(bottom=0)
    for axes in (loss, rate, speed):
        axes.set_xlabel("step")
    return _to_svg(figure)


def plot_rank_balance(rank_times: LogRecords) -> str:
    """Ranks wait for one another in the backward pass, so only the time before it shows who is late."""
    figure, (late, shares) = _create_figure("Slowest rank over the mean", "Each rank's share, at the last placement")
    for key, label in (("forward", "forward time"), ("tokens", "tokens")):
        ratios = [{"step": line["step"], key: max(line[key]) / (np.mean(line[key]) or 1)} for line in rank_times]
        late.plot(*_downsample_curve(ratios, key, SMOOTHED_POINTS), label=label)
        ranks = len(rank_times[-1][key])
        totals = np.sum([line[key] for line in rank_times if len(line[key]) == ranks], axis=0)
        shares.bar(np.arange(ranks) + (0.2 if key == "tokens" else -0.2), totals / (totals.sum() or 1), 0.4)
    late.set(xlabel="step")
    late.legend()
    shares.set(xlabel="rank")
    shares.xaxis.set_major_locator(MaxNLocator(integer=True))
    shares.yaxis.set_major_formatter(PercentFormatter(1))
    return _to_svg(figure)


def plot_validation(validations: LogRecords) -> str:
    metrics = [key for key in validations[-1] if key not in ("step", "data", "samples")][:MAX_PANELS]
    figure, panels = _create_figure(*(f"Validation {metric}" for metric in metrics))
    for axes, metric in zip(panels, metrics, strict=True):
        axes.plot(*_downsample_curve([line for line in validations if metric in line], metric, MAX_POINTS), marker=".")
        axes.set(xlabel="step")
    return _to_svg(figure)


def plot_losses(runs: Mapping[str, LogRecords]) -> str:
    figure, (loss,) = _create_figure("Training loss")
    for name, steps in runs.items():
        loss.plot(*_downsample_curve(steps, "loss", SMOOTHED_POINTS), label=name)
    loss.set(xlabel="step", yscale=_loss_axis_scale([step for steps in runs.values() for step in steps]))
    loss.legend()
    return _to_svg(figure)


def _loss_axis_scale(steps: LogRecords) -> str:
    losses = [step["loss"] for step in steps]
    return "log" if max(losses) > 10 * min(losses) else "linear"


def _downsample_curve(steps: LogRecords, key: str, points: int) -> tuple[Array, Array]:
    """Means over equal stretches of steps."""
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
