"""Checks a run's module patterns (LoRA, freeze, wrap, recompute) and parallel sizes against its model's modules."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import nn

from workflow_lib.checks.report import CheckReport
from workflow_lib.config.problems import CheckGate, ConfigProblem
from workflow_lib.config.run_settings import RunSettings
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.formatting import format_count, join_with_and
from workflow_lib.models.modules import find_layer_list, freeze_modules, select_callable_modules, select_modules
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.tasks.base import Head
from workflow_lib.training.builders import apply_lora

LARGE_MODULE_FRACTION = 0.05
"""A module that no pattern covers is reported if it has at least this fraction of the model's parameters."""


def problem_from_message(category: CheckGate, run: str, message: str, default_key: str) -> ConfigProblem:
    """Turns an error message into a problem at the run's key that starts the message, or else at `default_key`.

    `run` is the run's name. Keys are dotted and relative to the run's block, as in `training.lora.targets`.
    """
    match = re.match(r"((?:model|task|training|parallel|batching)(?:\.\w+)+):? (.*)", message, re.DOTALL)
    key, why = match.groups() if match else (default_key, message)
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
    """Adds to `report` what each pattern matches, and every pattern or parallel size that does not fit the model.

    It also sets the run's entry in `report.layer_patterns`, and warns of added tokens that frozen embeddings cannot
    learn. `config` is the Hugging Face config. `head` describes the task's output layer. The model is changed as
    training would change it: LoRA is added, and modules are frozen.
    """
    parallel, lora, evidence = run.parallel, run.training.lora, report.evidence["parallelism"]

    @contextmanager
    def report_errors() -> Iterator[None]:
        try:
            yield
        except ShardlineError as error:
            message = str(error).removeprefix(f"runs.{run_name}.")
            report.problems.append(problem_from_message("parallelism", run_name, message, "parallel"))

    def match_patterns(key: str, patterns: list[str] | None, select: Callable[..., dict[str, nn.Module]]) -> list[str]:
        """Returns the matched modules' names. Each pattern is tried alone, so that every unmatched one is reported."""
        names: list[str] = []
        for pattern in patterns or ():
            with report_errors():
                matched = select(model, [pattern], key)
                names += matched
                evidence.append(f"{run_name}: {key} '{pattern}' matches {format_count(len(matched), 'module')}")
        return names

    num_errors = len(report.errors)
    with suppress(ShardlineError):
        report.layer_patterns[run_name] = f"{find_layer_list(model)[0]}.{{*}}"
    match_patterns("training.lora.targets", lora.targets if lora else None, select_modules)
    if len(report.errors) == num_errors:
        with report_errors():
            apply_lora(model, lora, head, tokenizer)
    frozen = match_patterns("training.freeze", run.training.freeze, select_modules)
    with report_errors():
        freeze_modules(model, frozen)
    wrap_problems = _check_wrap_patterns(run_name, run, model, report, match_patterns)
    if not any(problem.keys[-1] == "wrap" for problem in wrap_problems):
        with report_errors():
            parallel.check_modules(model)
    recomputed = match_patterns("parallel.recompute", parallel.recompute, select_callable_modules)
    if recomputed and (uncovered := _describe_uncovered_modules(model, recomputed)):
        evidence.append(f"{run_name}: not recomputed: {uncovered}")
    with report_errors():
        parallel.check_model_config(run_name, config)
    ranks = format_count(parallel.world_size, "rank")
    sizes = f"{parallel.dp_size} data x {parallel.tensor_parallel_size} tensor x {parallel.pipeline_parallel_size}"
    evidence.append(f"{run_name}: {ranks} = {sizes} pipeline, in {run.training.precision} precision")
    if tokenizer.added and not next(model.get_input_embeddings().parameters()).requires_grad:
        why = f"adds {format_count(tokenizer.added, 'token')}, such as a chat template's, but the embeddings are frozen"
        why += " and cannot learn them. Start from a model that has these tokens, or do not freeze the embeddings."
        report.problems.append(ConfigProblem("values", ("runs", run_name), why, severity="warning"))


def _check_wrap_patterns(
    name: str, run: RunSettings, model: Any, report: CheckReport, match_patterns: Callable[..., list[str]]
) -> list[ConfigProblem]:
    """Reports the large modules that FSDP2's `wrap` leaves out. Returns the problems of the patterns themselves."""
    if not hasattr(run.parallel, "wrap"):
        return []
    num_problems, wrap = len(report.problems), run.parallel.wrap
    patterns = [report.layer_patterns[name]] if wrap is None and name in report.layer_patterns else wrap
    wrapped = match_patterns("parallel.wrap", patterns, select_callable_modules)
    # Such a task calls the embeddings itself, before FSDP would gather a module around them.
    if run.task.changes_embeddings or run.task.modalities:
        embeddings = model.get_input_embeddings()
        for path in wrapped:
            if (unit := model.get_submodule(path)) is not embeddings and embeddings in unit.modules():
                why = f"'{path}' holds the input embeddings, which this task uses first. Name the modules inside it."
                report.problems.append(ConfigProblem("parallelism", ("runs", name, "parallel", "wrap"), why))
    problems = report.problems[num_problems:]
    if not problems and (uncovered := _describe_uncovered_modules(model, wrapped)):
        if wrap is None:
            report.evidence["parallelism"].append(f"{name}: gathered with the root: {uncovered}")
        else:
            why = f"leaves out {uncovered}, which every rank then gathers all at once. Add patterns for these modules."
            keys = ("runs", name, "parallel", "wrap")
            report.problems.append(ConfigProblem("parallelism", keys, why, severity="warning"))
    return problems


def _describe_uncovered_modules(model: nn.Module, covered: list[str]) -> str:
    """Names the large modules that are outside all `covered` modules. The members of a module list count as one."""
    shares = defaultdict[str, float](float)
    total, prefixes = sum(weight.numel() for weight in model.parameters()), tuple(f"{name}." for name in covered)
    for name, weight in model.named_parameters():
        if not name.startswith(prefixes):
            module = re.sub(r"\.\d+\..*", ".{*}", name) if re.search(r"\.\d+\.", name) else name.rpartition(".")[0]
            shares[module] += weight.numel() / total
    return join_with_and([f"{name} ({share:.0%})" for name, share in shares.items() if share >= LARGE_MODULE_FRACTION])
