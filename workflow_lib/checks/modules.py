"""Holds a run's patterns and parallel sizes against its model's real modules."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import nn

from workflow_lib.checks.verdict import Verdict
from workflow_lib.config.problems import Gate, Problem
from workflow_lib.config.schema import RunSettings
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.units import in_words, plural
from workflow_lib.models.modules import freeze, layer_stack, select, select_running
from workflow_lib.models.settings import TokenizerReceipt
from workflow_lib.tasks.base import Head
from workflow_lib.training.assembly import adapt

LARGE_SHARE = 0.05
"""Of the model's parameters."""


def as_problem(gate: Gate, run: str, message: str, block: str) -> Problem:
    """From a message that starts with its key. Otherwise it is of `block`."""
    keyed = re.match(r"((?:model|task|training|parallel|batching)(?:\.\w+)+):? (.*)", message, re.DOTALL)
    key, why = keyed.groups() if keyed else (block, message)
    return Problem(gate, ("runs", run, *key.split(".")), why)


def check_modules(
    name: str,
    run: RunSettings,
    net: Any,
    config: dict[str, Any],
    head: Head,
    tokenizer: TokenizerReceipt,
    verdict: Verdict,
) -> None:
    """It leaves the model as the run would train it: with its adapters, and frozen."""
    parallel, lora, evidence = run.parallel, run.training.lora, verdict.evidence["parallelism"]

    @contextmanager
    def noted() -> Iterator[None]:
        try:
            yield
        except ShardlineError as error:
            verdict.problems.append(
                as_problem("parallelism", name, str(error).removeprefix(f"runs.{name}."), "parallel")
            )

    def matches(key: str, patterns: list[str] | None, find: Callable[..., dict[str, nn.Module]]) -> list[str]:
        """One at a time, so that a dead pattern neither hides another nor hides among live ones."""
        covered: list[str] = []
        for pattern in patterns or ():
            with noted():
                covered += (found := find(net, [pattern], key))
                evidence.append(f"{name}: {key} '{pattern}' matches {plural(len(found), 'module')}")
        return covered

    before = len(verdict.errors)
    with suppress(ShardlineError):
        verdict.layers[name] = f"{layer_stack(net)[0]}.{{*}}"
    matches("training.lora.targets", lora.targets if lora else None, select)
    if len(verdict.errors) == before:
        with noted():
            adapt(net, lora, head, tokenizer)
    frozen = matches("training.freeze", run.training.freeze, select)
    with noted():
        freeze(net, frozen)
    if not any(problem.keys[-1] == "wrap" for problem in _wrap_problems(name, run, net, verdict, matches)):
        with noted():
            parallel.check_modules(net)
    if recomputed := matches("parallel.recompute", parallel.recompute, select_running):
        evidence += [f"{name}: not recomputed: {left}" for left in [_uncovered(net, recomputed)] if left]
    with noted():
        parallel.check_model(name, config)
    sizes = f"{parallel.data_ranks} data x {parallel.tensor_parallel_size} tensor x {parallel.pipeline_parallel_size}"
    evidence.append(
        f"{name}: {plural(parallel.ranks, 'rank')} = {sizes} pipeline, in {run.training.precision} precision"
    )
    if tokenizer.added and not next(net.get_input_embeddings().parameters()).requires_grad:
        why = (
            f"adds {plural(tokenizer.added, 'token')}, such as a chat template's, but the embeddings are frozen and "
            "cannot learn them. Start from a model that has them, or do not freeze it."
        )
        verdict.problems.append(Problem("values", ("runs", name), why, severity="warning"))


def _wrap_problems(
    name: str, run: RunSettings, net: nn.Module, verdict: Verdict, matches: Callable[..., list[str]]
) -> list[Problem]:
    if not hasattr(run.parallel, "wrap"):
        return []
    before, own = len(verdict.problems), run.parallel.wrap
    wrapped = matches(
        "parallel.wrap", [verdict.layers[name]] if own is None and name in verdict.layers else own, select_running
    )
    problems = verdict.problems[before:]
    if not problems and (left := _uncovered(net, wrapped)):
        if own is None:
            verdict.evidence["parallelism"].append(f"{name}: gathered with the root: {left}")
        else:
            why = f"leaves out {left}, which every rank then gathers all at once. Add patterns for them."
            verdict.problems.append(Problem("parallelism", ("runs", name, "parallel", "wrap"), why, severity="warning"))
    return problems


def _uncovered(net: nn.Module, covered: list[str]) -> str:
    """The large modules that lie in none of those. A list's members count together."""
    shares: dict[str, float] = {}
    total, prefixes = sum(weight.numel() for weight in net.parameters()), tuple(f"{name}." for name in covered)
    for name, weight in net.named_parameters():
        if not name.startswith(prefixes):
            home = re.sub(r"\.\d+\..*", ".{*}", name) if re.search(r"\.\d+\.", name) else name.rpartition(".")[0]
            shares[home] = shares.get(home, 0) + weight.numel() / total
    return in_words([f"{name} ({share:.0%})" for name, share in shares.items() if share >= LARGE_SHARE])
