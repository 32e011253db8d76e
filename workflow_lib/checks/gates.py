"""`shardline check`: all gates, on a config alone. It reads no data and no weights."""

from collections.abc import Callable, Iterable
from pathlib import Path

from workflow_lib.checks.verdict import Verdict
from workflow_lib.config.documents import Document
from workflow_lib.config.examining import STAND_IN, examine
from workflow_lib.config.problems import ConfigError, Gate, Keys, Problem
from workflow_lib.config.schema import Config
from workflow_lib.config.snapshot import DigestCache, Snapshot
from workflow_lib.core.plugins import installed_plugins
from workflow_lib.core.units import in_words, plural

_NEED_THE_MODEL: tuple[Gate, ...] = ("assets", "parallelism", "memory")


class _NoDigests(DigestCache):
    def digest(self, file: Path, companions: Callable[[Path], Iterable[Path]] = lambda file: (), use: str = "") -> str:
        return ""


def check_config(document: Document) -> Verdict:
    config, problems, replaced = examine(document)
    verdict = Verdict(problems)
    if config:
        _describe(config, verdict, replaced)
        _check_files(config, verdict)
        _check_models(config, verdict, replaced)
    else:
        for gate in _NEED_THE_MODEL:
            verdict.not_run[gate].append("the config is too broken to go on with")
    once: dict[object, Problem] = {}
    for problem in (each.at(document.place(each.keys)) for each in verdict.problems):
        once.setdefault((problem.place, problem.keys[-1:], problem.message), problem)
    verdict.problems = sorted(once.values(), key=lambda problem: problem.line or 0)
    return verdict


def _describe(config: Config, verdict: Verdict, replaced: set[Keys]) -> None:
    if not replaced:
        names = {
            "formats": [dataset.format for dataset in config.datasets.values()],
            "tasks": [run.task.kind for run in config.runs.values()],
            "engines": [run.parallel.engine for run in config.runs.values()],
            "plugins": [*config.plugins, *installed_plugins()],
        }
        verdict.evidence["linkage"] += [f"{kind}: {in_words(sorted(set(own)))}" for kind, own in names.items() if own]
        counts = f"{plural(len(config.datasets), 'dataset')} and {plural(len(config.runs), 'run')}"
        verdict.evidence["layering"].append(f"the keys of {counts} were held against their declarations")


def _check_files(config: Config, verdict: Verdict) -> None:
    try:
        raw = Snapshot.take(config, _NoDigests()).raw
    except ConfigError as error:
        verdict.problems += error.problems
        return
    for name, splits in raw.items():
        files = {file.name: file.is_download for split in splits.values() for file in split}
        local = [file for file, is_download in files.items() if not is_download]
        if name != STAND_IN and local:
            verdict.evidence["assets"].append(f"{name}: found {in_words(local[:3])}{' and more' * (len(local) > 3)}")
        if len(local) < len(files):
            verdict.evidence["assets"].append(f"{name}: `fetch` will try {plural(len(files) - len(local), 'download')}")


def _check_models(config: Config, verdict: Verdict, replaced: set[Keys]) -> None:
    broken = {keys[1] for keys in replaced if keys[0] == "runs" and keys[2] != "data"}
    broken |= {
        problem.keys[1] for problem in verdict.errors if problem.gate == "assets" and "model" in problem.keys[2:]
    }
    seen: set[str] = set()
    if config.runs:
        from workflow_lib.checks.model import ModelChecker

        checker = ModelChecker(config, verdict)
    for name, run in config.runs.items():
        alike = run.model_dump_json(exclude={"data": True, "training": {"seed", "learning_rate"}})
        if broken & set(config.line_of(name)):
            for gate in _NEED_THE_MODEL:
                verdict.not_run[gate].append(f"{name}: its model or task must be mended first")
        elif alike not in seen:
            seen.add(alike)
            checker.check(name)
