"""Holds a run's patterns and parallel sizes against its model's real modules."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import nn

from workflow_lib.checks.report import CheckReport
from workflow_lib.config.problems import CheckGate, ConfigProblem
from workflow_lib.config.schema import RunSettings
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.formatting import format_count, join_with_and
from workflow_lib.models.modules import find_layer_list, freeze_modules, select_callable_modules, select_modules
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.tasks.base import Head
from workflow_lib.training.builders import apply_lora

LARGE_MODULE_FRACTION = 0.05
"""Of the model's parameters."""


def problem_from_message(category: CheckGate, run: str, message: str, default_key: str) -> ConfigProblem:
    """From a message that starts with its key. Otherwise it is of `block`."""
    keyed = re.match(r"((?:model|task|training|parallel|batching)(?:\.\w+)+):? (.*)", message, re.DOTALL)
    key, why = keyed.groups() if keyed else (default_key, message)
    return ConfigProblem(category, ("runs", run, *key.split(".")), why)


def check_modules(
    run_name: str,
    run: RunSettings,
    model: Any,
    config: dict[str, Any],
    head: Head,
    tokenizer: TokenizerMetadata,
    report: CheckReport,
) -> None:
    """It leaves the model as the run would train it: with its adapters, and frozen."""
    parallel, lora, evidence = run.parallel, run.training.lora, report.evidence["parallelism"]

    @contextmanager
    def noted() -> Iterator[None]:
        try:
            yield
        except ShardlineError as error:
            report.problems.append(
                problem_from_message("parallelism", run_name, str(error).removeprefix(f"runs.{run_name}."), "parallel")
            )

    def matches(key: str, patterns: list[str] | None, find: Callable[..., dict[str, nn.Module]]) -> list[str]:
        """One at a time, so that a dead pattern neither hides another nor hides among live ones."""
        covered: list[str] = []
        for pattern in patterns or ():
            with noted():
                covered += (found := find(model, [pattern], key))
                evidence.append(f"{run_name}: {key} '{pattern}' matches {format_count(len(found), 'module')}")
        return covered

    before = len(report.errors)
    with suppress(ShardlineError):
        report.layer_patterns[run_name] = f"{find_layer_list(model)[0]}.{{*}}"
    matches("training.lora.targets", lora.targets if lora else None, select_modules)
    if len(report.errors) == before:
        with noted():
            apply_lora(model, lora, head, tokenizer)
    frozen = matches("training.freeze", run.training.freeze, select_modules)
    with noted():
        freeze_modules(model, frozen)
    if not any(problem.keys[-1] == "wrap" for problem in _check_wrap_patterns(run_name, run, model, report, matches)):
        with noted():
            parallel.check_modules(model)
    if recomputed := matches("parallel.recompute", parallel.recompute, select_callable_modules):
        evidence += [
            f"{run_name}: not recomputed: {left}" for left in [_describe_uncovered_modules(model, recomputed)] if left
        ]
    with noted():
        parallel.check_model_config(run_name, config)
    sizes = f"{parallel.dp_size} data x {parallel.tensor_parallel_size} tensor x {parallel.pipeline_parallel_size}"
    evidence.append(
        f"{run_name}: {format_count(parallel.world_size, 'rank')} = {sizes} pipeline, in {run.training.precision} precision"
    )
    if tokenizer.added and not next(model.get_input_embeddings().parameters()).requires_grad:
        why = (
            f"adds {format_count(tokenizer.added, 'token')}, such as a chat template's, but the embeddings are frozen and "
            "cannot learn them. Start from a model that has them, or do not freeze it."
        )
        report.problems.append(ConfigProblem("values", ("runs", run_name), why, severity="warning"))


def _check_wrap_patterns(
    name: str, run: RunSettings, net: nn.Module, verdict: CheckReport, matches: Callable[..., list[str]]
) -> list[ConfigProblem]:
    if not hasattr(run.parallel, "wrap"):
        return []
    before, own = len(verdict.problems), run.parallel.wrap
    wrapped = matches(
        "parallel.wrap",
        [verdict.layer_patterns[name]] if own is None and name in verdict.layer_patterns else own,
        select_callable_modules,
    )
    problems = verdict.problems[before:]
    if not problems and (left := _describe_uncovered_modules(net, wrapped)):
        if own is None:
            verdict.evidence["parallelism"].append(f"{name}: gathered with the root: {left}")
        else:
            why = f"leaves out {left}, which every rank then gathers all at once. Add patterns for them."
            verdict.problems.append(
                ConfigProblem("parallelism", ("runs", name, "parallel", "wrap"), why, severity="warning")
            )
    return problems


def _describe_uncovered_modules(net: nn.Module, covered: list[str]) -> str:
    """The large modules that lie in none of those. A list's members count together."""
    shares: dict[str, float] = {}
    total, prefixes = sum(weight.numel() for weight in net.parameters()), tuple(f"{name}." for name in covered)
    for name, weight in net.named_parameters():
        if not name.startswith(prefixes):
            home = re.sub(r"\.\d+\..*", ".{*}", name) if re.search(r"\.\d+\.", name) else name.rpartition(".")[0]
            shares[home] = shares.get(home, 0) + weight.numel() / total
    return join_with_and([f"{name} ({share:.0%})" for name, share in shares.items() if share >= LARGE_MODULE_FRACTION])
