"""Hashes again all that a checkpoint was made from, and all that its scores rest on."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from workflow_lib.audit.old_scores import Mismatch, with_digests
from workflow_lib.audit.raw_files import OutOfReach, RecordedFile
from workflow_lib.audit.subject import Subject
from workflow_lib.core.digests import changed_files
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import visible_files
from workflow_lib.core.settings import DamagedFile
from workflow_lib.models.settings import PROVENANCE
from workflow_lib.training.provenance import DatasetOrigin, Provenance
from workflow_lib.training.publishing import is_rewritten, present_settings

MODEL_CARD = "README.md"


class Check(NamedTuple):
    state: Literal["intact", "changed", "out of reach"]
    kind: str
    name: str
    why: str = ""


def verify(subject: Subject) -> list[Check]:
    """Checks the folder, its scores and its ancestors. A missing file is out of reach, but for the folder's own."""
    checks = list(_files(subject, "checkpoint", subject.folder, subject.made.files, required=True))
    checks += [*_unlisted(subject), *_scores(subject)]
    for each in subject.lineage():
        checks += [*_copy_in_store(each, subject), *_sources(each), *_derived(each), *_store(each)]
    return list(dict.fromkeys(checks))


def verify_sources(subject: Subject) -> list[Check]:
    """Only the local files that a rebuild would read."""
    checks = (check for each in subject.lineage() for check in _sources(each))
    return [check for check in dict.fromkeys(checks) if "://" not in check.name]


def _copy_in_store(each: Subject, subject: Subject) -> Iterator[Check]:
    kind, folder = "checkpoint" if each is subject else "parent", each.ancestor(each.made).folder
    if each is subject and (folder.resolve() == subject.folder.resolve() or not folder.exists()):
        return
    digests = each.made.files
    with suppress(DamagedFile, OSError):  # a run's copy has its own version of a few small files
        stored = Provenance.read(folder / PROVENANCE).files
        digests = stored | _fixed_files(each.made)
    yield from _files(each, kind, folder, digests)
    if (record := folder / PROVENANCE).exists():
        try:
            same = _as_trained(Provenance.read(record)) == _as_trained(each.made)
        except DamagedFile:
            same = False
        why = f"it differs from the record in {subject.show(subject.folder)}"
        yield Check("intact" if same else "changed", "provenance", each.show(record), "" if same else why)


def _as_trained(made: Provenance) -> dict[str, Any]:
    """Leaves out what `publish_model` changes in a run's copy."""
    record = made.model_dump()
    record["files"] = _fixed_files(made)
    for block, values in present_settings(made.settings).items():
        record["config"]["runs"][made.run][block] |= dict.fromkeys(values)
    return record


def _fixed_files(made: Provenance) -> dict[str, str]:
    is_model = any(name.endswith(".safetensors") for name in made.files)
    return {name: digest for name, digest in made.files.items() if not (is_model and is_rewritten(name))}


def _unlisted(subject: Subject) -> Iterator[Check]:
    """Such a file can change what loads: transformers prefers an adapter_config.json to the weights beside it."""
    for file in visible_files(subject.folder):
        if str(file.relative_to(subject.folder)) not in {*subject.made.files, PROVENANCE, MODEL_CARD}:
            yield Check("changed", "checkpoint", subject.show(file), "it is not in the provenance")


def _scores(subject: Subject) -> Iterator[Check]:
    """Checks the held-out data, the predictions and metrics.json, where the model has been scored."""
    try:
        card = subject.scorecard()
    except DamagedFile as error:
        yield Check("out of reach", "scores", subject.show(subject.store.scores), str(error).partition(". ")[0])
        return
    if not card:
        if subject.folder.name == "model" and (metrics := subject.folder.with_name("metrics.json")).exists():
            yield Check("out of reach", "scores", subject.show(metrics), "the store has no record of them")
        return
    if card.format_version == 1:
        try:
            card = with_digests(card, subject)
        except Mismatch as error:
            yield Check("changed", "scores", subject.show(error.path), str(error))
            return
        except (ShardlineError, OSError, ValueError, KeyError):
            why = "an earlier release recorded too little to check them now. Run `snakemake`"
            yield Check("out of reach", "scores", subject.show(subject.store.scores), why)
            return
    for name, gold in card.gold.items():
        dataset, split = name.split("/")
        origin = DatasetOrigin(
            name=dataset, split=split, files=gold["files"], shards=gold["shards"], samples=0, content=""
        )
        yield from _raw_files(subject, origin, gold["settings"])
        yield from _shards(subject, origin)
    run = subject.layout.run(card.run or subject.made.run)
    with suppress(DamagedFile, OSError):
        if Provenance.read(run.model / PROVENANCE).identity != subject.made.identity:
            yield Check("out of reach", "scores", subject.show(run.root), "it now holds another training")
            return
    yield from _files(subject, "scores", run.root, card.files)


def _raw_files(subject: Subject, dataset: DatasetOrigin, settings: dict[str, Any] | None = None) -> Iterator[Check]:
    for file in dataset.files:
        try:
            is_intact = RecordedFile(subject, dataset, file, settings=settings).is_intact()
            yield Check("intact" if is_intact else "changed", "raw file", file.name)
        except (OutOfReach, OSError) as error:
            yield Check("out of reach", "raw file", file.name, getattr(error, "strerror", None) or str(error))


def _shards(subject: Subject, dataset: DatasetOrigin) -> Iterator[Check]:
    digests = {shard.name: shard.sha256 for shard in dataset.shards}
    return _files(subject, "shard", subject.layout.shards(dataset.name, dataset.split), digests)


def _sources(subject: Subject) -> Iterator[Check]:
    made = subject.made
    for dataset in [*made.datasets, *made.selected_on]:
        yield from _raw_files(subject, dataset)
    receipts = {"base weights": made.weights, "vision model": made.weights.vision, "tokenizer": made.tokenizer}
    for kind, receipt in receipts.items():
        for path, digest in receipt.read_from.items() if receipt else ():
            yield from _files(subject, kind, (subject.project / path).parent, {Path(path).name: digest})


def _derived(subject: Subject) -> Iterator[Check]:
    made, store = subject.made, subject.store
    for dataset in [*made.datasets, *made.selected_on]:
        yield from _shards(subject, dataset)
    yield from _files(subject, "base weights", store.weights, made.weights.files)
    yield from _files(subject, "tokenizer", store.tokenizer, made.tokenizer.files)


def _store(subject: Subject) -> Iterator[Check]:
    store, plan = subject.store, subject.show(subject.store.root / "plan")
    if not store.record.exists():
        yield Check("out of reach", "plan and tokens", subject.show(store.root), "it is missing")
        return
    try:
        yield Check("intact" if store.plan.digest == subject.made.plan else "changed", "plan", plan)
    except (OSError, ValueError, EOFError):
        yield Check("changed", "plan", plan, "it cannot be read")
    for reader in store.data:
        yield from _files(subject, "tokens", reader.folder, reader.cache.files)


def _files(
    subject: Subject, kind: str, folder: Path, digests: Mapping[str, str], required: bool = False
) -> Iterator[Check]:
    try:
        if digests and not folder.is_dir():
            yield Check("out of reach", kind, subject.show(folder), "it is missing")
            return
        changed = set(changed_files(folder, dict(digests)))
    except OSError as error:
        yield Check("out of reach", kind, subject.show(folder), str(error.strerror))
        return
    for name in digests:
        shown = subject.show(folder / name)
        if name not in changed:
            yield Check("intact", kind, shown)
        elif (folder / name).exists():
            yield Check("changed", kind, shown)
        else:
            yield Check("changed" if required else "out of reach", kind, shown, "it is missing")
