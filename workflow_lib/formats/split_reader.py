"""Raw files to records, for any format."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from workflow_lib.core import limits
from workflow_lib.core.content import PlainText, RecordContent
from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.core.findings import Findings
from workflow_lib.core.formatting import format_count
from workflow_lib.core.nested_dicts import flatten_dict
from workflow_lib.core.records import Record
from workflow_lib.formats.base import DOCUMENT_KEY, EMPTY_RECORD, DatasetSettings, Entry, Reader
from workflow_lib.formats.generated_splits import assign_split
from workflow_lib.formats.sharding import ShardAssigner
from workflow_lib.shards.stats import DatasetStats, Fingerprints, SplitStats
from workflow_lib.shards.validation import REJECTED_RECORD, ValidationReport
from workflow_lib.sources.text import UnreadableFileError
from workflow_lib.tagging.schemes import TagScheme


class SplitReader:
    """Reads a split's files in order, and gathers findings and notes as it goes."""

    def __init__(
        self,
        settings: DatasetSettings,
        files: Sequence[tuple[Path, str]],
        split: str | None = None,
        write_reject: Callable[[bytes], object] | None = None,
        first_file_index: int = 0,
        has_all_files: bool = True,
    ) -> None:
        """`is_whole` is false where the split has other files too."""
        self._settings, self._has_all_files = settings, has_all_files
        numbered = enumerate(files, first_file_index)
        self._readers = {file: reader for file, named in numbered if (reader := settings.reader(*named))}
        self._shard_assigner = ShardAssigner(settings)
        self._group_by = settings.group_by
        self._skip_errors = settings.on_error == "skip"
        self._write_reject = write_reject
        self._split = split
        self._split_ratios = settings.divide if split in (settings.divide or ()) else None
        self._readers_by_description: dict[str, list[Reader[Any]]] = {}
        self.findings = Findings()
        self.num_entries = 0
        """Of the split so far, sound or not."""

    def iter_records(self) -> Iterator[Record]:
        return (record for _, record in self.iter_shard_records())

    def iter_shard_records(self, part: int = 0, num_parts: int = 1) -> Iterator[tuple[int, Record]]:
        """Of the shards that are this part's. A file's own errors go to the first part, so they come once."""
        reports_files = not part and self._belongs_to_split(None)
        for file, reader in self._readers.items():
            try:
                for shard, record in self._read_file(file, reader, lambda shard: shard % num_parts == part):
                    yield from [(shard, record)] if record else []
            except UnreadableFileError as error:
                if reports_files:
                    self.findings.error("unreadable file", error.place, error.message)
        if reports_files and self._has_all_files:
            self._settings.check_across_files([reader.path for reader in self._readers.values()], self.findings)
        if not self.num_entries and not part and self._readers_by_description:
            message = "and the split's other files hold only empty records. Fill them."
            if self._split_ratios:
                message = f"`divide` gives '{self._split}' nothing. Raise its share"
                message += ", or make `group_by` finer." if self._group_by else "."
            self.findings.error("empty split", next(iter(self._readers.values())).name, message)

    @property
    def notes(self) -> list[str]:
        return summarize_files([self]) if self._belongs_to_split(None) else []

    @property
    def schemes(self) -> set[TagScheme]:
        return {reader.scheme for reader in self._readers.values() if reader.scheme}

    def _read_file(
        self, file: int, reader: Reader[Any], wanted: Callable[[int], bool]
    ) -> Iterator[tuple[int, Record | None]]:
        findings = Findings()
        for entry in self._iter_entries(reader):
            findings = Findings() if findings.listed else findings  # making one takes longer than parsing a record
            # In a generated split, only its content says whose it is.
            if self._split_ratios and not self._belongs_to_split(record := self._parse_record(file, entry, findings)):
                continue
            if wanted(shard := self._shard_assigner.assign(entry)):
                if not self._split_ratios:
                    record = self._parse_record(file, entry, findings)
                if record and (
                    problem := _find_length_error(record.content) or reader.find_content_error(record.content)
                ):
                    findings.error("bad record", reader.place(entry), problem)
                    record = None
                if findings.listed:
                    self._report_findings(findings, reader, entry)
                yield shard, record
            self.num_entries += 1

    def _iter_entries(self, reader: Reader[Any]) -> Iterator[Entry[Any]]:
        entries = reader.entries()
        if first := next(entries, None):
            yield first
        elif not reader.counts[EMPTY_RECORD]:
            raise UnreadableFileError(reader.name, "holds no records. Fill it, or take it out of the config.")
        yield from entries
        self._readers_by_description.setdefault(reader.describe() if first else "no records", []).append(reader)

    def _parse_record(self, file: int, entry: Entry[Any], findings: Findings) -> Record | None:
        reader = self._readers[file]
        if not (parsed := reader.parse(entry, findings)):
            return None
        facts = flatten_dict(parsed.metadata) if self._group_by else {}
        group = parsed.content.split_group or _normalize_id(
            facts.get(self._group_by or "", facts.get(str(self._group_by).lower()))
        )
        if self._group_by and group is None:
            known = [name for name, value in facts.items() if _normalize_id(value)]
            message = f"has no `{self._group_by}`, which `group_by` names. {did_you_mean(self._group_by, known)}"
            findings.error("no group", reader.place(entry), message)
            return None
        document = _normalize_id(parsed.metadata.get(DOCUMENT_KEY))
        return Record(self.num_entries, file, entry.line, parsed.content, document, group, entry.item)

    def _report_findings(self, findings: Findings, reader: Reader[Any], entry: Entry[Any]) -> None:
        if self._skip_errors and (errors := findings.with_severity("error")):
            self.findings.warn(REJECTED_RECORD, errors[0].place, f"{errors[0].message} It is left out.")
            reject = {"file": reader.name, "line": entry.line, "error": errors[0].message}
            if self._write_reject:
                self._write_reject(
                    f"{json.dumps(reject | {'record': reader.get_raw_record(entry)}, default=str)}\n".encode()
                )
        else:
            self.findings.extend(findings)

    def _belongs_to_split(self, record: Record | None) -> bool:
        """Of generated splits, the first answers for whatever is no record."""
        if not self._split_ratios:
            return True
        owner = (
            assign_split(record.group or record.content.input_key, self._split_ratios)
            if record
            else next(iter(self._split_ratios))
        )
        return owner == self._split


def summarize_files(splits: Iterable[SplitReader]) -> list[str]:
    """A line for all the files that were read alike."""
    alike: dict[str, list[Reader[Any]]] = {}
    for split in splits:
        for description, readers in split._readers_by_description.items():
            alike.setdefault(description, []).extend(readers)
    notes = []
    for description, readers in alike.items():
        others = f" and {len(readers) - 1:,} more" if len(readers) > 1 else ""
        counts = sum((reader.counts for reader in readers), Counter[str]())
        facts = [description, *(format_count(count, noun) for noun, count in counts.items())]
        notes.append(f"{readers[0].name}{others}: {', '.join(facts)}")
    return notes


def _find_length_error(content: RecordContent) -> str | None:
    most = limits.MAX_RECORD_CHARS if isinstance(content, PlainText) else limits.MAX_ANNOTATED_CHARS
    if (characters := content.num_chars) <= most:
        return None
    return (
        f"has {characters:,} characters of text, and a record of {content.display_name} may have {most:,}. Cut it up."
    )


def _normalize_id(value: Any) -> str | None:
    """7, 7.0 and "7" are one patient."""
    if value is None:
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int):
        return None
    return str(value).strip().encode(errors="backslashreplace").decode() or None


def open_raw_source(settings: DatasetSettings, source: Path) -> tuple[SplitReader, list[str]]:
    """For a file or folder outside any config: its reader, and the names that a record's `file` counts in."""
    if not (source := settings.resolve_path(str(source))).exists():
        raise ShardlineError(f"There is no file or folder {source}.")
    if not (files := settings.list_files(source)):
        raise ShardlineError(f"{source} holds no {settings.format} files.")
    return SplitReader(settings, [(path, str(path)) for path in files]), [str(path) for path in files]


def compute_dataset_stats(reader: SplitReader) -> tuple[DatasetStats, Fingerprints, dict[tuple[int, int], str]]:
    """With each record's `item`, by its file and line."""
    items = {}

    def records() -> Iterator[Record]:
        for record in reader.iter_records():
            if record.item:
                items[record.file_index, record.line] = record.item
            yield record

    return *DatasetStats.compute(records(), Findings()), items


def validate_raw_source(settings: DatasetSettings, source: Path) -> ValidationReport:
    reader, names = open_raw_source(settings, source)
    census, fingerprints, items = compute_dataset_stats(reader)
    splits = {"all": SplitStats(census, fingerprints, names, items.get)}
    return ValidationReport.from_splits(splits, [reader.findings], reader.notes, settings.checks)
