"""Finds every mistake in a config. One mistake can hide others, so each is set aside and the rest tried again."""

import copy
import re
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from workflow_lib.config.options import find_valid_key_paths
from workflow_lib.config.problems import CheckGate, ConfigProblem, KeyPath
from workflow_lib.config.schema import Config
from workflow_lib.config.sweeps import RunsByVariant, SweepSettings, expand_sweep
from workflow_lib.config.yaml_documents import ConfigDocument
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.plugins import import_plugins

MAX_PASSES = 50
PLACEHOLDER = "stand-in"
"""Takes the place of a broken name or dataset."""
_PLACEHOLDER_DATASET = {"format": "text", "splits": dict.fromkeys(("train", "validation", "test"), __file__)}
_REQUIRED_PLACEHOLDERS: dict[KeyPath, Any] = {
    ("model",): {"name": PLACEHOLDER},
    ("model", "name"): PLACEHOLDER,
    ("task",): {"kind": "sft"},
    ("data",): {"datasets": [PLACEHOLDER]},
    ("data", "datasets"): [PLACEHOLDER],
}


_MAIN_KEYS = {"model": "name", "task": "kind", "data": "datasets", "parallel": "engine"}
_FOREIGN_KEY_NAMES = {
    "lr": "training.learning_rate",
    "batch_size": "batching.global_batch_size",
    "gradient_accumulation_steps": "batching.global_batch_size",
    **dict.fromkeys(("max_length", "max_seq_length"), "batching.cutoff_len"),
    **dict.fromkeys(("num_train_epochs", "max_epochs"), "training.epochs"),
    **dict.fromkeys(("bf16", "fp16", "dtype"), "training.precision"),
    "gpus": "parallel.ranks_per_node",
}
"""What other tools call a setting."""


class ConfigValidationResult(NamedTuple):
    config: Config | None
    """What is left without the mistakes. It is only fit for further checks, unless there were none."""
    problems: list[ConfigProblem]
    placeholder_keys: set[KeyPath]
    """The keys that have a stand-in."""


def get_plugin_names(document: ConfigDocument) -> list[str]:
    plugins = document.content.get("plugins") or []
    return list(map(str, plugins if isinstance(plugins, list) else [plugins]))


def validate_document(document: ConfigDocument) -> ConfigValidationResult:
    """Expands the document's sweeps, in place."""
    problems, replaced = [*document.problems, *_plugin_problems(document)], set[KeyPath]()
    if "sweeps" in document.content:
        problems.append(ConfigProblem("layering", ("sweeps",), "unknown key. Give a run a `sweep` block."))
    sweeps = _expand_sweeps(document, problems)
    content, config = copy.deepcopy(document.content) | {"sweeps": sweeps}, None
    for _ in range(MAX_PASSES):
        try:
            config = Config.model_validate(content)
            break
        except ValidationError as error:
            found = [_to_config_problem(details) for details in error.errors()]
        problems += [each for each in found if not _is_cascading_error(each, problems, replaced)]
        content = _copy_without_aliasing(content)
        goes_on = [_drop_or_replace_key(content, each.keys, replaced) for each in found]
        if not all(goes_on):
            break
    once: dict[object, ConfigProblem] = {}
    for problem in (each.with_default_location(document.locate(each.keys) or "config") for each in problems):
        # The cells of a sweep share their lines, and so their mistakes.
        once.setdefault(
            (problem.location, problem.keys[2 * (problem.keys[:1] == ("runs",)) :], problem.message), problem
        )
    return ConfigValidationResult(config, list(once.values()), replaced)


def _plugin_problems(document: ConfigDocument) -> list[ConfigProblem]:
    problems = []
    for names in [[], *([name] for name in get_plugin_names(document))]:
        try:
            import_plugins(names)
        except ShardlineError as error:
            problems.append(ConfigProblem("linkage", ("plugins",), str(error).removeprefix("plugins: ")))
    return problems


def _expand_sweeps(document: ConfigDocument, problems: list[ConfigProblem]) -> dict[str, RunsByVariant]:
    runs, sweeps = document.content.get("runs"), {}
    for name, run in runs.items() if isinstance(runs, dict) else ():
        if isinstance(run, dict) and run.get("sweep") is not None:
            try:
                sweeps[name] = expand_sweep(document, name, SweepSettings.model_validate(run["sweep"]))
            except ValidationError as error:
                problems += [_to_config_problem(details, ("runs", name, "sweep")) for details in error.errors()]
                document.content["runs"][name] = run | {"sweep": None}
    return sweeps


def _copy_without_aliasing(value: Any) -> Any:
    """YAML's anchors make blocks that are one object."""
    if isinstance(value, dict):
        return {key: _copy_without_aliasing(inner) for key, inner in value.items()}
    return list(map(_copy_without_aliasing, value)) if isinstance(value, list) else value


def _is_cascading_error(problem: ConfigProblem, earlier: list[ConfigProblem], replaced: set[KeyPath]) -> bool:
    keys, set_aside = problem.keys, [each for each in earlier if "given twice" not in each.message]
    if any(keys[: len(each)] == each for each in replaced) or any(keys == each.keys for each in set_aside):
        return True
    if len(keys) == 2 and keys[0] == "runs" and "would train exactly" in problem.message:
        return any(each.keys[:1] == ("runs",) for each in earlier)
    needs_the_task = keys[2:] in (("validation", "metric"), ("model", "chat_template"), ("model", "system_message"))
    return needs_the_task and (*keys[:2], "task") in replaced


def _drop_or_replace_key(content: dict[str, Any], keys: KeyPath, replaced: set[KeyPath]) -> bool:
    """False where nothing is left to go on with."""
    if keys in ((), ("datasets",)):
        return False
    block: Any = content
    depth = 0
    while depth < len(keys) - 1 and isinstance(block.get(keys[depth]), dict):
        block, depth = block[keys[depth]], depth + 1
    if keys[depth] not in block and depth > 1 and keys[2 : depth + 1] not in _REQUIRED_PLACEHOLDERS:
        return _drop_or_replace_key(content, keys[:depth], replaced)  # it is required, so its block goes
    keys, section = keys[: depth + 1], keys[0]
    if section == "runs" and (keys[2:] == ("task", "kind") or keys[2:4] == ("data", "datasets")):
        keys = keys[: 3 if keys[2] == "task" else 4]
        block = content["runs"][keys[1]] if keys[2] == "task" else content["runs"][keys[1]]["data"]
    if section == "runs" and keys[2:] in _REQUIRED_PLACEHOLDERS and keys not in replaced:
        block[keys[-1]] = copy.deepcopy(_REQUIRED_PLACEHOLDERS[keys[2:]])
        with suppress(TypeError, KeyError):
            content["datasets"][PLACEHOLDER] = _PLACEHOLDER_DATASET
        replaced.add(keys)
    elif section == "datasets" and keys[2:3] in ((), ("format",), ("splits",)) and keys[:2] not in replaced:
        given = content["datasets"][keys[1]]
        splits = given.get("splits") if keys[2:] == ("format",) else None
        content["datasets"][keys[1]] = _PLACEHOLDER_DATASET | (
            {"splits": splits} if splits and not given.get("divide") else {}
        )
        replaced.add((*keys[:2], "format") if splits else keys[:2])
    else:
        block.pop(keys[-1], None)
    return True


def _to_config_problem(details: ErrorDetails, block: KeyPath = ()) -> ConfigProblem:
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
    if why.startswith("unknown key.") and (homes := find_valid_key_paths(keys)):
        near = re.search(r"Did you mean ('.*')\?", why)
        why = f"unknown key at this depth. Move it to {' or '.join(homes)}{f', or write {near[1]}' if near else ''}."
    elif why.startswith("unknown key.") and keys[-1] in _FOREIGN_KEY_NAMES:
        why = f"unknown key. Use `{_FOREIGN_KEY_NAMES[keys[-1]]}`."
    return ConfigProblem(_gate_for_problem(keys, why), keys, why)


def _gate_for_problem(keys: KeyPath, why: str) -> CheckGate:
    if why.startswith("unknown key") or "should be a block" in why or keys[-1:] == ("extra",):
        return "layering"
    if keys[-1:] in (("format",), ("kind",), ("engine",)) or "there is no dataset" in why:
        return "linkage"
    return "parallelism" if {"parallel", "precision", "freeze", "lanes"} & set(keys[2:]) else "values"
