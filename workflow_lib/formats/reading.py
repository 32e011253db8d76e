"""Raw files to records, for any format."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from workflow_lib.core.findings import Findings
from workflow_lib.core.records import Record
from workflow_lib.formats.base import DatasetSettings, UnreadableFile
from workflow_lib.shards.census import Census, SplitCensus
from workflow_lib.shards.validation import ValidationReport


class SplitReader:
    """Reads a split's files in order, and gathers findings and notes as it goes."""

    def __init__(self, settings: DatasetSettings, files: Sequence[tuple[Path, str]]) -> None:
        self._readers = [settings.reader(path, name) for path, name in files]
        self.findings = Findings()
        self.notes: list[str] = []

    def records(self, wanted: Callable[[int], bool] = lambda number: True) -> Iterator[Record]:
        """Those whose number is wanted. A file's own errors go to whoever wants record 0, so they come once."""
        number = 0
        for file, reader in enumerate(self._readers):
            first = number
            try:
                for entry in reader.entries():
                    if wanted(number) and (content := reader.parse(entry, self.findings)):
                        yield Record(number, file, entry.line, content)
                    number += 1
                if number == first:
                    raise UnreadableFile(reader.name, "holds no records. Fill it, or take it out of the config.")
                self.notes.append(f"{reader.name}: {reader.describe()}")
            except UnreadableFile as error:
                if wanted(0):
                    self.findings.error("unreadable file", error.place, error.message)


def validate_raw(settings: DatasetSettings, files: Sequence[Path]) -> ValidationReport:
    reader = SplitReader(settings, [(path, str(path)) for path in files])
    census, fingerprints = Census.take(reader.records(), Findings())
    split = SplitCensus(census, fingerprints, [str(path) for path in files])
    return ValidationReport.of({"all": split}, [reader.findings], reader.notes)
