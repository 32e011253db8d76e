"""The raw files that a checkpoint names, as they are now."""

from contextlib import chdir
from pathlib import Path
from typing import Any

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.core.digests import digest_source
from workflow_lib.core.errors import ShardlineError
from workflow_lib.formats.base import FORMATS, DatasetSettings
from workflow_lib.shards.manifest import RawFile
from workflow_lib.sources.settings import HubSplit
from workflow_lib.sources.text import read_lines
from workflow_lib.training.provenance import DatasetProvenance


class FileUnavailableError(ShardlineError):
    pass


class RecordedRawFile:
    def __init__(
        self,
        checkpoint: AuditedCheckpoint,
        dataset: DatasetProvenance,
        file: RawFile,
        path_override: Path | None = None,
        settings: dict[str, Any] | None = None,
    ) -> None:
        """`copy` is where it lies now, under another name. `settings` are its dataset's, by default as trained on."""
        self._path_override = path_override
        self._recorded_settings = settings or checkpoint.provenance.config["datasets"].get(dataset.name)
        self._checkpoint, self._dataset, self._file = checkpoint, dataset, file
        self._is_download = "://" in file.name

    def is_intact(self) -> bool:
        """Raises `OutOfReach` where that cannot be told."""
        with chdir(self._checkpoint.project_dir):
            if not (path := self._resolve_path()).exists():
                raise FileUnavailableError(
                    "it is not downloaded here" if self._is_download else f"it is not in {Path.cwd()}"
                )
            companions = () if self._is_download else self._dataset_settings().list_sidecar_files(path)
            return digest_source(path, companions) == self._file.sha256

    def find_record_start(self, line: int) -> int | None:
        """The first line of the record that a line belongs to, whichever split that went to."""
        with chdir(self._checkpoint.project_dir):
            settings, path, start = self._dataset_settings(), self._resolve_path(), None
            reader = settings.reader(path, self._file.name)
            for entry in reader.entries() if reader else ():
                if entry.line >= line:
                    return line if entry.line == line else start
                start = entry.line
            try:
                lines = read_lines(path, self._file.name, getattr(settings, "encoding", "utf-8"))
                return start if any(number == line for number, _ in lines) else None
            except (ShardlineError, OSError):  # no text file, so its lines only count its records
                return None

    def _resolve_path(self) -> Path:
        if self._path_override or not self._is_download:
            return self._path_override or Path(self._file.name)
        sources = (source for split in self._dataset_settings().splits.values() for source in split)
        hubs = {source.public_url: source.sha256 for source in sources if isinstance(source, HubSplit)}
        return self._checkpoint.layout.download_path(hubs.get(self._file.name, self._file.sha256))

    def _dataset_settings(self) -> DatasetSettings:
        try:
            settings: DatasetSettings = FORMATS.parse(self._recorded_settings)
        except (ValueError, KeyError):
            raise FileUnavailableError("its format is not known here. Name its plugin in the config") from None
        return settings.for_split(self._dataset.split)
