"""Expands each dataset group that a run names into the group's members, so that later code sees only datasets."""

from typing import Any

from workflow_lib.batching.mixing import normalize_mixture
from workflow_lib.core.settings import raise_validation_errors


def expand_dataset_groups(config: Any) -> Any:
    """Returns the raw config with its groups expanded. Malformed parts are left for validation to report."""
    if not isinstance(config, dict) or not isinstance(groups := config.get("groups"), dict):
        return config
    datasets, runs = config.get("datasets"), config.get("runs")
    if isinstance(datasets, dict) and (clashes := [name for name in groups if name in datasets]):
        raise_validation_errors({("groups", clashes[0]): "is also the name of a dataset. Rename one."})
    expanded = {name: _expand_members(members, groups, (name,)) for name, members in groups.items()}
    if isinstance(runs, dict):
        runs = {name: _expand_run(run, expanded) for name, run in runs.items()}
    return config | {"groups": expanded, "runs": runs}


def _expand_run(run: Any, groups: dict[str, Any]) -> Any:
    if not isinstance(run, dict) or not isinstance(data := run.get("data"), dict):
        return run
    expanded = {"datasets": _expand_members(data["datasets"], groups, ())} if "datasets" in data else {}
    for key in ("evaluate_on", "apply_to"):
        if isinstance(names := data.get(key), str | list):
            expanded[key] = _dataset_names(_expand_members(names, groups, ()))
    return run | {"data": data | expanded}


def _expand_members(members: Any, groups: dict[str, Any], within: tuple[str, ...]) -> Any:
    """Returns a mixture in which each group has its members under `datasets`. `within` lists the enclosing groups."""
    try:
        mixture = normalize_mixture(members)
    except ValueError:
        return members
    for name in mixture if isinstance(mixture, dict) else ():
        if name in within:
            raise_validation_errors({("groups", name): "contains itself. Take it out of its own members."})
        if name in groups:
            mixture[name] = {**mixture[name], "datasets": _expand_members(groups[name], groups, (*within, name))}
    return mixture


def _dataset_names(mixture: Any) -> Any:
    """Returns the names of the datasets at the leaves of an expanded mixture."""
    if not isinstance(mixture, dict):
        return mixture if isinstance(mixture, list) else []
    return [leaf for name, entry in mixture.items() for leaf in _dataset_names(entry.get("datasets")) or [name]]
