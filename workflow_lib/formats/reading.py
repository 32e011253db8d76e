"""Raw files to records, for any format."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from workflow_lib.core.errors import ShardlineError, suggest
from workflow_lib.core.findings import Findings
from workflow_lib.core.records import Record
from workflow_lib.core.units import plural
from workflow_lib.formats.base import DOCUMENT, EMPTY, DatasetSettings, Entry, Reader
from workflow_lib.formats.division import split_for
from workflow_lib.formats.text import UnreadableFile
from workflow_lib.shards.census import Census, SplitCensus
from workflow_lib.shards.validation import REJECTED, ValidationReport
from workflow_lib.tagging.schemes import Scheme


class SplitReader:
    """Reads a split's files in order, and gathers findings and notes as it goes."""

    def __init__(
        self,
        settings: DatasetSettings,
        files: Sequence[tuple[Path, str]],
        split: str | None = None,
        keep_reject: Callable[[bytes], object] = lambda line: None,
    ) -> None:
        self._readers = {file: reader for file, named in enumerate(files) if (reader := settings.reader(*named))}
        self._group_by = settings.group_by
        self._skips = settings.on_error == "skip"
        self._keep_reject = keep_reject
        self._split = split
        self._shares = settings.divide if split in (settings.divide or ()) else None
        self._described: dict[str, list[Reader[Any]]] = {}
        self.findings = Findings()

    def records(self, wanted: Callable[[int], bool] = lambda number: True) -> Iterator[Record]:
        """Those whose number is wanted. A file's own errors go to whoever wants record 0, so they come once."""
        number, reports_files = 0, wanted(0) and self._is_mine(None)
        for file, reader in self._readers.items():
            try:
                for entry in self._entries(reader):
                    if self._shares or wanted(number):  # in a generated split, only its content says whose it is
                        record = self._record(number, file, entry, findings := Findings())
                        if not self._is_mine(record):
                            continue
                        if wanted(number):
                            self._note(findings, reader, entry)
                            yield from [record] if record else []
                    number += 1
            except UnreadableFile as error:
                if reports_files:
                    self.findings.error("unreadable file", error.place, error.message)
        if not number and wanted(0) and self._described:
            message = "and the split's other files hold only empty records. Fill them."
            if self._shares:
                message = f"`divide` gives '{self._split}' nothing. Raise its share"
                message += ", or make `group_by` finer." if self._group_by else "."
            self.findings.error("empty split", next(iter(self._readers.values())).name, message)

    @property
    def notes(self) -> list[str]:
        """A line for all the files that were read alike."""
        notes = []
        for description, readers in self._described.items() if self._is_mine(None) else ():
            others = f" and {len(readers) - 1:,} more" if len(readers) > 1 else ""
            counts = sum((reader.counts for reader in readers), Counter[str]())
            facts = [description, *(plural(count, noun) for noun, count in counts.items())]
            notes.append(f"{readers[0].name}{others}: {', '.join(facts)}")
        return notes

    @property
    def schemes(self) -> set[Scheme]:
        return {reader.scheme for reader in self._readers.values() if reader.scheme}

    def _entries(self, reader: Reader[Any]) -> Iterator[Entry[Any]]:
        entries = reader.entries()
        if first := next(entries, None):
            yield first
        elif not reader.counts[EMPTY]:
            raise UnreadableFile(reader.name, "holds no records. Fill it, or take it out of the config.")
        yield from entries
        self._described.setdefault(reader.describe() if first else "no records", []).append(reader)

    def _record(self, number: int, file: int, entry: Entry[Any], findings: Findings) -> Record | None:
        reader = self._readers[file]
        if not (parsed := reader.parse(entry, findings)):
            return None
        facts = dict(_flattened(parsed.facts)) if self._group_by else {}
        group = _as_id(facts.get(self._group_by or "", facts.get(str(self._group_by).lower())))
        if self._group_by and group is None:
            known = [name for name, value in facts.items() if _as_id(value)]
            message = f"has no `{self._group_by}`, which `group_by` names. {suggest(self._group_by, known)}"
            findings.error("no group", f"{reader.name}:{entry.line}", message)
            return None
        return Record(number, file, entry.line, parsed.content, _as_id(parsed.facts.get(DOCUMENT)), group)

    def _note(self, findings: Findings, reader: Reader[Any], entry: Entry[Any]) -> None:
        if self._skips and (errors := findings.of("error")):
            self.findings.warn(REJECTED, errors[0].place, f"{errors[0].message} It is left out.")
            reject = {"file": reader.name, "line": entry.line, "error": errors[0].message}
            self._keep_reject(f"{json.dumps(reject | {'record': reader.as_found(entry)}, default=str)}\n".encode())
        elif findings.listed:
            self.findings.add_all(findings)

    def _is_mine(self, record: Record | None) -> bool:
        """Of generated splits, the first answers for whatever is no record."""
        if not self._shares:
            return True
        owner = split_for(record.group or record.content.given, self._shares) if record else next(iter(self._shares))
        return owner == self._split


def _as_id(value: Any) -> str | None:
    """7, 7.0 and "7" are one patient."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int):
        return None
    return str(value).strip().encode(errors="backslashreplace").decode() or None


def _flattened(facts: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in facts.items():
        yield from _flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else [(f"{prefix}{name}", value)]


def open_files(settings: DatasetSettings, source: Path) -> tuple[SplitReader, list[str]]:
    """For a file or folder outside any config: its reader, and the names that a record's `file` counts in."""
    if not (source := settings.locate(str(source))).exists():
        raise ShardlineError(f"There is no file or folder {source}.")
    if not (files := settings.files_of(source)):
        raise ShardlineError(f"{source} holds no {settings.format} files.")
    return SplitReader(settings, [(path, str(path)) for path in files]), [str(path) for path in files]


def validate_raw(settings: DatasetSettings, source: Path) -> ValidationReport:
    reader, names = open_files(settings, source)
    census, fingerprints = Census.take(reader.records(), Findings())
    splits = {"all": SplitCensus(census, fingerprints, names)}
    return ValidationReport.of(splits, [reader.findings], reader.notes, settings.checks)
