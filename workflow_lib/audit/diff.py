"""What differs between two checkpoints."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.core.digests import digest_value
from workflow_lib.core.formatting import format_setting
from workflow_lib.core.nested_dicts import flatten_dict
from workflow_lib.core.settings import FrozenModel
from workflow_lib.scoring.resampling import SignificanceResult
from workflow_lib.scoring.scorecard import compare_scores
from workflow_lib.training.provenance import Provenance


class Difference(NamedTuple):
    key: str
    a: Any
    b: Any


class ScoreDifference(FrozenModel):
    split: str
    metric: str
    a: float | None
    b: float | None
    test: SignificanceResult | None
    note: str = ""


def diff_mappings(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[Difference]:
    left, right = flatten_dict(a), flatten_dict(b)
    return [Difference(key, left.get(key), right.get(key)) for key in left | right if left.get(key) != right.get(key)]


def format_diff_value(value: Any, max_length: int = 60) -> str:
    if isinstance(value, list) and value:
        value = ", ".join(map(format_setting, value))
    text = "none" if value is None else " ".join(format_setting(value).split())
    return text if len(text) <= max_length else f"{text[: max_length // 2 - 1]}…{text[-max_length // 2 :]}"


def diff_provenance(provenance_a: Provenance, provenance_b: Provenance) -> dict[str, list[Difference]]:
    views = {
        "data": _summarize_data,
        "settings": _summarize_settings,
        "model": _summarize_model,
        "code": _summarize_code,
        "environment": _summarize_environment,
    }
    shared = provenance_a.config["datasets"].keys() & provenance_b.config["datasets"].keys()
    found = {name: diff_mappings(view(provenance_a), view(provenance_b)) for name, view in views.items()}
    found["settings"] += diff_mappings(
        *(
            {"datasets": {name: made.config["datasets"][name] for name in sorted(shared)}}
            for made in (provenance_a, provenance_b)
        )
    )
    return found


def diff_scores(checkpoint_a: AuditedCheckpoint, checkpoint_b: AuditedCheckpoint) -> Iterator[ScoreDifference]:
    left, right = (
        card.splits if card else {} for card in (checkpoint_a.load_scorecard(), checkpoint_b.load_scorecard())
    )
    for split in left | right:
        a, b = left.get(split), right.get(split)
        test = compare_scores([a], [b]) if a and b else None
        note = "" if test else "not the same gold data, task or tokens" if a and b else "only one was scored on it"
        values = [side.headline if side else {} for side in (a, b)]
        for number, metric in enumerate(values[0] | values[1]):
            verdict = {"test": None} if number else {"test": test, "note": note}
            yield ScoreDifference(
                split=split, metric=metric, a=values[0].get(metric), b=values[1].get(metric), **verdict
            )


def _summarize_data(made: Provenance) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    for data in [*made.datasets, *made.selected_on]:
        name = f"{data.name}/{data.split}"
        facts |= {file.name: file.sha256[:12] for file in data.files}
        facts |= {
            f"{name} tokens and labels": data.content[:12],
            f"{name} samples": data.samples,
            f"{name} consumed samples": data.consumed_samples,
            f"{name} consumed tokens": data.consumed_tokens,
        }
    return facts | {"order of the samples": made.plan[:12]}


def _summarize_settings(made: Provenance) -> dict[str, Any]:
    return made.run_config | {"plugins": made.config["plugins"]}


def _summarize_model(made: Provenance) -> dict[str, Any]:
    parents = {"resumed from": made.resumed_from, "initialised from": made.initialised_from}
    return {
        "step": made.step,
        "base weights": f"{made.weights}, {digest_value(made.weights.files)[:12]}",
        "tokenizer": f"{made.tokenizer}, {made.tokenizer.files['tokenizer.json'][:12]}",
        "labels": made.labels,
        **{relation: parent and f"{parent.identity}, step {parent.step}" for relation, parent in parents.items()},
    }


def _summarize_code(made: Provenance) -> dict[str, Any]:
    return _merge_over_segments(
        {
            "Shardline": software.version,
            "all code": software.code_digest[:12],
            "training code": software.training_code[:12],
            **{f"{name} commit": checkout.commit[:12] for name, checkout in software.checkouts.items()},
            **{
                f"{name} uncommitted changes": (checkout.diff_sha256 or "withheld")[:12]
                for name, checkout in software.checkouts.items()
                if checkout.dirty
            },
        }
        for software in (stretch.software for stretch in made.stretches)
    )


def _summarize_environment(made: Provenance) -> dict[str, Any]:
    return _merge_over_segments(
        {
            **stretch.model_dump(include={"device", "precision", "threads"}),
            **stretch.hardware.model_dump(include={"cpu", "cuda"}),
            "Python": stretch.software.python,
            **stretch.software.packages,
        }
        for stretch in made.stretches
    )


def _merge_over_segments(facts: Iterator[dict[str, Any]]) -> dict[str, Any]:
    """One value, or a list of those that it had in turn."""
    seen: dict[str, dict[Any, None]] = {}
    for stretch in facts:
        for key, value in stretch.items():
            seen.setdefault(key, {})[value] = None
    return {key: list(values) if len(values) > 1 else next(iter(values)) for key, values in seen.items()}
