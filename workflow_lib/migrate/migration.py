"""`shardline migrate`: translates a source, runs the gates on the result, and writes three files."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from workflow_lib.checks.gates import check_config
from workflow_lib.config.documents import Document, read_document, read_value
from workflow_lib.config.examining import examine
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import write_text
from workflow_lib.core.nested import assign, leaves
from workflow_lib.migrate.losses import lost_settings
from workflow_lib.migrate.mindspeed import DATA, LOADER
from workflow_lib.migrate.mindspeed_gates import mindspeed_gates
from workflow_lib.migrate.reports import GateResult, gate_report, gate_results, mapping_table, without_secrets
from workflow_lib.migrate.request import Request
from workflow_lib.migrate.sources import translate
from workflow_lib.migrate.to_mindspeed import MindSpeedWriter
from workflow_lib.migrate.translation import UNKNOWN_RANKS, Row, Translation

FILES = ("config.yaml", "config_mapping_table.md", "linkage_check_report.md")
_BLOCKS = ("model", "task", "data", "batching", "training", "validation", "checkpoint", "parallel")
_OPTIONS = {"model": "--model", "task": "--task", "data": "--dataset"}


class Migration(NamedTuple):
    kind: str
    rows: list[Row]
    gates: list[GateResult]
    files: list[Path]
    assumptions: list[str]


def migrate_source(request: Request, folder: Path, force: bool) -> Migration:
    files = [folder / name for name in FILES]
    if files[0].exists() and (not force or files[0].samefile(request.source)):
        raise ShardlineError(f"{files[0]} exists. Give another --out{'' if force else ', or --force'}.")
    kind = translate(t := Translation(request))
    content, rows = assemble(t), t.rows()
    if request.to_mindspeed:
        content, rows, gates = _for_mindspeed(t, content, rows)
        _write(files[0], content, request)
    else:
        _write(files[0], content, request)
        gates = list(gate_results(check_config(read_document(files[0]))))
    lost = list(lost_settings(t, rows))
    rows = list(map(without_secrets, rows, chain(t.given, repeat(""))))
    lacking = [
        f"The source does not give the {block}. Give {option}."
        for block, option in _OPTIONS.items()
        if t.run and not _is_given(t, block)
    ]
    unsupported = sum(row.status == "unsupported" for row in rows)
    evidence = [f"{len(rows)} settings are in {FILES[1]}, of which {unsupported} are unsupported", *t.assumptions]
    gates.insert(0, GateResult("source", list(dict.fromkeys([*t.blockers, *lost, *lacking])), evidence))
    write_text(files[1], mapping_table(f"{request.source.name}, read as {kind}", rows))
    write_text(files[2], gate_report(gates))
    return Migration(kind, rows, gates, files, t.assumptions)


def assemble(t: Translation) -> dict[str, Any]:
    run = {block: t.run[block] for block in _BLOCKS if block in t.run} | t.run
    return t.config | ({"runs": t.config.get("runs", {}) | {t.name: run}} if run else {})


def _is_given(t: Translation, block: str) -> bool:
    return bool(t.run.get(block, {}).keys() & {"name", "kind", "datasets"})


def _write(path: Path, content: dict[str, Any], request: Request) -> None:
    heading = (
        f"# Migrated from {' '.join(request.source.name.split())}. {FILES[1]} accounts for each of its settings.\n"
    )
    write_text(path, heading + yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True))


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _for_mindspeed(
    t: Translation, ours: dict[str, Any], rows: list[Row]
) -> tuple[dict[str, Any], list[Row], list[GateResult]]:
    typed = ((target, t.given[key].value) for key, target in t.native.items())
    is_script = bool(t.keys("launcher.*", "arguments")) or t.request.source.suffix == ".sh"
    native = {target: read_value(value) if is_script and isinstance(value, str) else value for target, value in typed}
    request = replace(
        t.request,
        model_id=t.request.model_id or native.get("model.model_id"),
        dataset_type=t.request.dataset_type or native.get(f"{DATA}.dataset_type"),
        plugins=t.request.plugins or native.get("training.plugin") or [],
        collator=t.request.collator or native.get(f"{LOADER}.collate_param.model_name"),
    )
    if not t.run:
        raise ShardlineError(f"{request.source} holds only datasets. Give --model, so that there is a run to write.")
    verdict = check_config(Document(copy.deepcopy(ours)))
    results = {gate.name: gate for gate in gate_results(verdict)}
    config = examine(Document(copy.deepcopy(ours))).config
    if not config or t.name not in config.runs:
        return {}, rows, list(results.values())
    writer = MindSpeedWriter(config, t.name, request, verdict.layers.get(t.name))
    written = {".".join(keys) for keys, _ in leaves(writer.yaml)}
    by_name = {t.given[key].name: target for key, target in t.native.items()}
    for row in rows:  # what MindSpeed has and Shardline lacks goes across as it is
        if (target := by_name.get(row.name)) and (target not in written or row.status == "unsupported"):
            assign(writer.yaml, target, native[target])
    if t.native.keys() >= {"training.micro_batch_size"} and not t.request.changes:  # its own layout of ranks stays
        for key in ("parallel.data_parallel_size", "training.micro_batch_size", "training.gradient_accumulation_steps"):
            block, name = key.split(".")
            writer.yaml[block].pop(name, None)
            writer.yaml[block] |= {name: native[key]} if key in native else {}
    elif UNKNOWN_RANKS in t.assumptions:
        del writer.yaml["parallel"]["data_parallel_size"]
    moved = [
        row._replace(status="mapped", targets=[by_name[row.name]], why="")
        if row.name in by_name
        else _moved(row, writer, ours)
        for row in rows
    ]
    others = [problem for name in ("layering", "values") for problem in results[name].problems]
    return writer.yaml, moved, list(mindspeed_gates(writer.yaml, results, [*others, *writer.problems]))


def _moved(row: Row, writer: MindSpeedWriter, ours: dict[str, Any]) -> Row:
    """One part of a setting that is lost makes it unsupported."""
    if row.status != "mapped":
        return row
    fates = [writer.fate(key) for target in row.targets for key in _keys_under(target, ours)]
    targets = list(dict.fromkeys(target for _, targets, _ in fates for target in targets))
    for status in ("unsupported", "mapped", "not needed"):
        if whys := [why for each, _, why in fates if each == status]:
            return row._replace(status=status, targets=targets, why=next(filter(None, whys), row.why))
    return row


def _keys_under(target: str, ours: dict[str, Any]) -> Iterator[str]:
    dataset = ours["datasets"].get(target.removeprefix("datasets.")) if target.startswith("datasets.") else None
    yield from (".".join((target, *keys)) for keys, _ in leaves(dataset)) if dataset else [target]
