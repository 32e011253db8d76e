"""Validates a config document, and finds all of its mistakes in one go.

One mistake can hide others. So each invalid key is dropped or gets a placeholder, and validation is repeated.
"""

import copy
import re
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from workflow_lib.config.folds import expand_folds
from workflow_lib.config.options import find_valid_key_paths
from workflow_lib.config.problems import CheckGate, ConfigProblem, KeyPath
from workflow_lib.config.schema import Config
from workflow_lib.config.sweeps import RunsByVariant, SweepSettings, expand_sweep
from workflow_lib.config.yaml_documents import ConfigDocument
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.plugins import import_plugins

MAX_PASSES = 50
"""The most times that validation is repeated for one config."""
PLACEHOLDER = "stand-in"
"""The name that replaces an invalid model name or dataset, so that validation can continue."""
_PLACEHOLDER_DATASET = {"format": "text", "splits": dict.fromkeys(("train", "validation", "test"), __file__)}
_REQUIRED_PLACEHOLDERS: dict[KeyPath, Any] = {
    ("model",): {"name": PLACEHOLDER},
    ("model", "name"): PLACEHOLDER,
    ("task",): {"kind": "sft"},
    ("data",): {"datasets": [PLACEHOLDER]},
    ("data", "datasets"): [PLACEHOLDER],
}


_MAIN_KEYS = {"model": "name", "task": "kind", "data": "datasets", "parallel": "engine"}
"""Gives the key that a user probably meant when writing a single value in place of one of these blocks."""
_FOREIGN_KEY_NAMES = {
    "lr": "training.learning_rate",
    **dict.fromkeys(("batch_size", "gradient_accumulation_steps"), "batching.global_batch_size"),
    **dict.fromkeys(("max_length", "max_seq_length"), "batching.cutoff_len"),
    **dict.fromkeys(("num_train_epochs", "max_epochs"), "training.epochs"),
    **dict.fromkeys(("bf16", "fp16", "dtype"), "training.precision"),
    "gpus": "parallel.ranks_per_node",
}
"""Maps the names that other tools use for a setting to Shardline's key."""


class ConfigValidationResult(NamedTuple):
    """Holds a config's problems, and as much of the config as is valid."""

    config: Config | None
    """The config without its invalid keys, or None if too broken. With problems, it is fit only for further checks."""
    problems: list[ConfigProblem]
    placeholder_keys: set[KeyPath]
    """The paths of the keys whose values were replaced by placeholders. Keys that were only dropped are not listed."""


def get_plugin_names(document: ConfigDocument) -> list[str]:
    """Returns the names under `plugins` in a document that has not been validated."""
    plugins = document.content.get("plugins") or []
    return list(map(str, plugins if isinstance(plugins, list) else [plugins]))


def validate_document(document: ConfigDocument) -> ConfigValidationResult:
    """Imports the plugins, expands the sweeps and folds in place, and validates the document. Problems are returned."""
    problems, replaced = [*document.problems, *_plugin_problems(document)], set[KeyPath]()
    if "sweeps" in document.content:
        problems.append(ConfigProblem("layering", ("sweeps",), "unknown key. Give a run a `sweep` block."))
    sweeps = _expand_sweeps(document, problems)
    problems += expand_folds(document)
    content, config = copy.deepcopy(document.content) | {"sweeps": sweeps}, None
    for _ in range(MAX_PASSES):
        try:
            config = Config.model_validate(content)
            break
        except ValidationError as error:
            errors = [_to_config_problem(details) for details in error.errors()]
        problems += [problem for problem in errors if not _is_cascading_error(problem, problems, replaced)]
        content = _copy_without_aliasing(content)
        can_continue = [_drop_or_replace_key(content, problem.keys, replaced) for problem in errors]
        if not all(can_continue):
            break
    unique: dict[object, ConfigProblem] = {}
    for problem in problems:
        located = problem.with_default_location(document.locate(problem.keys) or "config")
        # The runs of a sweep share their lines, and so their mistakes: the run's name does not count.
        keys = problem.keys[2:] if problem.keys[:1] == ("runs",) else problem.keys
        unique.setdefault((located.location, keys, problem.message), located)
    return ConfigValidationResult(config, list(unique.values()), replaced)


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
    """Returns a deep copy in which the blocks that a YAML anchor shares are separate objects."""
    if isinstance(value, dict):
        return {key: _copy_without_aliasing(inner) for key, inner in value.items()}
    return list(map(_copy_without_aliasing, value)) if isinstance(value, list) else value


def _is_cascading_error(problem: ConfigProblem, earlier: list[ConfigProblem], replaced: set[KeyPath]) -> bool:
    """Returns whether a problem only results from dropping or replacing a key in an earlier pass."""
    keys, dropped = problem.keys, [other.keys for other in earlier if "given twice" not in other.message]
    if keys in dropped or any(keys[: len(prefix)] == prefix for prefix in replaced):
        return True
    if len(keys) == 2 and keys[0] == "runs" and "would train exactly" in problem.message:
        return any(other.keys[:1] == ("runs",) for other in earlier)
    needs_the_task = keys[2:] in (("validation", "metric"), ("model", "chat_template"), ("model", "system_message"))
    return needs_the_task and (*keys[:2], "task") in replaced


def _drop_or_replace_key(content: dict[str, Any], keys: KeyPath, replaced: set[KeyPath]) -> bool:
    """Removes an invalid key, or gives a required one a placeholder. Returns False if validation cannot continue."""
    if keys in ((), ("datasets",)):
        return False
    block: Any = content
    depth = 0
    while depth < len(keys) - 1 and isinstance(block.get(keys[depth]), dict):
        block, depth = block[keys[depth]], depth + 1
    if keys[depth] not in block and depth > 1 and keys[2 : depth + 1] not in _REQUIRED_PLACEHOLDERS:
        return _drop_or_replace_key(content, keys[:depth], replaced)  # a required key is missing, so drop its block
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
        dataset = content["datasets"][keys[1]]
        splits = dataset.get("splits") if keys[2:] == ("format",) else None
        kept = {"splits": splits} if splits and not dataset.get("divide") else {}
        content["datasets"][keys[1]] = _PLACEHOLDER_DATASET | kept
        replaced.add((*keys[:2], "format") if splits else keys[:2])
    else:
        block.pop(keys[-1], None)
    return True


def _to_config_problem(details: ErrorDetails, block: KeyPath = ()) -> ConfigProblem:
    """Rewrites one pydantic error as a message that ends with a fix."""
    keys = (*block, *(str(key) for key in details["loc"] if key != "[key]"))
    value = "nothing" if details["input"] is None else repr(details["input"])[:60]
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
            fix = f"Write it as `{keys[-1]}: {{{main}: ...}}`" if main else "Write a block of keys"
            why = f"should be a block of `key: value` lines, but is {value}. {fix}."
        case _:
            why = f"{details['msg'].removeprefix('Input ')}, but is {value}. Correct it, or leave it out."
    if why.startswith("unknown key.") and (paths := find_valid_key_paths(keys)):
        near = re.search(r"Did you mean ('.*')\?", why)
        why = f"unknown key at this depth. Move it to {' or '.join(paths)}{f', or write {near[1]}' if near else ''}."
    elif why.startswith("unknown key.") and keys[-1] in _FOREIGN_KEY_NAMES:
        why = f"unknown key. Use `{_FOREIGN_KEY_NAMES[keys[-1]]}`."
    return ConfigProblem(_gate_for_problem(keys, why), keys, why)


def _gate_for_problem(keys: KeyPath, why: str) -> CheckGate:
    if why.startswith("unknown key") or "should be a block" in why or keys[-1:] == ("extra",):
        return "layering"
    if keys[-1:] in (("format",), ("kind",), ("engine",)) or "there is no dataset" in why:
        return "linkage"
    return "parallelism" if {"parallel", "precision", "freeze", "lanes"} & set(keys[2:]) else "values"
