"""Raw records to shards. Faults in the raw files go into the manifest, for `validate` to report together."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby

from workflow_lib.core.digests import digest_file
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import children
from workflow_lib.core.records import Record
from workflow_lib.core.units import plural
from workflow_lib.formats.reading import SplitReader
from workflow_lib.shards.manifest import Manifest, RawFile
from workflow_lib.shards.tars import index_path, shard_name, write_shard
from workflow_lib.stages.jobs import Context
from workflow_lib.stages.jobs.data import ConvertJob, ManifestJob

log = logging.getLogger(__name__)


def convert(job: ConvertJob, context: Context) -> None:
    layout, split, size = context.layout, job.split, job.settings.shard_samples
    reader = SplitReader(job.settings, [(file.path(layout), file.name) for file in job.files], split.name)
    labels = Counter[str]()

    def counted(records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            labels.update(record.content.labels)
            yield record

    records = counted(reader.records(lambda number: number // size % split.parts == job.part))
    shards = [
        write_shard(split.shards(layout) / shard_name(number), group)
        for number, group in groupby(records, key=lambda record: record.number // size)
    ]
    for file in job.files:
        if digest_file(file.path(layout)) != file.sha256:
            fix = f"Delete {file.path(layout)} and rerun." if file.is_download else "Run it again."
            raise ShardlineError(f"{file.name} has changed since the workflow started. {fix}")
    Manifest(
        samples=sum(shard.samples for shard in shards),
        shards=shards,
        sources=[RawFile(name=file.name, sha256=file.sha256) for file in job.files],
        labels=dict(sorted(labels.items())),
        notes=reader.notes,
        findings=reader.findings,
    ).write(layout.converted_part(split.dataset, split.name, job.part))


def manifest(job: ManifestJob, context: Context) -> None:
    merged = Manifest.merge([Manifest.read(part) for part in job.inputs(context.layout)])
    current = {shard.name for shard in merged.shards}
    for path in children(job.split.shards(context.layout)):
        if path.suffix == ".tar" and path.name not in current:  # from when the split was larger
            path.unlink()
            index_path(path).unlink(missing_ok=True)
    merged.write(job.split.manifest(context.layout))
    for note in merged.notes:
        log.info("%s.", note)
    log.info("%s: %s in %s.", job.split, plural(merged.samples, "record"), plural(len(merged.shards), "shard"))
