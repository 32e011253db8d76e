"""`shardline migrate`: translates a source, runs the gates on the result, and writes three files."""

import copy
from collections.abc import Iterator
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
from workflow_lib.migrate.dispatch import translate_source
from workflow_lib.migrate.lost_settings import check_lost_settings
from workflow_lib.migrate.mindspeed import DATALOADER_PARAM, DATASET_PARAM
from workflow_lib.migrate.mindspeed_gates import run_mindspeed_gates
from workflow_lib.migrate.reports import (
    GateResult,
    iter_gate_results,
    redact_row,
    render_gate_report,
    render_mapping_table,
)
from workflow_lib.migrate.request import MigrationRequest
from workflow_lib.migrate.to_mindspeed import MindSpeedConfigBuilder
from workflow_lib.migrate.translation import UNKNOWN_RANKS_WARNING, ConfigTranslation, MappingRow

OUTPUT_FILES = ("config.yaml", "config_mapping_table.md", "linkage_check_report.md")
_RUN_BLOCK_ORDER = ("model", "task", "data", "batching", "training", "validation", "checkpoint", "parallel")
_REQUIRED_BLOCK_OPTIONS = {"model": "--model", "task": "--task", "data": "--dataset"}


class MigrationResult(NamedTuple):
    source_kind: str
    rows: list[MappingRow]
    gates: list[GateResult]
    files: list[Path]
    assumptions: list[str]


def migrate_source(request: MigrationRequest, output_dir: Path, force: bool) -> MigrationResult:
    files = [output_dir / name for name in OUTPUT_FILES]
    if files[0].exists() and (not force or files[0].samefile(request.source)):
        raise ShardlineError(f"{files[0]} exists. Give another --out{'' if force else ', or --force'}.")
    kind = translate_source(t := ConfigTranslation(request))
    content, rows = assemble_config(t), t.mapping_rows()
    if request.to_mindspeed:
        content, rows, gates = _convert_to_mindspeed(t, content, rows)
        _write_config(files[0], content, request)
    else:
        _write_config(files[0], content, request)
        gates = list(iter_gate_results(check_config(read_document(files[0]))))
    lost = list(check_lost_settings(t, rows))
    rows = list(map(redact_row, rows, chain(t.settings, repeat(""))))
    lacking = [
        f"The source does not give the {block}. Give {option}."
        for block, option in _REQUIRED_BLOCK_OPTIONS.items()
        if t.run and not _has_required_block(t, block)
    ]
    unsupported = sum(row.status == "unsupported" for row in rows)
    evidence = [
        f"{len(rows)} settings are in {OUTPUT_FILES[1]}, of which {unsupported} are unsupported",
        *t.assumptions,
    ]
    gates.insert(0, GateResult("source", list(dict.fromkeys([*t.errors, *lost, *lacking])), evidence))
    atomic_write_text(files[1], render_mapping_table(f"{request.source.name}, read as {kind}", rows))
    atomic_write_text(files[2], render_gate_report(gates))
    return MigrationResult(kind, rows, gates, files, t.assumptions)


def assemble_config(t: ConfigTranslation) -> dict[str, Any]:
    run = {block: t.run[block] for block in _RUN_BLOCK_ORDER if block in t.run} | t.run
    return t.config | ({"runs": t.config.get("runs", {}) | {t.run_name: run}} if run else {})


def _has_required_block(t: ConfigTranslation, block: str) -> bool:
    return bool(t.run.get(block, {}).keys() & {"name", "kind", "datasets"})


def _write_config(path: Path, content: dict[str, Any], request: MigrationRequest) -> None:
    heading = f"# Migrated from {' '.join(request.source.name.split())}. {OUTPUT_FILES[1]} accounts for each of its settings.\n"
    atomic_write_text(path, heading + yaml.dump(content, Dumper=_NoAliasDumper, sort_keys=False, allow_unicode=True))


class _NoAliasDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _convert_to_mindspeed(
    t: ConfigTranslation, ours: dict[str, Any], rows: list[MappingRow]
) -> tuple[dict[str, Any], list[MappingRow], list[GateResult]]:
    typed = ((target, t.settings[key].value) for key, target in t.mindspeed_keys.items())
    is_script = bool(t.match_keys("launcher.*", "arguments")) or t.request.source.suffix == ".sh"
    native = {
        target: parse_yaml_value(value) if is_script and isinstance(value, str) else value for target, value in typed
    }
    request = replace(
        t.request,
        model_id=t.request.model_id or native.get("model.model_id"),
        dataset_type=t.request.dataset_type or native.get(f"{DATASET_PARAM}.dataset_type"),
        plugins=t.request.plugins or native.get("training.plugin") or [],
        collator=t.request.collator or native.get(f"{DATALOADER_PARAM}.collate_param.model_name"),
    )
    if not t.run:
        raise ShardlineError(f"{request.source} holds only datasets. Give --model, so that there is a run to write.")
    verdict = check_config(ConfigDocument(copy.deepcopy(ours)))
    results = {gate.name: gate for gate in iter_gate_results(verdict)}
    config = validate_document(ConfigDocument(copy.deepcopy(ours))).config
    if not config or t.run_name not in config.runs:
        return {}, rows, list(results.values())
    writer = MindSpeedConfigBuilder(config, t.run_name, request, verdict.layer_patterns.get(t.run_name))
    written = {".".join(keys) for keys, _ in iter_leaves(writer.content)}
    by_name = {t.settings[key].name: target for key, target in t.mindspeed_keys.items()}
    for row in rows:  # what MindSpeed has and Shardline lacks goes across as it is
        if (target := by_name.get(row.name)) and (target not in written or row.status == "unsupported"):
            set_dotted_key(writer.content, target, native[target])
    if (
        t.mindspeed_keys.keys() >= {"training.micro_batch_size"} and not t.request.overrides
    ):  # its own layout of ranks stays
        for key in ("parallel.data_parallel_size", "training.micro_batch_size", "training.gradient_accumulation_steps"):
            block, name = key.split(".")
            writer.content[block].pop(name, None)
            writer.content[block] |= {name: native[key]} if key in native else {}
    elif UNKNOWN_RANKS_WARNING in t.assumptions:
        del writer.content["parallel"]["data_parallel_size"]
    moved = [
        row._replace(status="mapped", targets=[by_name[row.name]], why="")
        if row.name in by_name
        else _map_row_to_mindspeed(row, writer, ours)
        for row in rows
    ]
    others = [problem for name in ("layering", "values") for problem in results[name].problems]
    return writer.content, moved, list(run_mindspeed_gates(writer.content, results, [*others, *writer.problems]))


def _map_row_to_mindspeed(row: MappingRow, writer: MindSpeedConfigBuilder, ours: dict[str, Any]) -> MappingRow:
    """One part of a setting that is lost makes it unsupported."""
    if row.status != "mapped":
        return row
    fates = [writer.get_mapping_status(key) for target in row.targets for key in _expand_target_keys(target, ours)]
    targets = list(dict.fromkeys(target for _, targets, _ in fates for target in targets))
    for status in ("unsupported", "mapped", "not needed"):
        if whys := [why for each, _, why in fates if each == status]:
            return row._replace(status=status, targets=targets, why=next(filter(None, whys), row.why))
    return row


def _expand_target_keys(target: str, ours: dict[str, Any]) -> Iterator[str]:
    dataset = ours["datasets"].get(target.removeprefix("datasets.")) if target.startswith("datasets.") else None
    yield from (".".join((target, *keys)) for keys, _ in iter_leaves(dataset)) if dataset else [target]
