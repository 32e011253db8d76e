"""Reads a split's raw files, in any format, into records, and assigns the records to shards."""

import json
import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from workflow_lib.core import limits
from workflow_lib.core.content import PlainText, RecordContent
from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.core.findings import Findings
from workflow_lib.core.nested_dicts import flatten_dict
from workflow_lib.core.records import Record
from workflow_lib.core.tagged_text import TaggedText
from workflow_lib.core.text_batch import TextBatch, unbatch
from workflow_lib.formats.archived import unpack_archives
from workflow_lib.formats.base import (
    DOCUMENT_KEY,
    EMPTY_RECORD,
    UNANNOTATED_TASK,
    DatasetSettings,
    Entry,
    Reader,
    TextColumns,
)
from workflow_lib.formats.entities import EntitySettings, name_mapped_count
from workflow_lib.formats.generated_splits import assign_split
from workflow_lib.formats.sharding import ShardAssigner
from workflow_lib.shards.pieces import FileSummary, format_summaries
from workflow_lib.shards.sketches import SketchFiles, write_sketches
from workflow_lib.shards.stats import DatasetStats, Fingerprints, RecordHashes, SplitStats
from workflow_lib.shards.validation import REJECTED_RECORD, ValidationReport
from workflow_lib.sources.patterns import describe_missing_path, expand_pattern
from workflow_lib.sources.text import UnreadableFileError
from workflow_lib.tagging.schemes import TagScheme

ALL_SHARDS = range(sys.maxsize)


class SplitReader:
    """Reads some of a split's files once, in order. Errors and warnings are collected in `findings`, and not raised.

    `readers` has each file's reader, or None for a file that is read along with another. With `on_error: skip`,
    `write_reject` gets a JSON line for each skipped record. Records are numbered from `first_number`.

    `split` matters only if the `divide` setting generates that split. The reader then keeps the records that hash
    to it, and leaves bad entries and unreadable files to the reader of `divide`'s first split.
    """

    def __init__(
        self,
        settings: DatasetSettings,
        readers: Sequence[Reader[Any] | None],
        split: str | None = None,
        write_reject: Callable[[bytes], object] | None = None,
        first_number: int = 0,
    ) -> None:
        self._settings, self._split = settings, split
        self._write_reject, self._first_number = write_reject, first_number
        self._readers = {index: reader for index, reader in enumerate(readers) if reader}
        self._shard_assigner = ShardAssigner(settings)
        self._label_map = settings.label_map if isinstance(settings, EntitySettings) else {}
        self._split_ratios = settings.divide if split in (settings.divide or ()) else None
        self.reports_files = settings.reports_files(split)
        """Whether this reader reports on whole files, which only one reader of each file does."""
        self.summaries: list[FileSummary] = []
        """What was detected and counted in each file that has been read to its end."""
        self.archive_notes: list[str] = []
        """Lines on the members of archives that are not read, which the caller may add."""
        self.findings = Findings()
        self.num_entries = 0
        """How many entries of the split have been seen so far, valid or not."""
        self.num_passed = self.num_taken = 0
        """How many of those lie before the shards that are read, and how many in them."""

    @classmethod
    def from_files(cls, settings: DatasetSettings, files: Iterable[tuple[Path, str]]) -> Self:
        """Returns a reader of whole files. `files` holds each file's path and its name in messages."""
        return cls(settings, [settings.reader(*file) for file in files])

    def iter_records(self) -> Iterator[Record]:
        """Yields every valid record, and then checks the files as one whole split."""
        yield from (record for _, record in self.iter_shard_records())
        self.check_whole_split()

    def iter_shard_records(self, shards: range = ALL_SHARDS) -> Iterator[tuple[int, Record]]:
        """Yields the shard number and the record, for these shards. The reader of shard 0 reports on whole files."""
        return ((shard, record) for shard, each in self._read_files(shards) for record in unbatch([each]))

    def iter_shard_batches(self, shards: range = ALL_SHARDS) -> Iterator[tuple[int, Record | TextBatch]]:
        """Does the same, but yields plain text in batches, unless a setting needs a look at each record."""
        for reader in self._readers.values():
            reader.may_yield_columns = not (self._split_ratios or self._settings.group_by or self._label_map)
        return self._read_files(shards)

    def count_shards(self) -> int:
        """Passes over all entries without parsing them, and returns how many shards they fill."""
        list(self.iter_shard_batches(range(0)))
        return self._shard_assigner.num_shards

    def check_whole_split(self) -> None:
        """Adds the errors that show only once all of a split's files have been read."""
        self._settings.check_across_files([reader.path for reader in self._readers.values()], self.findings)
        if not self.num_entries and self.summaries:
            report_empty_split(self._settings, self._split, self.summaries[0].name, self.findings)

    @property
    def notes(self) -> list[str]:
        """Lines for the user on what was detected, counted and left out."""
        return [*self.archive_notes, *format_summaries(self.summaries)]

    @property
    def schemes(self) -> set[TagScheme]:
        """The tag schemes of the files that have been read."""
        return {reader.scheme for reader in self._readers.values() if reader.scheme}

    def _read_files(self, shards: range) -> Iterator[tuple[int, Record | TextBatch]]:
        self.reports_files &= 0 in shards
        for file_index in self._readers:
            try:
                yield from self._read_file(file_index, shards)
            except UnreadableFileError as error:
                if self.reports_files:
                    self.findings.error("unreadable file", error.place, error.message)

    def _read_file(self, file_index: int, shards: range) -> Iterator[tuple[int, Record | TextBatch]]:
        reader, findings = self._readers[file_index], Findings()
        for entry in self._iter_entries(reader):
            if isinstance(entry.raw, TextColumns):
                yield from self._assign_columns(file_index, entry.raw, shards)
                continue
            findings = Findings() if findings.listed else findings  # making one takes longer than parsing a record
            # With `divide` a record's content decides its split, so every job must parse every record.
            record = self._parse_record(file_index, entry, findings) if self._split_ratios else None
            if not self._belongs_to_split(record):
                continue
            shard = self._shard_assigner.assign(entry)
            self.num_passed += shard < shards.start
            if shard in shards:
                self.num_taken += 1
                if not self._split_ratios:
                    record = self._parse_record(file_index, entry, findings)
                if record and (problem := _find_record_error(reader, record.content)):
                    findings.error("bad record", reader.place(entry), problem)
                    record = None
                if findings.listed:
                    self._report_findings(findings, reader, entry)
                if record:
                    yield shard, record
            self.num_entries += 1

    def _assign_columns(self, file_index: int, columns: TextColumns, shards: range) -> Iterator[tuple[int, TextBatch]]:
        count = len(columns.lines)
        numbers = self._first_number + self.num_entries + np.arange(count)
        origins = np.column_stack([numbers, np.full(count, file_index), columns.lines])
        batch = TextBatch(origins, columns.texts, columns.documents)
        for shard, rows in self._shard_assigner.assign_texts(count):
            part = batch[rows]
            self.num_entries += len(part)
            self.num_passed += len(part) * (shard < shards.start)
            if shard in shards:
                self.num_taken += len(part)
                yield shard, part

    def _iter_entries(self, reader: Reader[Any]) -> Iterator[Entry[Any]]:
        entries = (each for each in reader.entries() if not isinstance(each.raw, TextColumns) or len(each.raw.lines))
        if first := next(entries, None):
            yield first
        elif reader.span:
            pass
        elif self._settings.allows_empty_files:
            if self.reports_files:
                self.findings.warn("empty file", reader.name, "holds no records.")
        elif not reader.counts[EMPTY_RECORD] and not reader.counts[UNANNOTATED_TASK]:
            raise UnreadableFileError(reader.name, "holds no records. Fill the file, or take it out of the config.")
        yield from entries
        description = reader.describe() if first or reader.span else "no records"
        self.summaries.append(FileSummary(name=reader.name, description=description, counts=reader.counts))

    def _parse_record(self, file_index: int, entry: Entry[Any], findings: Findings) -> Record | None:
        reader, group_by = self._readers[file_index], self._settings.group_by or ""
        if not (parsed := reader.parse(entry, findings)):
            return None
        metadata = flatten_dict(parsed.metadata) if group_by else {}
        group = parsed.content.split_group or _normalize_id(metadata.get(group_by, metadata.get(group_by.lower())))
        if group_by and group is None:
            known = [name for name, value in metadata.items() if _normalize_id(value)]
            message = f"has no `{group_by}`, which `group_by` names. {did_you_mean(group_by, known)}"
            findings.error("no group", reader.place(entry), message)
            return None
        document = _normalize_id(parsed.metadata.get(DOCUMENT_KEY))
        number = self._first_number + self.num_entries
        if isinstance(content := parsed.content, TaggedText):
            reader.counts.update(name_mapped_count(label) for label in content.labels if label in self._label_map)
            content = content.rename_types(self._label_map)
        elif self._label_map:
            message = f"holds {content.display_name}, and `label_map` is for entities. Remove that setting."
            raise UnreadableFileError(reader.name, message)
        return Record(number, file_index, entry.line, content, document, group, entry.item)

    def _report_findings(self, findings: Findings, reader: Reader[Any], entry: Entry[Any]) -> None:
        """Adds one entry's findings to the split's. With `on_error: skip`, its errors become one warning."""
        if self._settings.on_error == "skip" and (errors := findings.with_severity("error")):
            self.findings.warn(REJECTED_RECORD, errors[0].place, f"{errors[0].message} It is left out.")
            if self._write_reject:
                message, raw = errors[0].message, reader.get_raw_record(entry)
                reject = {"file": reader.name, "line": entry.line, "error": message, "record": raw}
                self._write_reject(f"{json.dumps(reject, default=str)}\n".encode())
        else:
            self.findings.extend(findings)

    def _belongs_to_split(self, record: Record | None) -> bool:
        """With `divide`, only the first split reports what is not a record: bad entries, bad files and notes."""
        if not (ratios := self._split_ratios):
            return True
        owner = assign_split(record.group or record.content.input_key, ratios) if record else next(iter(ratios))
        return owner == self._split


def report_empty_split(settings: DatasetSettings, split: str | None, first_file: str, findings: Findings) -> None:
    """Adds the error for a split that has no entry."""
    message = "and the split's other files hold only empty or unannotated records. Add records to the split."
    if split in (settings.divide or ()):
        message = f"`divide` gives '{split}' nothing. Raise that split's ratio"
        message += ", or make `group_by` finer." if settings.group_by else "."
    findings.error("empty split", first_file, message)


def _find_record_error(reader: Reader[Any], content: RecordContent) -> str | None:
    """Checks a record's length, and then runs the reader's slow checks."""
    limit = limits.MAX_RECORD_CHARS if isinstance(content, PlainText) else limits.MAX_ANNOTATED_CHARS
    if (length := content.num_chars) <= limit:
        return reader.find_content_error(content)
    return f"has {length:,} characters of text, and a record of {content.display_name} may have {limit:,}. Split it."


def _normalize_id(value: Any) -> str | None:
    """Returns an id as text, so that 7, 7.0 and "7" are equal. Returns None for a value that cannot be an id."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int):
        return None
    return str(value).strip().encode(errors="backslashreplace").decode() or None


def open_raw_source(settings: DatasetSettings, source: Path) -> tuple[SplitReader, list[str]]:
    """Opens a path or pattern that is in no config. Returns a reader, and the file names by `Record.file_index`."""
    paths: dict[Path, None] = {}
    for path in map(settings.resolve_path, expand_pattern(str(source))):
        if not path.exists():
            raise ShardlineError(describe_missing_path(path))
        if not (found := [path] if settings.unpacks(path, path.name) else settings.list_files(path)):
            raise UnreadableFileError(str(path), f"holds no {settings.format} files.")
        paths |= dict.fromkeys(found)
    folder = tempfile.mkdtemp(prefix="shardline-unpacked-")
    try:
        files, _, notes = unpack_archives(settings, [(path, str(path)) for path in paths], Path(folder))
    except BaseException:
        shutil.rmtree(folder)
        raise
    weakref.finalize(reader := SplitReader.from_files(settings, files), shutil.rmtree, folder, ignore_errors=True)
    reader.archive_notes = notes
    return reader, [name for _, name in files]


def compute_dataset_stats(
    records: Iterable[Record], sketches: SketchFiles | None = None
) -> tuple[DatasetStats, Fingerprints, dict[tuple[int, int], str]]:
    """Returns the records' statistics, their fingerprints, and each record's `item` by file index and line.

    A fingerprint is a row of hashes by which duplicates and leaks are found. An `item` is a record's name within a
    folder or a tar. With `sketches`, it also writes the files from which near copies are found.
    """
    items = {}

    def collect_items() -> Iterator[Record]:
        for record in records:
            if record.item:
                items[record.file_index, record.line] = record.item
            yield record

    passed = write_sketches(collect_items(), sketches, is_train=True) if sketches else collect_items()
    return *DatasetStats.compute(passed, Findings()), items


def validate_raw_source(settings: DatasetSettings, source: Path) -> ValidationReport:
    """Reads a file or folder that is in no config as one split, and returns its validation report."""
    reader, names = open_raw_source(settings, source)
    with tempfile.TemporaryDirectory() as folder:
        sketches = SketchFiles(Path(folder, "signatures"), Path(folder, "passages")) if settings.similarity else None
        stats, fingerprints, items = compute_dataset_stats(reader.iter_records(), sketches)
        splits = {"all": SplitStats(stats, [RecordHashes(fingerprints, sketches)], names, items.get)}
        return ValidationReport.from_splits(splits, [reader.findings], reader.notes, settings.checks)
