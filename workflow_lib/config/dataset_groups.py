"""Puts each group's members where a run names it, so that later code sees datasets alone."""

from typing import Any

from workflow_lib.batching.mixing import normalize_mixture
from workflow_lib.core.settings import raise_validation_errors


def expand_dataset_groups(config: Any) -> Any:
    """On the config as it was read. What is malformed is left for validation to name."""
    if not isinstance(config, dict) or not isinstance(groups := config.get("groups"), dict):
        return config
    if isinstance(datasets := config.get("datasets"), dict) and (both := [name for name in groups if name in datasets]):
        raise_validation_errors({("groups", both[0]): "is also the name of a dataset. Rename one."})
    filled = {name: _expand_members(members, groups, (name,)) for name, members in groups.items()}
    runs = config.get("runs")
    if isinstance(runs, dict):
        runs = {name: _expand_run(run, filled) for name, run in runs.items()}
    return config | {"groups": filled, "runs": runs}


def _expand_run(run: Any, groups: dict[str, Any]) -> Any:
    if not isinstance(run, dict) or not isinstance(data := run.get("data"), dict):
        return run
    filled = {"datasets": _expand_members(data["datasets"], groups, ())} if "datasets" in data else {}
    if isinstance(scored := data.get("evaluate_on"), str | list):
        filled["evaluate_on"] = _dataset_names(_expand_members(scored, groups, ()))
    return run | {"data": data | filled}


def _expand_members(members: Any, groups: dict[str, Any], within: tuple[str, ...]) -> Any:
    try:
        portions = normalize_mixture(members)
    except ValueError:
        return members
    for name in portions if isinstance(portions, dict) else ():
        if name in within:
            raise_validation_errors({("groups", name): "contains itself. Take it out of its own members."})
        if name in groups:
            portions[name] = {**portions[name], "datasets": _expand_members(groups[name], groups, (*within, name))}
    return portions


def _dataset_names(portions: Any) -> Any:
    if not isinstance(portions, dict):
        return portions if isinstance(portions, list) else []
    return [leaf for name, portion in portions.items() for leaf in _dataset_names(portion.get("datasets")) or [name]]
