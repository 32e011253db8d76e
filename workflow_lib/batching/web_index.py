"""Indexes tars for `MultiWebDataset`, so that any sample can be read without scanning its tar.

An index has the layout of the token cache, with ragged arrays called fields. In place of tokens, they hold each
sample's record and where its media lie in the tar.
"""

import inspect
import json
import logging
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from workflow_lib.core.code_digests import digest_code, find_imported_files
from workflow_lib.core.digests import canonical_json, digest_file, digest_value, stat_signature
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_folder
from workflow_lib.core.findings import Findings
from workflow_lib.core.records import Record, format_record_key
from workflow_lib.formats.base import DatasetSettings
from workflow_lib.formats.split_reader import SplitReader
from workflow_lib.shards.cache import ORIGIN_FIELD, CacheChunk, CacheManifest, Sample, SampleFields, SampleOrigin
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.shards.chunks import MEDIA_DTYPES, encode_media_fields, get_media, write_chunks
from workflow_lib.shards.manifest import RawFile, ShardInfo
from workflow_lib.shards.stats import DatasetStats, RecordHashes, SplitStats
from workflow_lib.shards.tars import shard_name
from workflow_lib.shards.validation import ValidationReport
from workflow_lib.sources.patterns import expand_pattern

RECORD_FIELD = "record"
"""The cache field that holds the JSON of the record's content."""
SIZES_FIELD = "sizes"
"""The cache field for bucketing, with two numbers: the text's characters, and the media's pixels, values or nodes."""
_DTYPES = {RECORD_FIELD: "uint8", SIZES_FIELD: "int64", **MEDIA_DTYPES, ORIGIN_FIELD: "int64"}

log = logging.getLogger(__name__)


def load_or_build_index(name: str, settings: DatasetSettings, split: str, root: Path) -> CacheReader:
    """Opens the index of a dataset's split, in a folder under `root`.

    The index is built on first use, by reading every tar, and again if a tar, the settings or the code has changed.
    """
    expanded = (path for pattern in settings.splits[split] for path in expand_pattern(str(pattern)))
    sources = [settings.resolve_path(path) for path in expanded]
    if missing := next((path for path in sources if not path.exists()), None):
        raise ShardlineError(f"{name}: there is no file or folder {missing}.")
    if not (tars := [tar.absolute() for source in sources for tar in settings.list_files(source)]):
        raise ShardlineError(f"{name}: {sources[0]} holds no .tar shards.")
    code = digest_code(find_imported_files([Path(__file__), Path(inspect.getfile(type(settings)))]))
    key = digest_value([stat_signature(tars).digest, settings.model_dump(mode="json", exclude={"splits"}), code])
    if not (folder := root / key[:24]).exists():
        log.info("Indexing %s, into %s.", name, folder)
        with atomic_folder(folder, replace=False) as draft:
            _build_index(settings, tars, draft).write(draft / "index.json")
    cache = CacheManifest.read(folder / "index.json").model_copy(update={"dataset": name, "split": split})
    for kind, count in cache.counts.items():
        log.warning("%s: %s: %d.", name, kind, count)
    return CacheReader(folder, cache)


def decode_record(sample: Sample) -> Record:
    """Returns the record that a sample of an index holds, without the bytes of its media."""
    origin = sample.origin
    fields = json.loads(sample.fields[RECORD_FIELD].tobytes()) | {"source": {"file": origin.file, "line": origin.line}}
    return Record.from_json(format_record_key(origin.record), fields)


def _build_index(settings: DatasetSettings, tars: Sequence[Path], folder: Path) -> CacheManifest:
    """Writes the index's chunks into `folder` and returns its manifest. Raises if the tars fail validation."""
    reader = SplitReader.from_files(settings, [(tar, str(tar)) for tar in tars])
    sources, chunks = [RawFile(name=str(tar), sha256=digest_file(tar)) for tar in tars], list[CacheChunk]()
    parts = [DatasetStats.compute([], Findings())]
    for number, group in groupby(reader.iter_shard_records(), key=itemgetter(0)):
        records = [Record.from_json(str(record.index), record.to_json()) for _, record in group]  # drops the payloads
        parts.append(DatasetStats.compute(records, Findings()))
        unwritten = ShardInfo(name=shard_name(number), samples=len(records), bytes=0, sha256="")
        chunks += write_chunks(folder, folder, unwritten, records, _encode_records, _DTYPES, sources)
    reader.check_whole_split()
    stats, fingerprints = zip(*parts, strict=True)
    splits = {"all": SplitStats(DatasetStats.merge(stats), list(map(RecordHashes, fingerprints)), list(map(str, tars)))}
    if errors := ValidationReport.from_splits(splits, [reader.findings], rules=settings.checks).errors:
        raise ShardlineError("\n  ".join(["These shards are not fit to use.", *map(str, errors)]))
    counts = Counter(reader.findings.totals)
    return CacheManifest(dataset="", split="", sources=sources, labels=[], dtypes=_DTYPES, chunks=chunks, counts=counts)


def _encode_records(records: Sequence[Record]) -> list[SampleFields]:
    return list(map(_encode_record, records))


def _encode_record(record: Record) -> SampleFields:
    content = record.content
    encoded = canonical_json({"kind": content.kind, **content.to_json(), "item": record.item})
    shapes = [item.shape[:1] if content.modality == "graph" else item.shape for item in get_media(content)]
    return {
        RECORD_FIELD: np.frombuffer(encoded.encode(), dtype=np.uint8),
        SIZES_FIELD: [len(getattr(content, "text", encoded)), sum(int(np.prod(shape)) for shape in shapes)],
        ORIGIN_FIELD: SampleOrigin(record.index, 0, record.file_index, record.line),
        **encode_media_fields(record),
    }
