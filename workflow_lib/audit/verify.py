"""Hashes again all that a checkpoint was made from."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from workflow_lib.audit.raw_files import OutOfReach, RecordedFile
from workflow_lib.audit.subject import Subject
from workflow_lib.core.digests import changed_files
from workflow_lib.core.settings import DamagedFile
from workflow_lib.models.settings import PROVENANCE
from workflow_lib.training.provenance import Provenance


class Check(NamedTuple):
    state: Literal["intact", "changed", "out of reach"]
    kind: str
    name: str
    why: str = ""


def verify(subject: Subject) -> list[Check]:
    """Ancestors too. What is missing may have been purged or left behind, except in the checkpoint's own folder."""
    checks = list(_files(subject, "checkpoint", subject.folder, subject.made.files, required=True))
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
    yield from _files(each, kind, folder, each.made.files)
    if (record := folder / PROVENANCE).exists():
        try:
            same = Provenance.read(record).without_diffs() == each.made.without_diffs()
        except DamagedFile:
            same = False
        why = f"it differs from the record in {subject.show(subject.folder)}"
        yield Check("intact" if same else "changed", "provenance", each.show(record), "" if same else why)


def _sources(subject: Subject) -> Iterator[Check]:
    made = subject.made
    for dataset in [*made.datasets, *made.selected_on]:
        for file in dataset.files:
            try:
                is_intact = RecordedFile(subject, dataset, file).is_intact()
                yield Check("intact" if is_intact else "changed", "raw file", file.name)
            except (OutOfReach, OSError) as error:
                yield Check("out of reach", "raw file", file.name, getattr(error, "strerror", None) or str(error))
    receipts = {"base weights": made.weights, "vision model": made.weights.vision, "tokenizer": made.tokenizer}
    for kind, receipt in receipts.items():
        for path, digest in receipt.read_from.items() if receipt else ():
            yield from _files(subject, kind, (subject.project / path).parent, {Path(path).name: digest})


def _derived(subject: Subject) -> Iterator[Check]:
    made, store = subject.made, subject.store
    for dataset in [*made.datasets, *made.selected_on]:
        shards = {shard.name: shard.sha256 for shard in dataset.shards}
        yield from _files(subject, "shard", subject.layout.shards(dataset.name, dataset.split), shards)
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
