"""Runs `audit --verify`: hashes again every file that a checkpoint was made from, or that its scores depend on.

An ancestor is a checkpoint that a training was resumed or initialised from. The store keeps each training's own copy of
its checkpoints, tokens, base model and plan, which fixes the samples of every step.
"""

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
from workflow_lib.models.settings import MODEL_CARD_FILE, PROVENANCE_FILE
from workflow_lib.training.provenance import DatasetProvenance, Provenance
from workflow_lib.training.publishing import is_rewritten_on_publish, select_export_settings

FileState = Literal["intact", "changed", "out of reach"]
"""Whether a file has its recorded digest, has another, or is missing or unreadable."""


class IntegrityCheck(NamedTuple):
    """Holds the result of comparing one file or folder with what was recorded."""

    state: FileState
    kind: str
    """The file's role, such as "raw file", "shard" or "checkpoint"."""
    name: str
    """The path or URL of the file or folder."""
    reason: str = ""
    """Why it is not intact. It is empty if it is intact, or if its digest simply differs."""


def verify_checkpoint(checkpoint: AuditedCheckpoint) -> list[IntegrityCheck]:
    """Checks the checkpoint's folder and scores, and the data, base model and plan of it and of each ancestor.

    A file that is missing from the checkpoint's own folder counts as changed. Any other is out of reach.
    """
    folder, digests = checkpoint.folder, checkpoint.provenance.files
    checks = list(_check_files("checkpoint", folder, digests, if_missing="changed"))
    # An added file can change what loads: transformers prefers an adapter_config.json to the weights beside it.
    for file in list_visible_files(folder):
        if str(file.relative_to(folder)) not in {*digests, PROVENANCE_FILE, MODEL_CARD_FILE}:
            checks.append(_result("changed", "checkpoint", file, "it is not in the provenance"))
    checks += _check_scores(checkpoint)
    for ancestor in checkpoint.lineage():
        checks += [*_check_stored_copy(ancestor, checkpoint), *_check_sources(ancestor), *_check_derived(ancestor)]
    return list(dict.fromkeys(checks))


def verify_sources(checkpoint: AuditedCheckpoint) -> list[IntegrityCheck]:
    """Checks only the local raw files and model files that reproducing the checkpoint would read."""
    checks = (check for ancestor in checkpoint.lineage() for check in _check_sources(ancestor))
    return [check for check in dict.fromkeys(checks) if "://" not in check.name]


def _check_stored_copy(ancestor: AuditedCheckpoint, audited: AuditedCheckpoint) -> Iterator[IntegrityCheck]:
    """Checks the store's copy of `ancestor`, which may be the `audited` checkpoint itself."""
    provenance, folder = ancestor.provenance.as_stored(), ancestor.locate_ancestor(ancestor.provenance).folder
    if ancestor is audited and (folder.resolve() == audited.folder.resolve() or not folder.exists()):
        return
    digests, path = provenance.files, folder / PROVENANCE_FILE
    stored: Provenance | None = None
    with suppress(CorruptFileError, FileNotFoundError):  # a run's copy has its own version of a few small files
        stored = Provenance.read(path)
        digests = stored.files | _immutable_file_digests(provenance)
    yield from _check_files("checkpoint" if ancestor is audited else "parent", folder, digests)
    if stored and _comparable_provenance(stored) == _comparable_provenance(provenance):
        yield _result("intact", "provenance", path)
    elif path.exists():
        yield _result("changed", "provenance", path, f"it differs from the record in {_display_path(audited.folder)}")


def _comparable_provenance(provenance: Provenance) -> dict[str, Any]:
    """Returns the provenance without what `publish_model` changes in a run's copy."""
    fields: dict[str, Any] = provenance.model_dump() | {"files": _immutable_file_digests(provenance)}
    for block, values in select_export_settings(provenance.run_config).items():
        fields["config"]["runs"][provenance.run][block] |= dict.fromkeys(values)
    return fields


def _immutable_file_digests(provenance: Provenance) -> dict[str, str]:
    files = provenance.files
    return {name: sha for name, sha in files.items() if not (provenance.is_model and is_rewritten_on_publish(name))}


def _check_scores(checkpoint: AuditedCheckpoint) -> Iterator[IntegrityCheck]:
    """Checks the held-out data, the predictions and metrics.json, if the model has been scored."""
    scores_dir = checkpoint.store.scores_dir
    try:
        scorecard = checkpoint.load_scorecard()
    except CorruptFileError as error:
        yield _result("out of reach", "scores", scores_dir, str(error).partition(". ")[0])
        return
    if not scorecard:
        if checkpoint.folder.name == "model" and (metrics := checkpoint.folder.with_name("metrics.json")).exists():
            yield _result("out of reach", "scores", metrics, "the store has no record of these scores")
        return
    if scorecard.format_version == 1:
        try:
            scorecard = upgrade_v1_scorecard(scorecard, checkpoint)
        except ScoreMismatchError as error:
            yield _result("changed", "scores", error.path, str(error))
            return
        except (ShardlineError, OSError, ValueError, KeyError):
            reason = "an earlier release recorded too little to check the scores now. Run `snakemake`"
            yield _result("out of reach", "scores", scores_dir, reason)
            return
    for key, gold in scorecard.gold.items():
        (name, split), files, shards = key.split("/"), gold["files"], gold["shards"]
        data = DatasetProvenance(name=name, split=split, files=files, shards=shards, samples=0, content="")
        yield from _check_raw_files(checkpoint, data, gold["settings"])
        yield from _check_shards(checkpoint, data)
    run = checkpoint.layout.run(scorecard.run or checkpoint.provenance.run)
    with suppress(CorruptFileError, OSError):
        if Provenance.read(run.model / PROVENANCE_FILE).identity != checkpoint.provenance.identity:
            yield _result("out of reach", "scores", run.root, "it now holds another training")
            return
    yield from _check_files("scores", run.root, scorecard.files)


def _check_raw_files(
    checkpoint: AuditedCheckpoint, dataset: DatasetProvenance, settings: dict[str, Any] | None = None
) -> Iterator[IntegrityCheck]:
    for file in {(file.archive or file).name: file.archive or file for file in dataset.files}.values():
        try:
            is_unchanged = RecordedRawFile(checkpoint, dataset, file, settings=settings).is_unchanged()
            yield IntegrityCheck("intact" if is_unchanged else "changed", "raw file", file.name)
        except (FileUnavailableError, OSError) as error:
            yield IntegrityCheck("out of reach", "raw file", file.name, getattr(error, "strerror", None) or str(error))


def _check_shards(checkpoint: AuditedCheckpoint, dataset: DatasetProvenance) -> Iterator[IntegrityCheck]:
    digests = {shard.name: shard.sha256 for shard in dataset.shards}
    return _check_files("shard", checkpoint.layout.shards_dir(dataset.name, dataset.split), digests)


def _check_sources(checkpoint: AuditedCheckpoint) -> Iterator[IntegrityCheck]:
    """Checks the raw files, and the local folders that the base model and the tokenizer were read from."""
    provenance, weights = checkpoint.provenance, checkpoint.provenance.weights
    for dataset in [*provenance.datasets, *provenance.selected_on]:
        yield from _check_raw_files(checkpoint, dataset)
    fetched = {"base weights": weights, "vision model": weights.vision, "tokenizer": provenance.tokenizer}
    for kind, metadata in fetched.items():
        for path, digest in metadata.read_from.items() if metadata else ():
            yield from _check_files(kind, (checkpoint.project_dir / path).parent, {Path(path).name: digest})


def _check_derived(checkpoint: AuditedCheckpoint) -> Iterator[IntegrityCheck]:
    """Checks what the workflow made from the sources: the shards, and the store's base model, plan and tokens."""
    provenance, store = checkpoint.provenance, checkpoint.store
    for dataset in [*provenance.datasets, *provenance.selected_on]:
        yield from _check_shards(checkpoint, dataset)
    yield from _check_files("base weights", store.weights_dir, provenance.weights.files)
    yield from _check_files("tokenizer", store.tokenizer_dir, provenance.tokenizer.files)
    if not store.spec_path.exists():
        yield _result("out of reach", "plan and tokens", store.root, "it is missing")
        return
    try:
        yield _result("intact" if store.plan.digest == provenance.plan else "changed", "plan", store.root / "plan")
    except (OSError, ValueError, EOFError):
        yield _result("changed", "plan", store.root / "plan", "it cannot be read")
    for reader in store.train_readers:
        yield from _check_files("tokens", reader.folder, reader.cache.files)


def _check_files(
    kind: str, folder: Path, digests: Mapping[str, str], if_missing: FileState = "out of reach"
) -> Iterator[IntegrityCheck]:
    try:
        if digests and not folder.is_dir():
            yield _result("out of reach", kind, folder, "it is missing")
            return
        changed = set(find_changed_files(folder, dict(digests)))
    except OSError as error:
        yield _result("out of reach", kind, folder, str(error.strerror))
        return
    for name in digests:
        if name in changed and not (folder / name).exists():
            yield _result(if_missing, kind, folder / name, "it is missing")
        else:
            yield _result("changed" if name in changed else "intact", kind, folder / name)


def _result(state: FileState, kind: str, path: Path, reason: str = "") -> IntegrityCheck:
    return IntegrityCheck(state, kind, _display_path(path), reason)


def _display_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
