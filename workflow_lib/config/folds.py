"""Adds a run for each fold of a run that sets `data.folds`, so that later code sees only ordinary runs."""

import copy

from workflow_lib.config.problems import ConfigProblem
from workflow_lib.config.yaml_documents import ConfigDocument

MAX_FOLDS = 20


def name_fold_run(run: str, fold: int) -> str:
    """Returns the name of the run that trains without one fold, counted from 1."""
    return f"{run}.fold-{fold}"


def expand_folds(document: ConfigDocument) -> list[ConfigProblem]:
    """Adds the folds' runs to the document, after their own run. Their keys keep that run's lines, for errors."""
    if not isinstance(runs := document.content.get("runs"), dict):
        return []
    expanded, problems = {}, []
    for run, block in runs.items():
        expanded[run] = block
        data = block.get("data") if isinstance(block, dict) else None
        if not isinstance(data, dict) or data.get("fold") or data.get("folds") not in range(2, MAX_FOLDS + 1):
            continue
        locations = {keys[2:]: location for keys, location in document.locations.items() if keys[:2] == ("runs", run)}
        for fold in range(1, int(data["folds"]) + 1):
            if (name := name_fold_run(run, fold)) in runs:
                problems.append(ConfigProblem("values", ("runs", name), f"is also a fold of '{run}'. Rename it."))
                continue
            expanded[name] = copy.deepcopy(block | {"data": data | {"fold": fold}})
            document.locations |= {("runs", name, *keys): location for keys, location in locations.items()}
    document.content["runs"] = expanded
    return problems
