"""For `MultiWebDataset`: a cache without tokens, which says where each sample of some tars lies."""

import inspect
import json
import logging
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from workflow_lib.core.code import digest_code, imported_files
from workflow_lib.core.digests import canonical_json, digest_file, digest_value, status_of
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_folder
from workflow_lib.core.findings import Findings
from workflow_lib.core.records import Record, record_key
from workflow_lib.formats.base import DatasetSettings
from workflow_lib.formats.reading import SplitReader
from workflow_lib.shards.cache import ORIGIN, Cache, Chunk, Fields, Origin, Sample
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.shards.census import Census, SplitCensus
from workflow_lib.shards.chunks import MEDIA_DTYPES, media_fields, media_of, write_chunks
from workflow_lib.shards.manifest import RawFile, Shard
from workflow_lib.shards.tars import shard_name
from workflow_lib.shards.validation import ValidationReport

RECORD = "record"
"""The content's JSON."""
SIZES = "sizes"
"""The characters of its text, and the pixels, values or nodes of its media."""
_DTYPES = {RECORD: "uint8", SIZES: "int64", **MEDIA_DTYPES, ORIGIN: "int64"}

log = logging.getLogger(__name__)


def open_index(name: str, settings: DatasetSettings, split: str, root: Path) -> CacheReader:
    """Made on first use, by reading every tar, and again when one of them has changed."""
    sources = [settings.locate(each) for source in settings.splits[split] for each in settings.expand(str(source))]
    if lacking := next((path for path in sources if not path.exists()), None):
        raise ShardlineError(f"{name}: there is no file or folder {lacking}.")
    if not (tars := [tar.absolute() for source in sources for tar in settings.files_of(source)]):
        raise ShardlineError(f"{name}: {sources[0]} holds no .tar shards.")
    code = digest_code(imported_files([Path(__file__), Path(inspect.getfile(type(settings)))]))
    folder = root / digest_value([status_of(tars)[0], settings.model_dump(mode="json", exclude={"splits"}), code])[:24]
    if not folder.exists():
        log.info("Indexing %s, into %s.", name, folder)
        with atomic_folder(folder, replace=False) as draft:
            _index(settings, tars, draft).write(draft / "index.json")
    cache = Cache.read(folder / "index.json").model_copy(update={"dataset": name, "split": split})
    for what, count in cache.counts.items():
        log.warning("%s: %s: %d.", name, what, count)
    return CacheReader(folder, cache)


def record_of(sample: Sample) -> Record:
    origin = sample.origin
    fields = json.loads(sample.fields[RECORD].tobytes()) | {"source": {"file": origin.file, "line": origin.line}}
    return Record.from_json(record_key(origin.record), fields)


def _index(settings: DatasetSettings, tars: Sequence[Path], folder: Path) -> Cache:
    reader = SplitReader(settings, [(tar, str(tar)) for tar in tars])
    sources, chunks = [RawFile(name=str(tar), sha256=digest_file(tar)) for tar in tars], list[Chunk]()
    counted = [Census.take([], Findings())]
    for number, group in groupby(reader.by_shard(), key=itemgetter(0)):
        records = [Record.from_json(str(each.number), each.to_json()) for _, each in group]  # without the payloads
        counted.append(Census.take(records, Findings()))
        unwritten = Shard(name=shard_name(number), samples=len(records), bytes=0, sha256="")
        chunks += write_chunks(
            folder, folder, unwritten, records, lambda own: list(map(_fields, own)), _DTYPES, sources
        )
    census, fingerprints = Census.merge([each for each, _ in counted]), np.concatenate([rows for _, rows in counted])
    whole = {"all": SplitCensus(census, fingerprints, list(map(str, tars)))}
    if errors := ValidationReport.of(whole, [reader.findings], rules=settings.checks).errors:
        raise ShardlineError("\n  ".join(["These shards are not fit to use.", *map(str, errors)]))
    counts = Counter(reader.findings.totals)
    return Cache(dataset="", split="", sources=sources, labels=[], dtypes=_DTYPES, chunks=chunks, counts=counts)


def _fields(record: Record) -> Fields:
    content = record.content
    stored = canonical_json({"kind": content.kind, **content.to_json(), "item": record.item})
    shapes = [each.shape[:1] if content.modality == "graph" else each.shape for each in media_of(content)]
    return {
        RECORD: np.frombuffer(stored.encode(), dtype=np.uint8),
        SIZES: [len(getattr(content, "text", stored)), sum(int(np.prod(shape)) for shape in shapes)],
        ORIGIN: Origin(record.number, 0, record.file, record.line),
        **media_fields(record),
    }
