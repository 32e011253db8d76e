"""Finds and reads the raw data files that a checkpoint's provenance names, as those files are now."""

import tempfile
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.core.digests import digest_source
from workflow_lib.core.errors import ShardlineError
from workflow_lib.formats.base import FORMATS, DatasetSettings
from workflow_lib.shards.manifest import RawFile
from workflow_lib.sources.archives import unpack
from workflow_lib.sources.settings import HubSplit, digest_object_name
from workflow_lib.sources.text import read_lines
from workflow_lib.training.provenance import DatasetProvenance


class FileUnavailableError(ShardlineError):
    """Raised if a raw file cannot be checked, because the file is missing or its format's plugin is not loaded."""


@dataclass(frozen=True)
class RecordedRawFile:
    """Gives access to one raw file of one of a checkpoint's datasets."""

    checkpoint: AuditedCheckpoint
    dataset: DatasetProvenance
    """The split that was read from the file."""
    file: RawFile
    """The file's recorded name and digest."""
    path_override: Path | None = None
    """Where the file is now, if it has been renamed. None looks for the file under its recorded name."""
    settings: dict[str, Any] | None = None
    """The dataset's block of the config, as recorded with held-out scores. None takes it from the provenance."""

    def is_unchanged(self) -> bool:
        """Returns whether the file still has the recorded digest. May raise `FileUnavailableError`.

        The digest also covers the sidecar files, which the format reads along with the file.
        """
        if self.file.archive and not self.path_override:
            return replace(self, file=self.file.archive).is_unchanged()
        is_download = "://" in self.file.name
        with chdir(self.checkpoint.project_dir):
            if not (path := self._resolve_path()).exists():
                raise FileUnavailableError("it is not downloaded here" if is_download else f"it is not in {Path.cwd()}")
            sidecars = () if is_download else self._parse_settings().list_sidecar_files(path)
            return digest_source(path, sidecars) == self.file.sha256

    def find_record_start(self, line: int) -> int | None:
        """Returns the first line of the record that contains `line`, in whichever split, or None if no record does.

        Lines count from 1. A record is taken to extend to the start of the next one, or to the end of the file.
        """
        with chdir(self.checkpoint.project_dir), tempfile.TemporaryDirectory() as folder:
            settings, path, start = self._parse_settings(), self._resolve_path(), None
            if (archive := self.file.archive) and not self.path_override:
                unpack(replace(self, file=archive)._resolve_path(), archive.name, Path(folder))
                path = Path(folder, self.file.name.removeprefix(f"{archive.name}/"))
            reader = settings.reader(path, self.file.name)
            for entry in reader.entries() if reader else ():
                if entry.line >= line:
                    return line if entry.line == line else start
                start = entry.line
            try:
                lines = read_lines(path, self.file.name, getattr(settings, "encoding", "utf-8"))
                return start if any(number == line for number, _ in lines) else None
            except (ShardlineError, OSError):  # not a text file, so its line numbers only count its records
                return None

    def _resolve_path(self) -> Path:
        if self.path_override or "://" not in self.file.name:
            return self.path_override or Path(self.file.name)
        sources = (source for split in self._parse_settings().splits.values() for source in split)
        hub_digests = {source.public_url: source.sha256 for source in sources if isinstance(source, HubSplit)}
        own = digest_object_name(self.file.name, self.file.commit) if self.file.commit else self.file.sha256
        return self.checkpoint.layout.download_path(hub_digests.get(self.file.name, own))

    def _parse_settings(self) -> DatasetSettings:
        recorded = self.settings or self.checkpoint.provenance.config["datasets"].get(self.dataset.name)
        try:
            settings: DatasetSettings = FORMATS.parse(recorded)
        except (ValueError, KeyError):
            raise FileUnavailableError("its format is not known here. Name the format's plugin in the config") from None
        return settings.for_split(self.dataset.split)
