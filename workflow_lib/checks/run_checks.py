"""Runs every check of `shardline check` on a config. It reads no data and no weights."""

from collections.abc import Sequence
from pathlib import Path

from workflow_lib.checks.report import CheckReport
from workflow_lib.config.problems import CheckGate, ConfigError, ConfigProblem, KeyPath
from workflow_lib.config.raw_inputs import DigestCache, RawInput
from workflow_lib.config.schema import Config
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.config.validation import PLACEHOLDER, validate_document
from workflow_lib.config.yaml_documents import ConfigDocument
from workflow_lib.core.formatting import format_count, join_with_and
from workflow_lib.core.plugins import installed_plugins
from workflow_lib.formats.base import DatasetSettings

_CHECKS_NEEDING_MODEL: tuple[CheckGate, ...] = ("assets", "parallelism", "memory")


class _NullDigestCache(DigestCache):
    """Hashes nothing, so that a snapshot finds the raw files without reading them."""

    def describe(self, files: Sequence[Path], dataset: DatasetSettings) -> list[RawInput]:
        """Returns an entry with an empty digest for each file, without opening any."""
        return [RawInput(name=str(file), sha256="", size=file.stat().st_size) for file in files]


def check_config(document: ConfigDocument) -> CheckReport:
    """Checks a config's keys, files and models, and returns every problem once, in the order of the config's lines."""
    config, problems, replaced = validate_document(document)  # invalid keys are replaced, so that checking can go on
    report = CheckReport(problems)
    if config:
        if not replaced:
            _add_config_evidence(config, report)
        _check_files(config, report)
        _check_models(config, report, replaced)
    else:
        for category in _CHECKS_NEEDING_MODEL:
            report.skipped[category].append("the config is too broken to go on with")
    unique: dict[object, ConfigProblem] = {}
    for problem in (problem.with_default_location(document.locate(problem.keys)) for problem in report.problems):
        unique.setdefault((problem.location, problem.keys[-1:], problem.message), problem)
    report.problems = sorted(unique.values(), key=lambda problem: problem.line or 0)
    return report


def _add_config_evidence(config: Config, report: CheckReport) -> None:
    used: dict[str, set[str]] = {
        "formats": {dataset.format for dataset in config.datasets.values()},
        "tasks": {run.task.kind for run in config.runs.values()},
        "engines": {run.parallel.engine for run in config.runs.values()},
        "plugins": {*config.plugins, *installed_plugins()},
    }
    report.evidence["linkage"] += [f"{kind}: {join_with_and(sorted(names))}" for kind, names in used.items() if names]
    counts = f"{format_count(len(config.datasets), 'dataset')} and {format_count(len(config.runs), 'run')}"
    report.evidence["layering"].append(f"the keys of {counts} were checked against their declarations")


def _check_files(config: Config, report: CheckReport) -> None:
    try:
        raw = ConfigSnapshot.from_config(config, _NullDigestCache()).raw
    except ConfigError as error:
        report.problems += error.problems
        return
    for name, splits in raw.items():
        files = {file.name: file.is_download for split in splits.values() for file in split}
        local = [file for file, is_download in files.items() if not is_download]
        if name != PLACEHOLDER and local:
            more = " and more" if len(local) > 3 else ""
            report.evidence["assets"].append(f"{name}: found {join_with_and(local[:3])}{more}")
        if num_downloads := len(files) - len(local):
            report.evidence["assets"].append(f"{name}: `fetch` will try {format_count(num_downloads, 'download')}")


def _check_models(config: Config, report: CheckReport, replaced: set[KeyPath]) -> None:
    """Checks each run's model, once for all runs that differ only in their data, seed or learning rate."""
    broken = {keys[1] for keys in replaced if keys[0] == "runs" and keys[2] != "data"}
    broken |= {error.keys[1] for error in report.errors if error.gate == "assets" and "model" in error.keys[2:]}
    checked: set[str] = set()
    if config.runs:
        from workflow_lib.checks.model import ModelChecker

        checker = ModelChecker(config, report)
    for name, run in config.runs.items():
        settings = run.model_dump_json(exclude={"data": True, "training": {"seed", "learning_rate"}})
        if broken & set(config.run_lineage(name)):
            for category in _CHECKS_NEEDING_MODEL:
                report.skipped[category].append(f"{name}: its model or task must be fixed first")
        elif settings not in checked:
            checked.add(settings)
            checker.check(name)
