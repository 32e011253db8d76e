"""Runs `shardline migrate`: translates a source, checks the result, and writes the config and two reports.

The source is another tool's config or script, and a gate is one category of checks on the result. Throughout
the package, `t` is the `ConfigTranslation` that is being built.
"""

import copy
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from workflow_lib.checks.run_checks import check_config
from workflow_lib.config.validation import validate_document
from workflow_lib.config.yaml_documents import ConfigDocument, parse_yaml_value, read_document
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_write_text
from workflow_lib.core.nested_dicts import iter_leaves, set_dotted_key
from workflow_lib.migrate import reports
from workflow_lib.migrate.dispatch import translate_source
from workflow_lib.migrate.lost_settings import check_lost_settings
from workflow_lib.migrate.mindspeed import DATALOADER_PARAM, DATASET_PARAM
from workflow_lib.migrate.mindspeed_gates import run_mindspeed_gates
from workflow_lib.migrate.request import MigrationRequest
from workflow_lib.migrate.to_mindspeed import MindSpeedConfigBuilder
from workflow_lib.migrate.translation import UNKNOWN_RANKS_WARNING, ConfigTranslation, MappingRow

OUTPUT_FILES = ("config.yaml", "config_mapping_table.md", "linkage_check_report.md")
"""The new config, the table of what became of each setting, and the report on all gates."""
_RUN_BLOCK_ORDER = ("model", "task", "data", "batching", "training", "validation", "checkpoint", "parallel")
_REQUIRED_BLOCK_OPTIONS = {"model": "--model", "task": "--task", "data": "--dataset"}


class MigrationResult(NamedTuple):
    """Holds what the command prints: the kind of source, mapping rows, gate results, written files and guesses."""

    source_kind: str
    """A description such as "a Megatron script"."""
    rows: list[MappingRow]
    """What became of each setting, with the values that may be secret hidden."""
    gates: list[reports.GateResult]
    files: list[Path]
    assumptions: list[str]


def migrate_source(request: MigrationRequest, output_dir: Path, force: bool) -> MigrationResult:
    """Migrates `request.source`, and writes `OUTPUT_FILES` into `output_dir` even if a gate fails.

    Raises `ShardlineError` if the folder has a config already, unless `force` is set. The source is never overwritten.
    An export to MindSpeed-MM is empty if the run is too broken to validate without placeholders.
    """
    config_path, table_path, report_path = files = [output_dir / name for name in OUTPUT_FILES]
    if config_path.exists() and (not force or config_path.samefile(request.source)):
        raise ShardlineError(f"{config_path} exists. Give another --out{'' if force else ', or --force'}.")
    t = ConfigTranslation(request)
    kind = translate_source(t)
    content, rows = assemble_config(t), t.mapping_rows()
    if request.to_mindspeed:
        content, rows, gates = _convert_to_mindspeed(t, content, rows)
        _write_config(config_path, content, request)
    else:
        _write_config(config_path, content, request)
        gates = list(reports.iter_gate_results(check_config(read_document(config_path))))
    problems = [*t.errors, *check_lost_settings(t, rows)]
    for block, option in _REQUIRED_BLOCK_OPTIONS.items():
        if t.run and not t.run.get(block, {}).keys() & {"name", "kind", "datasets"}:
            problems.append(f"The source does not give the {block}. Give {option}.")
    rows = list(map(reports.redact_row, rows, chain(t.settings, repeat(""))))  # a default's row has no key
    num_unsupported = sum(row.status == "unsupported" for row in rows)
    summary = f"{len(rows)} settings are in {table_path.name}, of which {num_unsupported} are unsupported"
    gates.insert(0, reports.GateResult("source", list(dict.fromkeys(problems)), [summary, *t.assumptions]))
    atomic_write_text(table_path, reports.render_mapping_table(f"{request.source.name}, read as {kind}", rows))
    atomic_write_text(report_path, reports.render_gate_report(gates))
    return MigrationResult(kind, rows, gates, files, t.assumptions)


def assemble_config(t: ConfigTranslation) -> dict[str, Any]:
    """Returns the whole Shardline config: `t.config`, with the translated run under `runs` if there is a run."""
    run = {block: t.run[block] for block in _RUN_BLOCK_ORDER if block in t.run} | t.run
    return t.config | ({"runs": t.config.get("runs", {}) | {t.run_name: run}} if run else {})


def _write_config(path: Path, content: dict[str, Any], request: MigrationRequest) -> None:
    source_name = " ".join(request.source.name.split())  # a line break would end the comment
    heading = f"# Migrated from {source_name}. {OUTPUT_FILES[1]} accounts for each of its settings.\n"
    atomic_write_text(path, heading + yaml.dump(content, Dumper=_NoAliasDumper, sort_keys=False, allow_unicode=True))


class _NoAliasDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        """Returns True, so that a repeated value is written out again, and not as a YAML alias."""
        return True


def _convert_to_mindspeed(
    t: ConfigTranslation, content: dict[str, Any], rows: list[MappingRow]
) -> tuple[dict[str, Any], list[MappingRow], list[reports.GateResult]]:
    """Converts the Shardline config `content`. Returns MindSpeed-MM's config, mapping rows and gate results."""
    if not t.run:
        raise ShardlineError(f"{t.request.source} holds only datasets. Give --model, so that there is a run to write.")
    native = {target: t.settings[key].value for key, target in t.mindspeed_keys.items()}
    if t.match_keys("launcher.* arguments") or t.request.source.suffix == ".sh":  # a script's values are all strings
        native = {key: parse_yaml_value(value) if isinstance(value, str) else value for key, value in native.items()}
    request = replace(
        t.request,
        model_id=t.request.model_id or native.get("model.model_id"),
        dataset_type=t.request.dataset_type or native.get(f"{DATASET_PARAM}.dataset_type"),
        plugins=t.request.plugins or native.get("training.plugin") or [],
        collator=t.request.collator or native.get(f"{DATALOADER_PARAM}.collate_param.model_name"),
    )
    report = check_config(ConfigDocument(copy.deepcopy(content)))
    gates = {gate.name: gate for gate in reports.iter_gate_results(report)}
    config, _, placeholder_keys = validate_document(ConfigDocument(copy.deepcopy(content)))
    if not config or placeholder_keys or t.run_name not in config.runs:  # the gates say what is invalid
        return {}, rows, list(gates.values())
    builder = MindSpeedConfigBuilder(config, t.run_name, request, report.layer_patterns.get(t.run_name))
    written = {".".join(keys) for keys, _ in iter_leaves(builder.content)}
    native_targets = {t.settings[key].name: target for key, target in t.mindspeed_keys.items()}
    new_rows = []
    for row in rows:
        if target := native_targets.get(row.name):
            if target not in written or row.status == "unsupported":  # only MindSpeed has the setting, so copy it
                set_dotted_key(builder.content, target, native[target])
            new_rows.append(row._replace(status="mapped", targets=[target], why=""))
        else:
            new_rows.append(_map_row_to_mindspeed(row, builder, content) if row.status == "mapped" else row)
    if "training.micro_batch_size" in t.mindspeed_keys and not t.request.overrides:
        # The source is MindSpeed's already, so keep the source's division of the batch among ranks.
        for key in ("parallel.data_parallel_size", "training.micro_batch_size", "training.gradient_accumulation_steps"):
            block, name = key.split(".")
            builder.content[block].pop(name, None)
            if key in native:
                builder.content[block][name] = native[key]
    elif UNKNOWN_RANKS_WARNING in t.assumptions:
        del builder.content["parallel"]["data_parallel_size"]
    problems = [problem for name in ("layering", "linkage", "values") for problem in gates[name].problems]
    problems += builder.problems
    return builder.content, new_rows, list(run_mindspeed_gates(builder.content, gates, problems))


def _map_row_to_mindspeed(row: MappingRow, builder: MindSpeedConfigBuilder, content: dict[str, Any]) -> MappingRow:
    """Replaces a row's Shardline targets by MindSpeed-MM's. The row becomes unsupported if any target is lost."""
    keys: list[str] = []
    for target in row.targets:  # a target that is a whole dataset stands for each of the dataset's keys
        dataset = content["datasets"].get(target.removeprefix("datasets.")) if target.startswith("datasets.") else None
        keys += [".".join(path) for path, _ in iter_leaves(dataset, (target,))] if dataset else [target]
    outcomes = [builder.get_outcome(key) for key in keys]
    targets = list(dict.fromkeys(target for outcome in outcomes for target in outcome.targets))
    for status in ("unsupported", "mapped", "not needed"):
        if reasons := [outcome.why for outcome in outcomes if outcome.status == status]:
            return row._replace(status=status, targets=targets, why=next(filter(None, reasons), row.why))
    return row
