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
from workflow_lib.shards.stats import DatasetStats, SplitStats
from workflow_lib.shards.tars import shard_name
from workflow_lib.shards.validation import ValidationReport

RECORD_FIELD = "record"
"""The content's JSON."""
SIZES_FIELD = "sizes"
"""The characters of its text, and the pixels, values or nodes of its media."""
_DTYPES = {RECORD_FIELD: "uint8", SIZES_FIELD: "int64", **MEDIA_DTYPES, ORIGIN_FIELD: "int64"}

log = logging.getLogger(__name__)


def load_or_build_index(name: str, settings: DatasetSettings, split: str, root: Path) -> CacheReader:
    """Made on first use, by reading every tar, and again when one of them has changed."""
    sources = [
        settings.resolve_path(each)
        for source in settings.splits[split]
        for each in settings.expand_pattern(str(source))
    ]
    if lacking := next((path for path in sources if not path.exists()), None):
        raise ShardlineError(f"{name}: there is no file or folder {lacking}.")
    if not (tars := [tar.absolute() for source in sources for tar in settings.list_files(source)]):
        raise ShardlineError(f"{name}: {sources[0]} holds no .tar shards.")
    code = digest_code(find_imported_files([Path(__file__), Path(inspect.getfile(type(settings)))]))
    folder = (
        root / digest_value([stat_signature(tars)[0], settings.model_dump(mode="json", exclude={"splits"}), code])[:24]
    )
    if not folder.exists():
        log.info("Indexing %s, into %s.", name, folder)
        with atomic_folder(folder, replace=False) as draft:
            _build_index(settings, tars, draft).write(draft / "index.json")
    cache = CacheManifest.read(folder / "index.json").model_copy(update={"dataset": name, "split": split})
    for what, count in cache.counts.items():
        log.warning("%s: %s: %d.", name, what, count)
    return CacheReader(folder, cache)


def decode_record(sample: Sample) -> Record:
    origin = sample.origin
    fields = json.loads(sample.fields[RECORD_FIELD].tobytes()) | {"source": {"file": origin.file, "line": origin.line}}
    return Record.from_json(format_record_key(origin.record), fields)


def _build_index(settings: DatasetSettings, tars: Sequence[Path], folder: Path) -> CacheManifest:
    reader = SplitReader(settings, [(tar, str(tar)) for tar in tars])
    sources, chunks = [RawFile(name=str(tar), sha256=digest_file(tar)) for tar in tars], list[CacheChunk]()
    counted = [DatasetStats.compute([], Findings())]
    for number, group in groupby(reader.iter_shard_records(), key=itemgetter(0)):
        records = [Record.from_json(str(each.index), each.to_json()) for _, each in group]  # without the payloads
        counted.append(DatasetStats.compute(records, Findings()))
        unwritten = ShardInfo(name=shard_name(number), samples=len(records), bytes=0, sha256="")
        chunks += write_chunks(
            folder, folder, unwritten, records, lambda own: list(map(_encode_record, own)), _DTYPES, sources
        )
    census, fingerprints = (
        DatasetStats.merge([each for each, _ in counted]),
        np.concatenate([rows for _, rows in counted]),
    )
    whole = {"all": SplitStats(census, fingerprints, list(map(str, tars)))}
    if errors := ValidationReport.from_splits(whole, [reader.findings], rules=settings.checks).errors:
        raise ShardlineError("\n  ".join(["These shards are not fit to use.", *map(str, errors)]))
    counts = Counter(reader.findings.totals)
    return CacheManifest(dataset="", split="", sources=sources, labels=[], dtypes=_DTYPES, chunks=chunks, counts=counts)


def _encode_record(record: Record) -> SampleFields:
    content = record.content
    stored = canonical_json({"kind": content.kind, **content.to_json(), "item": record.item})
    shapes = [each.shape[:1] if content.modality == "graph" else each.shape for each in get_media(content)]
    return {
        RECORD_FIELD: np.frombuffer(stored.encode(), dtype=np.uint8),
        SIZES_FIELD: [len(getattr(content, "text", stored)), sum(int(np.prod(shape)) for shape in shapes)],
        ORIGIN_FIELD: SampleOrigin(record.index, 0, record.file_index, record.line),
        **encode_media_fields(record),
    }
