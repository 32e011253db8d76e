"""Finds every mistake in a config. One mistake can hide others, so each is set aside and the rest tried again."""

import copy
import re
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from workflow_lib.config.documents import Document
from workflow_lib.config.options import homes_of
from workflow_lib.config.problems import Gate, Keys, Problem
from workflow_lib.config.schema import Config
from workflow_lib.config.sweeps import Cells, SweepSettings, expand_sweep
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.plugins import import_plugins

MOST_PASSES = 50
STAND_IN = "stand-in"
"""Takes the place of a broken name or dataset."""
_ANY_DATA = {"format": "text", "splits": dict.fromkeys(("train", "validation", "test"), __file__)}
_REQUIRED: dict[Keys, Any] = {
    ("model",): {"name": STAND_IN},
    ("model", "name"): STAND_IN,
    ("task",): {"kind": "sft"},
    ("data",): {"datasets": [STAND_IN]},
    ("data", "datasets"): [STAND_IN],
}


_MAIN_KEYS = {"model": "name", "task": "kind", "data": "datasets", "parallel": "engine"}
_OTHER_NAMES = {
    "lr": "training.learning_rate",
    "batch_size": "batching.global_batch_size",
    "gradient_accumulation_steps": "batching.global_batch_size",
    **dict.fromkeys(("max_length", "max_seq_length"), "batching.cutoff_len"),
    **dict.fromkeys(("num_train_epochs", "max_epochs"), "training.epochs"),
    **dict.fromkeys(("bf16", "fp16", "dtype"), "training.precision"),
    "gpus": "parallel.ranks_per_node",
}
"""What other tools call a setting."""


class Examined(NamedTuple):
    config: Config | None
    """What is left without the mistakes. It is only fit for further checks, unless there were none."""
    problems: list[Problem]
    replaced: set[Keys]
    """The keys that have a stand-in."""


def plugins_of(document: Document) -> list[str]:
    plugins = document.content.get("plugins") or []
    return list(map(str, plugins if isinstance(plugins, list) else [plugins]))


def examine(document: Document) -> Examined:
    """Expands the document's sweeps, in place."""
    problems, replaced = [*document.problems, *_plugin_problems(document)], set[Keys]()
    if "sweeps" in document.content:
        problems.append(Problem("layering", ("sweeps",), "unknown key. Give a run a `sweep` block."))
    sweeps = _expand_sweeps(document, problems)
    content, config = copy.deepcopy(document.content) | {"sweeps": sweeps}, None
    for _ in range(MOST_PASSES):
        try:
            config = Config.model_validate(content)
            break
        except ValidationError as error:
            found = [_problem(details) for details in error.errors()]
        problems += [each for each in found if not _follows_from_others(each, problems, replaced)]
        content = _unshared(content)
        goes_on = [_set_aside(content, each.keys, replaced) for each in found]
        if not all(goes_on):
            break
    once: dict[object, Problem] = {}
    for problem in (each.at(document.place(each.keys) or "config") for each in problems):
        # The cells of a sweep share their lines, and so their mistakes.
        once.setdefault((problem.place, problem.keys[2 * (problem.keys[:1] == ("runs",)) :], problem.message), problem)
    return Examined(config, list(once.values()), replaced)


def _plugin_problems(document: Document) -> list[Problem]:
    problems = []
    for names in [[], *([name] for name in plugins_of(document))]:
        try:
            import_plugins(names)
        except ShardlineError as error:
            problems.append(Problem("linkage", ("plugins",), str(error).removeprefix("plugins: ")))
    return problems


def _expand_sweeps(document: Document, problems: list[Problem]) -> dict[str, Cells]:
    runs, sweeps = document.content.get("runs"), {}
    for name, run in runs.items() if isinstance(runs, dict) else ():
        if isinstance(run, dict) and run.get("sweep") is not None:
            try:
                sweeps[name] = expand_sweep(document, name, SweepSettings.model_validate(run["sweep"]))
            except ValidationError as error:
                problems += [_problem(details, ("runs", name, "sweep")) for details in error.errors()]
                document.content["runs"][name] = run | {"sweep": None}
    return sweeps


def _unshared(value: Any) -> Any:
    """YAML's anchors make blocks that are one object."""
    if isinstance(value, dict):
        return {key: _unshared(inner) for key, inner in value.items()}
    return list(map(_unshared, value)) if isinstance(value, list) else value


def _follows_from_others(problem: Problem, earlier: list[Problem], replaced: set[Keys]) -> bool:
    keys, set_aside = problem.keys, [each for each in earlier if "given twice" not in each.message]
    if any(keys[: len(each)] == each for each in replaced) or any(keys == each.keys for each in set_aside):
        return True
    if len(keys) == 2 and keys[0] == "runs" and "would train exactly" in problem.message:
        return any(each.keys[:1] == ("runs",) for each in earlier)
    needs_the_task = keys[2:] in (("validation", "metric"), ("model", "chat_template"), ("model", "system_message"))
    return needs_the_task and (*keys[:2], "task") in replaced


def _set_aside(content: dict[str, Any], keys: Keys, replaced: set[Keys]) -> bool:
    """False where nothing is left to go on with."""
    if keys in ((), ("datasets",)):
        return False
    block: Any = content
    depth = 0
    while depth < len(keys) - 1 and isinstance(block.get(keys[depth]), dict):
        block, depth = block[keys[depth]], depth + 1
    if keys[depth] not in block and depth > 1 and keys[2 : depth + 1] not in _REQUIRED:
        return _set_aside(content, keys[:depth], replaced)  # it is required, so its block goes
    keys, section = keys[: depth + 1], keys[0]
    if section == "runs" and (keys[2:] == ("task", "kind") or keys[2:4] == ("data", "datasets")):
        keys = keys[: 3 if keys[2] == "task" else 4]
        block = content["runs"][keys[1]] if keys[2] == "task" else content["runs"][keys[1]]["data"]
    if section == "runs" and keys[2:] in _REQUIRED and keys not in replaced:
        block[keys[-1]] = copy.deepcopy(_REQUIRED[keys[2:]])
        with suppress(TypeError, KeyError):
            content["datasets"][STAND_IN] = _ANY_DATA
        replaced.add(keys)
    elif section == "datasets" and keys[2:3] in ((), ("format",), ("splits",)) and keys[:2] not in replaced:
        given = content["datasets"][keys[1]]
        splits = given.get("splits") if keys[2:] == ("format",) else None
        content["datasets"][keys[1]] = _ANY_DATA | ({"splits": splits} if splits and not given.get("divide") else {})
        replaced.add((*keys[:2], "format") if splits else keys[:2])
    else:
        block.pop(keys[-1], None)
    return True


def _problem(details: ErrorDetails, block: Keys = ()) -> Problem:
    keys = (*block, *(str(key) for key in details["loc"] if key != "[key]"))
    given = "nothing" if details["input"] is None else repr(details["input"])[:60]
    match details["type"]:
        case "refused":
            why = details["msg"]
        case "missing":
            why = "is required. Add it."
        case "value_error":
            why = f"{details['msg'].removeprefix('Value error, ')}."
        case "string_pattern_mismatch" if details["loc"][-1] == "[key]":
            why = "is not a usable name. Use letters, digits, `_` and `-`, and start with a letter or digit."
        case "model_type" | "dict_type" | "model_attributes_type":
            main = _MAIN_KEYS.get(keys[-1] if keys else "")
            fix = f"Write it as `{keys[-1]}: {{{main}: ...}}`" if main else "Write it so"
            why = f"should be a block of `key: value` lines, but is {given}. {fix}."
        case _:
            why = f"{details['msg'].removeprefix('Input ')}, but is {given}. Correct it, or leave it out."
    if why.startswith("unknown key.") and (homes := homes_of(keys)):
        near = re.search(r"Did you mean ('.*')\?", why)
        why = f"unknown key at this depth. Move it to {' or '.join(homes)}{f', or write {near[1]}' if near else ''}."
    elif why.startswith("unknown key.") and keys[-1] in _OTHER_NAMES:
        why = f"unknown key. Use `{_OTHER_NAMES[keys[-1]]}`."
    return Problem(_gate(keys, why), keys, why)


def _gate(keys: Keys, why: str) -> Gate:
    if why.startswith("unknown key") or "should be a block" in why or keys[-1:] == ("extra",):
        return "layering"
    if keys[-1:] in (("format",), ("kind",), ("engine",)) or "there is no dataset" in why:
        return "linkage"
    return "parallelism" if {"parallel", "precision", "freeze", "lanes"} & set(keys[2:]) else "values"
