"""The `convert` stage, which turns raw records into tar shards, and the `manifest` stage, which lists those shards.

Errors in the raw files go into the manifest, so that `validate` can report them all together.

A part is the share of a split's shards that one of several parallel jobs writes.
"""

import logging
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from workflow_lib.config.snapshot import RawInput
from workflow_lib.core.digests import digest_source
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_file, list_dir, make_partial_path, remove_partials
from workflow_lib.core.formatting import format_count
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.records import Record
from workflow_lib.formats.archived import unpack_archives
from workflow_lib.formats.split_reader import SplitReader
from workflow_lib.shards.manifest import REJECTS_FILE, Manifest, RawFile, remove_extra_parts
from workflow_lib.shards.tars import index_path, shard_name, write_shard
from workflow_lib.shards.validation import REJECTED_RECORD
from workflow_lib.stages.jobs.base import JobContext
from workflow_lib.stages.jobs.data import ConvertJob, ManifestJob

log = logging.getLogger(__name__)


def convert(job: ConvertJob, context: JobContext) -> None:
    """Writes one part's shards, its rejected records and its manifest. Raises if a raw file changed meanwhile.

    It first deletes the reports and record hashes of parts that the split no longer has.
    """
    layout, split = context.layout, job.split
    labels, rejects_path = Counter[str](), layout.rejects_file(split.dataset, split.name, job.part)

    def count_labels(numbered_records: Iterable[tuple[int, Record]]) -> Iterator[Record]:
        for _, record in numbered_records:
            labels.update(record.content.labels)
            yield record

    remove_extra_parts(rejects_path.parent, split.num_parts)
    remove_partials(rejects_path.parent, rejects_path.name)
    if not job.part:
        log.info("%s is read as `%s`.", split, job.settings.format)
    # Beside the shards, which are private if the data is, and under a name that the next try removes after a kill.
    unpacked = make_partial_path(rejects_path)
    try:
        given = [(_raw_input_path(file, job, layout), file.name) for file in job.files]
        files, origins, archive_notes = unpack_archives(job.settings, given, unpacked)
        with atomic_file(rejects_path) as rejects:
            reader = SplitReader(job.settings, files, split.name, rejects.write)
            reader.archive_notes = archive_notes
            groups = groupby(reader.iter_shard_records(job.part, split.num_parts), key=itemgetter(0))
            shards = [write_shard(split.shard_dir(layout) / shard_name(n), count_labels(group)) for n, group in groups]
        verified = [_verify_raw_file(file, job, layout) for file in job.files]
        sources = [_describe_source(*file, verified[origin], job) for file, origin in zip(files, origins, strict=True)]
    finally:
        shutil.rmtree(unpacked, ignore_errors=True)
    Manifest(
        samples=sum(shard.samples for shard in shards),
        shards=shards,
        sources=sources,
        labels=dict(sorted(labels.items())),
        notes=reader.notes,
        findings=reader.findings,
    ).write(layout.converted_part(split.dataset, split.name, job.part))


def _raw_input_path(file: RawInput, job: ConvertJob, layout: ResultsLayout) -> Path:
    is_folder = file.is_from_hub and job.settings.fetches_whole_repository
    return layout.download_dir(file.sha256) if is_folder else file.path(layout)


def _describe_source(path: Path, name: str, given: RawFile, job: ConvertJob) -> RawFile:
    """Returns `given`, or if that is the archive of the file at `path`, an entry for the member."""
    if name == given.name:
        return given
    return RawFile(name=name, sha256=digest_source(path, job.settings.list_sidecar_files(path)), archive=given)


def _verify_raw_file(file: RawInput, job: ConvertJob, layout: ResultsLayout) -> RawFile:
    """Returns the manifest's entry for a raw file. Raises if a local or URL file is not what the job expects."""
    path = file.path(layout)
    digest = digest_source(path, () if file.is_download else job.settings.list_sidecar_files(path))
    if file.is_from_hub:
        commit = layout.download_commit_file(file.sha256).read_text().strip()
        return RawFile(name=file.name, sha256=digest, commit=commit)
    if digest != file.sha256:
        fix = f"Delete {path} and rerun." if file.is_download else "Run the workflow again."
        raise ShardlineError(f"{file.name} has changed since the workflow started. {fix}")
    return RawFile(name=file.name, sha256=digest)


def manifest(job: ManifestJob, context: JobContext) -> None:
    """Merges the manifests and the rejected records of a split's parts, and deletes shards that no part lists."""
    layout, split = context.layout, job.split
    merged = Manifest.merge([Manifest.read(part) for part in job.inputs(layout)])
    current, rejects_path = {shard.name for shard in merged.shards}, split.shard_dir(layout) / REJECTS_FILE
    for path in list_dir(split.shard_dir(layout)):
        if path.suffix == ".tar" and path.name not in current:  # from when the split was larger
            path.unlink()
            index_path(path).unlink(missing_ok=True)
    rejects_path.unlink(missing_ok=True)
    if num_rejected := merged.findings.totals[REJECTED_RECORD]:
        with atomic_file(rejects_path) as rejects:
            for key in split.part_keys():
                with layout.rejects_file(*key).open("rb") as file:
                    shutil.copyfileobj(file, rejects)
        log.warning("%s: %s left out, and kept in %s.", split, format_count(num_rejected, "bad record"), rejects_path)
    merged.write(split.manifest_path(layout))
    for note in () if job.sensitive else merged.notes:  # a note may quote a first row that was taken for a header
        log.info("%s.", note)
    log.info("%s: %s in %s.", split, format_count(merged.samples, "record"), format_count(len(merged.shards), "shard"))
