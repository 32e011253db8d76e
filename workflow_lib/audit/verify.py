"""Hashes again all that a checkpoint was made from, and all that its scores rest on."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.audit.raw_files import FileUnavailableError, RecordedRawFile
from workflow_lib.audit.scorecard_v1 import ScoreMismatchError, upgrade_v1_scorecard
from workflow_lib.core.digests import find_changed_files
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import list_visible_files
from workflow_lib.core.settings import CorruptFileError
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.training.provenance import DatasetProvenance, Provenance
from workflow_lib.training.publishing import is_rewritten_on_publish, select_export_settings

MODEL_CARD_FILE = "README.md"


class IntegrityCheck(NamedTuple):
    state: Literal["intact", "changed", "out of reach"]
    kind: str
    name: str
    reason: str = ""


def verify_checkpoint(checkpoint: AuditedCheckpoint) -> list[IntegrityCheck]:
    """Checks the folder, its scores and its ancestors. A missing file is out of reach, but for the folder's own."""
    checks = list(_check_files(checkpoint, "checkpoint", checkpoint.folder, checkpoint.provenance.files, required=True))
    checks += [*_check_unlisted_files(checkpoint), *_check_scores(checkpoint)]
    for each in checkpoint.lineage():
        checks += [
            *_check_stored_copy(each, checkpoint),
            *_check_sources(each),
            *_check_derived_files(each),
            *_check_plan_and_tokens(each),
        ]
    return list(dict.fromkeys(checks))


def verify_sources(checkpoint: AuditedCheckpoint) -> list[IntegrityCheck]:
    """Only the local files that a rebuild would read."""
    checks = (check for each in checkpoint.lineage() for check in _check_sources(each))
    return [check for check in dict.fromkeys(checks) if "://" not in check.name]


def _check_stored_copy(each: AuditedCheckpoint, subject: AuditedCheckpoint) -> Iterator[IntegrityCheck]:
    kind, folder = "checkpoint" if each is subject else "parent", each.locate_ancestor(each.provenance).folder
    if each is subject and (folder.resolve() == subject.folder.resolve() or not folder.exists()):
        return
    digests = each.provenance.files
    with suppress(CorruptFileError, OSError):  # a run's copy has its own version of a few small files
        stored = Provenance.read(folder / PROVENANCE_FILE).files
        digests = stored | _immutable_file_digests(each.provenance)
    yield from _check_files(each, kind, folder, digests)
    if (record := folder / PROVENANCE_FILE).exists():
        try:
            same = _comparable_provenance(Provenance.read(record)) == _comparable_provenance(each.provenance)
        except CorruptFileError:
            same = False
        why = f"it differs from the record in {subject.display_path(subject.folder)}"
        yield IntegrityCheck(
            "intact" if same else "changed", "provenance", each.display_path(record), "" if same else why
        )


def _comparable_provenance(made: Provenance) -> dict[str, Any]:
    """Leaves out what `publish_model` changes in a run's copy."""
    record = made.model_dump()
    record["files"] = _immutable_file_digests(made)
    for block, values in select_export_settings(made.run_config).items():
        record["config"]["runs"][made.run][block] |= dict.fromkeys(values)
    return record


def _immutable_file_digests(made: Provenance) -> dict[str, str]:
    is_model = any(name.endswith(".safetensors") for name in made.files)
    return {name: digest for name, digest in made.files.items() if not (is_model and is_rewritten_on_publish(name))}


def _check_unlisted_files(subject: AuditedCheckpoint) -> Iterator[IntegrityCheck]:
    """Such a file can change what loads: transformers prefers an adapter_config.json to the weights beside it."""
    for file in list_visible_files(subject.folder):
        if str(file.relative_to(subject.folder)) not in {*subject.provenance.files, PROVENANCE_FILE, MODEL_CARD_FILE}:
            yield IntegrityCheck("changed", "checkpoint", subject.display_path(file), "it is not in the provenance")


def _check_scores(subject: AuditedCheckpoint) -> Iterator[IntegrityCheck]:
    """Checks the held-out data, the predictions and metrics.json, where the model has been scored."""
    try:
        card = subject.load_scorecard()
    except CorruptFileError as error:
        yield IntegrityCheck(
            "out of reach", "scores", subject.display_path(subject.store.scores_dir), str(error).partition(". ")[0]
        )
        return
    if not card:
        if subject.folder.name == "model" and (metrics := subject.folder.with_name("metrics.json")).exists():
            yield IntegrityCheck(
                "out of reach", "scores", subject.display_path(metrics), "the store has no record of them"
            )
        return
    if card.format_version == 1:
        try:
            card = upgrade_v1_scorecard(card, subject)
        except ScoreMismatchError as error:
            yield IntegrityCheck("changed", "scores", subject.display_path(error.path), str(error))
            return
        except (ShardlineError, OSError, ValueError, KeyError):
            why = "an earlier release recorded too little to check them now. Run `snakemake`"
            yield IntegrityCheck("out of reach", "scores", subject.display_path(subject.store.scores_dir), why)
            return
    for name, gold in card.gold.items():
        dataset, split = name.split("/")
        origin = DatasetProvenance(
            name=dataset, split=split, files=gold["files"], shards=gold["shards"], samples=0, content=""
        )
        yield from _check_raw_files(subject, origin, gold["settings"])
        yield from _check_shards(subject, origin)
    run = subject.layout.run(card.run or subject.provenance.run)
    with suppress(CorruptFileError, OSError):
        if Provenance.read(run.model / PROVENANCE_FILE).identity != subject.provenance.identity:
            yield IntegrityCheck(
                "out of reach", "scores", subject.display_path(run.root), "it now holds another training"
            )
            return
    yield from _check_files(subject, "scores", run.root, card.files)


def _check_raw_files(
    subject: AuditedCheckpoint, dataset: DatasetProvenance, settings: dict[str, Any] | None = None
) -> Iterator[IntegrityCheck]:
    for file in dataset.files:
        try:
            is_intact = RecordedRawFile(subject, dataset, file, settings=settings).is_intact()
            yield IntegrityCheck("intact" if is_intact else "changed", "raw file", file.name)
        except (FileUnavailableError, OSError) as error:
            yield IntegrityCheck("out of reach", "raw file", file.name, getattr(error, "strerror", None) or str(error))


def _check_shards(subject: AuditedCheckpoint, dataset: DatasetProvenance) -> Iterator[IntegrityCheck]:
    digests = {shard.name: shard.sha256 for shard in dataset.shards}
    return _check_files(subject, "shard", subject.layout.shards_dir(dataset.name, dataset.split), digests)


def _check_sources(subject: AuditedCheckpoint) -> Iterator[IntegrityCheck]:
    made = subject.provenance
    for dataset in [*made.datasets, *made.selected_on]:
        yield from _check_raw_files(subject, dataset)
    receipts = {"base weights": made.weights, "vision model": made.weights.vision, "tokenizer": made.tokenizer}
    for kind, receipt in receipts.items():
        for path, digest in receipt.read_from.items() if receipt else ():
            yield from _check_files(subject, kind, (subject.project_dir / path).parent, {Path(path).name: digest})


def _check_derived_files(subject: AuditedCheckpoint) -> Iterator[IntegrityCheck]:
    made, store = subject.provenance, subject.store
    for dataset in [*made.datasets, *made.selected_on]:
        yield from _check_shards(subject, dataset)
    yield from _check_files(subject, "base weights", store.weights_dir, made.weights.files)
    yield from _check_files(subject, "tokenizer", store.tokenizer_dir, made.tokenizer.files)


def _check_plan_and_tokens(subject: AuditedCheckpoint) -> Iterator[IntegrityCheck]:
    store, plan = subject.store, subject.display_path(subject.store.root / "plan")
    if not store.spec_path.exists():
        yield IntegrityCheck("out of reach", "plan and tokens", subject.display_path(store.root), "it is missing")
        return
    try:
        yield IntegrityCheck("intact" if store.plan.digest == subject.provenance.plan else "changed", "plan", plan)
    except (OSError, ValueError, EOFError):
        yield IntegrityCheck("changed", "plan", plan, "it cannot be read")
    for reader in store.train_readers:
        yield from _check_files(subject, "tokens", reader.folder, reader.cache.files)


def _check_files(
    subject: AuditedCheckpoint, kind: str, folder: Path, digests: Mapping[str, str], required: bool = False
) -> Iterator[IntegrityCheck]:
    try:
        if digests and not folder.is_dir():
            yield IntegrityCheck("out of reach", kind, subject.display_path(folder), "it is missing")
            return
        changed = set(find_changed_files(folder, dict(digests)))
    except OSError as error:
        yield IntegrityCheck("out of reach", kind, subject.display_path(folder), str(error.strerror))
        return
    for name in digests:
        shown = subject.display_path(folder / name)
        if name not in changed:
            yield IntegrityCheck("intact", kind, shown)
        elif (folder / name).exists():
            yield IntegrityCheck("changed", kind, shown)
        else:
            yield IntegrityCheck("changed" if required else "out of reach", kind, shown, "it is missing")
