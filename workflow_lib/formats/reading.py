"""Raw files to records, for any format."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from workflow_lib.core import limits
from workflow_lib.core.content import Content, PlainText
from workflow_lib.core.errors import ShardlineError, suggest
from workflow_lib.core.findings import Findings
from workflow_lib.core.nested import flattened
from workflow_lib.core.records import Record
from workflow_lib.core.units import plural
from workflow_lib.formats.base import DOCUMENT, EMPTY, DatasetSettings, Entry, Reader
from workflow_lib.formats.division import split_for
from workflow_lib.formats.sharding import ShardCutter
from workflow_lib.shards.census import Census, Fingerprints, SplitCensus
from workflow_lib.shards.validation import REJECTED, ValidationReport
from workflow_lib.sources.text import UnreadableFile
from workflow_lib.tagging.schemes import Scheme


class SplitReader:
    """Reads a split's files in order, and gathers findings and notes as it goes."""

    def __init__(
        self,
        settings: DatasetSettings,
        files: Sequence[tuple[Path, str]],
        split: str | None = None,
        keep_reject: Callable[[bytes], object] | None = None,
        first_file: int = 0,
        is_whole: bool = True,
    ) -> None:
        """`is_whole` is false where the split has other files too."""
        self._settings, self._is_whole = settings, is_whole
        numbered = enumerate(files, first_file)
        self._readers = {file: reader for file, named in numbered if (reader := settings.reader(*named))}
        self._cutter = ShardCutter(settings)
        self._group_by = settings.group_by
        self._skips = settings.on_error == "skip"
        self._keep_reject = keep_reject
        self._split = split
        self._shares = settings.divide if split in (settings.divide or ()) else None
        self._described: dict[str, list[Reader[Any]]] = {}
        self.findings = Findings()
        self.entries = 0
        """Of the split so far, sound or not."""

    def records(self) -> Iterator[Record]:
        return (record for _, record in self.by_shard())

    def by_shard(self, part: int = 0, parts: int = 1) -> Iterator[tuple[int, Record]]:
        """Of the shards that are this part's. A file's own errors go to the first part, so they come once."""
        reports_files = not part and self._is_mine(None)
        for file, reader in self._readers.items():
            try:
                for shard, record in self._read(file, reader, lambda shard: shard % parts == part):
                    yield from [(shard, record)] if record else []
            except UnreadableFile as error:
                if reports_files:
                    self.findings.error("unreadable file", error.place, error.message)
        if reports_files and self._is_whole:
            self._settings.check_together([reader.path for reader in self._readers.values()], self.findings)
        if not self.entries and not part and self._described:
            message = "and the split's other files hold only empty records. Fill them."
            if self._shares:
                message = f"`divide` gives '{self._split}' nothing. Raise its share"
                message += ", or make `group_by` finer." if self._group_by else "."
            self.findings.error("empty split", next(iter(self._readers.values())).name, message)

    @property
    def notes(self) -> list[str]:
        return join_notes([self]) if self._is_mine(None) else []

    @property
    def schemes(self) -> set[Scheme]:
        return {reader.scheme for reader in self._readers.values() if reader.scheme}

    def _read(
        self, file: int, reader: Reader[Any], wanted: Callable[[int], bool]
    ) -> Iterator[tuple[int, Record | None]]:
        findings = Findings()
        for entry in self._entries(reader):
            findings = Findings() if findings.listed else findings  # making one takes longer than parsing a record
            # In a generated split, only its content says whose it is.
            if self._shares and not self._is_mine(record := self._record(file, entry, findings)):
                continue
            if wanted(shard := self._cutter.place(entry)):
                if not self._shares:
                    record = self._record(file, entry, findings)
                if record and (problem := _too_long(record.content) or reader.check(record.content)):
                    findings.error("bad record", reader.place(entry), problem)
                    record = None
                if findings.listed:
                    self._note(findings, reader, entry)
                yield shard, record
            self.entries += 1

    def _entries(self, reader: Reader[Any]) -> Iterator[Entry[Any]]:
        entries = reader.entries()
        if first := next(entries, None):
            yield first
        elif not reader.counts[EMPTY]:
            raise UnreadableFile(reader.name, "holds no records. Fill it, or take it out of the config.")
        yield from entries
        self._described.setdefault(reader.describe() if first else "no records", []).append(reader)

    def _record(self, file: int, entry: Entry[Any], findings: Findings) -> Record | None:
        reader = self._readers[file]
        if not (parsed := reader.parse(entry, findings)):
            return None
        facts = flattened(parsed.facts) if self._group_by else {}
        group = parsed.content.group or _as_id(facts.get(self._group_by or "", facts.get(str(self._group_by).lower())))
        if self._group_by and group is None:
            known = [name for name, value in facts.items() if _as_id(value)]
            message = f"has no `{self._group_by}`, which `group_by` names. {suggest(self._group_by, known)}"
            findings.error("no group", reader.place(entry), message)
            return None
        document = _as_id(parsed.facts.get(DOCUMENT))
        return Record(self.entries, file, entry.line, parsed.content, document, group, entry.item)

    def _note(self, findings: Findings, reader: Reader[Any], entry: Entry[Any]) -> None:
        if self._skips and (errors := findings.of("error")):
            self.findings.warn(REJECTED, errors[0].place, f"{errors[0].message} It is left out.")
            reject = {"file": reader.name, "line": entry.line, "error": errors[0].message}
            if self._keep_reject:
                self._keep_reject(f"{json.dumps(reject | {'record': reader.as_found(entry)}, default=str)}\n".encode())
        else:
            self.findings.add_all(findings)

    def _is_mine(self, record: Record | None) -> bool:
        """Of generated splits, the first answers for whatever is no record."""
        if not self._shares:
            return True
        owner = split_for(record.group or record.content.given, self._shares) if record else next(iter(self._shares))
        return owner == self._split


def join_notes(splits: Iterable[SplitReader]) -> list[str]:
    """A line for all the files that were read alike."""
    alike: dict[str, list[Reader[Any]]] = {}
    for split in splits:
        for description, readers in split._described.items():
            alike.setdefault(description, []).extend(readers)
    notes = []
    for description, readers in alike.items():
        others = f" and {len(readers) - 1:,} more" if len(readers) > 1 else ""
        counts = sum((reader.counts for reader in readers), Counter[str]())
        facts = [description, *(plural(count, noun) for noun, count in counts.items())]
        notes.append(f"{readers[0].name}{others}: {', '.join(facts)}")
    return notes


def _too_long(content: Content) -> str | None:
    most = limits.RECORD_CHARACTERS if isinstance(content, PlainText) else limits.ANNOTATED_CHARACTERS
    if (characters := content.characters) <= most:
        return None
    return f"has {characters:,} characters of text, and a record of {content.noun} may have {most:,}. Cut it up."


def _as_id(value: Any) -> str | None:
    """7, 7.0 and "7" are one patient."""
    if value is None:
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int):
        return None
    return str(value).strip().encode(errors="backslashreplace").decode() or None


def open_files(settings: DatasetSettings, source: Path) -> tuple[SplitReader, list[str]]:
    """For a file or folder outside any config: its reader, and the names that a record's `file` counts in."""
    if not (source := settings.locate(str(source))).exists():
        raise ShardlineError(f"There is no file or folder {source}.")
    if not (files := settings.files_of(source)):
        raise ShardlineError(f"{source} holds no {settings.format} files.")
    return SplitReader(settings, [(path, str(path)) for path in files]), [str(path) for path in files]


def take_census(reader: SplitReader) -> tuple[Census, Fingerprints, dict[tuple[int, int], str]]:
    """With each record's `item`, by its file and line."""
    items = {}

    def records() -> Iterator[Record]:
        for record in reader.records():
            if record.item:
                items[record.file, record.line] = record.item
            yield record

    return *Census.take(records(), Findings()), items


def validate_raw(settings: DatasetSettings, source: Path) -> ValidationReport:
    reader, names = open_files(settings, source)
    census, fingerprints, items = take_census(reader)
    splits = {"all": SplitCensus(census, fingerprints, names, items.get)}
    return ValidationReport.of(splits, [reader.findings], reader.notes, settings.checks)
