"""`shardline check`: all gates, on a config alone. It reads no data and no weights."""

from collections.abc import Callable, Iterable
from pathlib import Path

from workflow_lib.checks.report import CheckReport
from workflow_lib.config.problems import CheckGate, ConfigError, ConfigProblem, KeyPath
from workflow_lib.config.schema import Config
from workflow_lib.config.snapshot import ConfigSnapshot, DigestCache
from workflow_lib.config.validation import PLACEHOLDER, validate_document
from workflow_lib.config.yaml_documents import ConfigDocument
from workflow_lib.core.formatting import format_count, join_with_and
from workflow_lib.core.plugins import installed_plugins

_CHECKS_NEEDING_MODEL: tuple[CheckGate, ...] = ("assets", "parallelism", "memory")


class _NullDigestCache(DigestCache):
    def digest(
        self, file: Path, sidecar_files: Callable[[Path], Iterable[Path]] = lambda file: (), key_suffix: str = ""
    ) -> str:
        return ""


def check_config(document: ConfigDocument) -> CheckReport:
    config, problems, replaced = validate_document(document)
    verdict = CheckReport(problems)
    if config:
        _add_config_evidence(config, verdict, replaced)
        _check_files(config, verdict)
        _check_models(config, verdict, replaced)
    else:
        for gate in _CHECKS_NEEDING_MODEL:
            verdict.skipped[gate].append("the config is too broken to go on with")
    once: dict[object, ConfigProblem] = {}
    for problem in (each.with_default_location(document.locate(each.keys)) for each in verdict.problems):
        once.setdefault((problem.location, problem.keys[-1:], problem.message), problem)
    verdict.problems = sorted(once.values(), key=lambda problem: problem.line or 0)
    return verdict


def _add_config_evidence(config: Config, verdict: CheckReport, replaced: set[KeyPath]) -> None:
    if not replaced:
        names = {
            "formats": [dataset.format for dataset in config.datasets.values()],
            "tasks": [run.task.kind for run in config.runs.values()],
            "engines": [run.parallel.engine for run in config.runs.values()],
            "plugins": [*config.plugins, *installed_plugins()],
        }
        verdict.evidence["linkage"] += [
            f"{kind}: {join_with_and(sorted(set(own)))}" for kind, own in names.items() if own
        ]
        counts = f"{format_count(len(config.datasets), 'dataset')} and {format_count(len(config.runs), 'run')}"
        verdict.evidence["layering"].append(f"the keys of {counts} were held against their declarations")


def _check_files(config: Config, verdict: CheckReport) -> None:
    try:
        raw = ConfigSnapshot.from_config(config, _NullDigestCache()).raw
    except ConfigError as error:
        verdict.problems += error.problems
        return
    for name, splits in raw.items():
        files = {file.name: file.is_download for split in splits.values() for file in split}
        local = [file for file, is_download in files.items() if not is_download]
        if name != PLACEHOLDER and local:
            verdict.evidence["assets"].append(
                f"{name}: found {join_with_and(local[:3])}{' and more' * (len(local) > 3)}"
            )
        if len(local) < len(files):
            verdict.evidence["assets"].append(
                f"{name}: `fetch` will try {format_count(len(files) - len(local), 'download')}"
            )


def _check_models(config: Config, verdict: CheckReport, replaced: set[KeyPath]) -> None:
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
        if broken & set(config.run_lineage(name)):
            for gate in _CHECKS_NEEDING_MODEL:
                verdict.skipped[gate].append(f"{name}: its model or task must be mended first")
        elif alike not in seen:
            seen.add(alike)
            checker.check(name)
