"""Lists the differences between two checkpoints, A and B, for `shardline diff`.

A segment is the range of steps that one launch of a training ran. An interrupted training has several.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.core.digests import digest_value
from workflow_lib.core.formatting import format_setting
from workflow_lib.core.nested_dicts import flatten_dict
from workflow_lib.core.settings import FrozenModel
from workflow_lib.scoring.resampling import SignificanceResult
from workflow_lib.scoring.scorecard import compare_scores
from workflow_lib.training.provenance import Provenance, TrainingSegment


class Difference(NamedTuple):
    """Holds a dotted key and its two different values. A side that lacks the key has None."""

    key: str
    a: Any
    b: Any


class ScoreDifference(FrozenModel):
    """Holds both checkpoints' values of one metric on one split. A checkpoint without that score has None."""

    split: str
    """The split, as `dataset/split`."""
    metric: str
    a: float | None
    b: float | None
    test: SignificanceResult | None
    """The paired test of A against B. It is None except for a split's primary metric, where both are comparable."""
    note: str = ""
    """Why the primary metric has no test."""


def diff_mappings(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Difference]:
    """Returns the leaves that differ between two nested mappings."""
    left, right = flatten_dict(a), flatten_dict(b)
    return [Difference(key, left.get(key), right.get(key)) for key in left | right if left.get(key) != right.get(key)]


def format_diff_value(value: Any, max_length: int = 60) -> str:
    """Formats a value on one line, and replaces its middle with an ellipsis if it is longer than `max_length`."""
    if isinstance(value, list) and value:
        value = ", ".join(map(format_setting, value))
    text = "none" if value is None else " ".join(format_setting(value).split())
    return text if len(text) <= max_length else f"{text[: max_length // 2 - 1]}…{text[-max_length // 2 :]}"


def diff_provenance(a: Provenance, b: Provenance) -> dict[str, list[Difference]]:
    """Returns the differences under the headings data, settings, model, code and environment."""
    shared_datasets = sorted(a.config["datasets"].keys() & b.config["datasets"].keys())
    summary_a, summary_b = _summarize(a), _summarize(b)
    differences = {heading: diff_mappings(summary_a[heading], summary_b[heading]) for heading in summary_a}
    datasets = ({"datasets": {name: side.config["datasets"][name] for name in shared_datasets}} for side in (a, b))
    differences["settings"] += diff_mappings(*datasets)
    return differences


def diff_scores(checkpoint_a: AuditedCheckpoint, checkpoint_b: AuditedCheckpoint) -> Iterator[ScoreDifference]:
    """Yields each headline metric of each split that either checkpoint was scored on, whether or not they differ."""
    scorecards = checkpoint_a.load_scorecard(), checkpoint_b.load_scorecard()
    splits_a, splits_b = (scorecard.splits if scorecard else {} for scorecard in scorecards)
    for split in splits_a | splits_b:
        a, b = splits_a.get(split), splits_b.get(split)
        test = compare_scores([a], [b]) if a and b else None
        note = "" if test else "not the same gold data, task or tokens" if a and b else "only one has this split"
        left, right = a.headline if a else {}, b.headline if b else {}
        for name in left | right:
            yield ScoreDifference(split=split, metric=name, a=left.get(name), b=right.get(name), test=test, note=note)
            test, note = None, ""  # they belong to the primary metric, which comes first


def _summarize(provenance: Provenance) -> dict[str, dict[str, Any]]:
    return {
        "data": _summarize_data(provenance),
        "settings": provenance.run_config | {"plugins": provenance.config["plugins"]},
        "model": _summarize_model(provenance),
        "code": _merge_segments(map(_summarize_code, provenance.stretches)),
        "environment": _merge_segments(map(_summarize_environment, provenance.stretches)),
    }


def _summarize_data(provenance: Provenance) -> dict[str, Any]:
    summary: dict[str, Any] = {}
    for data in [*provenance.datasets, *provenance.selected_on]:
        name = f"{data.name}/{data.split}"
        summary |= {file.name: file.sha256[:12] for file in data.files}
        summary[f"{name} tokens and labels"] = data.content[:12]
        summary[f"{name} samples"] = data.samples
        summary[f"{name} consumed samples"] = data.consumed_samples
        summary[f"{name} consumed tokens"] = data.consumed_tokens
    return summary | {"order of the samples": provenance.plan[:12]}


def _summarize_model(provenance: Provenance) -> dict[str, Any]:
    parents = {"resumed from": provenance.resumed_from, "initialised from": provenance.initialised_from}
    return {
        "step": provenance.step,
        "base weights": f"{provenance.weights}, {digest_value(provenance.weights.files)[:12]}",
        "tokenizer": f"{provenance.tokenizer}, {provenance.tokenizer.files['tokenizer.json'][:12]}",
        "labels": provenance.labels,
        **{relation: parent and f"{parent.identity}, step {parent.step}" for relation, parent in parents.items()},
    }


def _summarize_code(segment: TrainingSegment) -> dict[str, Any]:
    software, checkouts = segment.software, segment.software.checkouts
    digests = {"all code": software.code_digest, "training code": software.training_code}
    digests |= {f"{name} commit": git.commit for name, git in checkouts.items()}
    dirty = {name: git.diff_sha256 or "withheld" for name, git in checkouts.items() if git.dirty}
    digests |= {f"{name} uncommitted changes": digest for name, digest in dirty.items()}
    return {"Shardline": software.version} | {key: digest[:12] for key, digest in digests.items()}


def _summarize_environment(segment: TrainingSegment) -> dict[str, Any]:
    execution = segment.model_dump(include={"device", "precision", "threads"})
    hardware = segment.hardware.model_dump(include={"cpu", "cuda"})
    return {**execution, **hardware, "Python": segment.software.python, **segment.software.packages}


def _merge_segments(summaries: Iterator[dict[str, Any]]) -> dict[str, Any]:
    """Gives each key its value, or the list of its values if they differ between the segments of a training."""
    seen: dict[str, dict[Any, None]] = {}
    for key, value in (item for summary in summaries for item in summary.items()):
        seen.setdefault(key, {})[value] = None
    return {key: list(values) if len(values) > 1 else next(iter(values)) for key, values in seen.items()}
