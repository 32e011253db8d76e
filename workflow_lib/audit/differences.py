"""What differs between two checkpoints."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from workflow_lib.audit.subject import Subject
from workflow_lib.core.digests import digest_value
from workflow_lib.core.nested import flattened
from workflow_lib.core.settings import Frozen
from workflow_lib.core.units import as_typed
from workflow_lib.scoring.resampling import Comparison
from workflow_lib.scoring.scorecard import compare_scores
from workflow_lib.training.provenance import Provenance


class Difference(NamedTuple):
    key: str
    ours: Any
    theirs: Any


class ScoreDifference(Frozen):
    split: str
    metric: str
    a: float | None
    b: float | None
    test: Comparison | None
    note: str = ""


def differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[Difference]:
    left, right = flattened(ours), flattened(theirs)
    return [Difference(key, left.get(key), right.get(key)) for key in left | right if left.get(key) != right.get(key)]


def as_shown(value: Any, longest: int = 60) -> str:
    if isinstance(value, list) and value:
        value = ", ".join(map(as_typed, value))
    text = "none" if value is None else " ".join(as_typed(value).split())
    return text if len(text) <= longest else f"{text[: longest // 2 - 1]}…{text[-longest // 2 :]}"


def compare_origins(ours: Provenance, theirs: Provenance) -> dict[str, list[Difference]]:
    views = {"data": _data, "settings": _settings, "model": _model, "code": _code, "environment": _environment}
    shared = ours.config["datasets"].keys() & theirs.config["datasets"].keys()
    found = {name: differences(view(ours), view(theirs)) for name, view in views.items()}
    found["settings"] += differences(
        *({"datasets": {name: made.config["datasets"][name] for name in sorted(shared)}} for made in (ours, theirs))
    )
    return found


def compare_metrics(ours: Subject, theirs: Subject) -> Iterator[ScoreDifference]:
    left, right = (card.splits if card else {} for card in (ours.scorecard(), theirs.scorecard()))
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


def _data(made: Provenance) -> dict[str, Any]:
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


def _settings(made: Provenance) -> dict[str, Any]:
    return made.settings | {"plugins": made.config["plugins"]}


def _model(made: Provenance) -> dict[str, Any]:
    parents = {"resumed from": made.resumed_from, "initialised from": made.initialised_from}
    return {
        "step": made.step,
        "base weights": f"{made.weights}, {digest_value(made.weights.files)[:12]}",
        "tokenizer": f"{made.tokenizer}, {made.tokenizer.files['tokenizer.json'][:12]}",
        "labels": made.labels,
        **{relation: parent and f"{parent.identity}, step {parent.step}" for relation, parent in parents.items()},
    }


def _code(made: Provenance) -> dict[str, Any]:
    return _over_stretches(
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


def _environment(made: Provenance) -> dict[str, Any]:
    return _over_stretches(
        {
            **stretch.model_dump(include={"device", "precision", "threads"}),
            **stretch.hardware.model_dump(include={"cpu", "cuda"}),
            "Python": stretch.software.python,
            **stretch.software.packages,
        }
        for stretch in made.stretches
    )


def _over_stretches(facts: Iterator[dict[str, Any]]) -> dict[str, Any]:
    """One value, or a list of those that it had in turn."""
    seen: dict[str, dict[Any, None]] = {}
    for stretch in facts:
        for key, value in stretch.items():
            seen.setdefault(key, {})[value] = None
    return {key: list(values) if len(values) > 1 else next(iter(values)) for key, values in seen.items()}
