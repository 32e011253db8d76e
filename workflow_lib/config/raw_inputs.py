"""Describes a split's raw files by their digests, which are cached by each file's status, as in git.

Sidecar files are those that a raw file needs, such as the images that a table names. A span is a run of a file's lines
or row groups, which a job can read without the rest.
"""

import json
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from workflow_lib.core.digests import digest_file, stat_signature
from workflow_lib.core.files import atomic_write_text, list_visible_files
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.settings import FrozenModel
from workflow_lib.formats.base import DatasetSettings
from workflow_lib.sources.hashing import MIN_ANNOUNCED_BYTES, digest_sources
from workflow_lib.sources.spans import Span

STATE_DIR = Path(".snakemake/shardline")
"""The folder for the state of the controlling `snakemake` process, such as snapshots and cached digests."""
MIN_CACHEABLE_AGE_SECONDS = 2
"""A younger file's digest is not cached, since the file could change again unnoticed within the same clock tick."""
HASHED_DIR = STATE_DIR / "hashed"
"""Holds the digests that SLURM jobs have computed, until the controller adds them to its cache."""
MAX_QUICK_HASH_BYTES = 2e9
"""The most new raw data that a dry run, or a controller that submits jobs, hashes itself."""
UNHASHED = "unhashed"
"""Stands for the digest of a raw file that has not been hashed yet."""


class RawInput(FrozenModel):
    """Identifies one raw file, folder or download of a split."""

    name: str
    """The path of a local file or folder, or a download's URL in a form that shows no secret."""
    sha256: str
    """The digest of a local input's content with its sidecar files. For a URL, it is the one that the config gives."""
    size: int | None = None
    """The bytes of a local input with its sidecar files, or None for a URL or a hub dataset."""
    is_download: bool = False
    version: str | None = None
    """The version of an object in cloud storage. `sha256` is then the digest of its name and version."""
    is_public: bool = False
    """Whether that object is read without credentials."""
    is_from_hub: bool = False
    """Whether this is a hub dataset. `sha256` is then the digest of its settings, and not of its content."""
    spans: tuple[Span, ...] = ()
    has_sidecars: bool = False
    signature: str | None = None
    """The digest of the input's status, while which it has `sha256`. None for an input that had only just changed."""

    def path(self, layout: ResultsLayout) -> Path:
        """Returns where the input lies on disk, which for a download is under `results`."""
        return layout.download_path(self.sha256) if self.is_download else Path(self.name)

    def readable_path(self, layout: ResultsLayout, dataset: DatasetSettings) -> Path:
        """Returns what the dataset's reader opens: `path`, or the folder of a hub dataset that is fetched as files."""
        is_folder = self.is_from_hub and dataset.fetches_whole_repository
        return layout.download_dir(self.sha256) if is_folder else self.path(layout)


class DigestCache:
    """Caches file digests on disk, and hashes a file again only when its size, times or inode change.

    The ctime catches an edit after which the mtime was restored. Past `max_bytes` of new raw data in all, `describe`
    hashes nothing, and gives the digest `UNHASHED`.
    """

    def __init__(self, path: Path = STATE_DIR / "digests.json", max_bytes: float = math.inf) -> None:
        self._path, self._bytes_left = path, max_bytes
        self._entries: dict[str, list[Any]] = {}
        self._from_jobs = list_visible_files(path.with_name(HASHED_DIR.name))
        self._is_dirty = bool(self._from_jobs)
        for file in (path, *self._from_jobs):
            with suppress(OSError, ValueError):
                self._entries |= json.loads(file.read_bytes())

    def digest(self, file: Path) -> str:
        """Returns a file's digest."""
        key, status, started = str(file.absolute()), stat_signature([file]), time.time()
        signature, digest, *_ = self._entries.get(key, [None, None])
        if signature != status.digest:
            digest = digest_file(file)
            if started - status.changed > MIN_CACHEABLE_AGE_SECONDS:
                self._entries[key], self._is_dirty = [status.digest, digest], True
        return str(digest)

    def describe(self, files: Sequence[Path], dataset: DatasetSettings) -> list[RawInput]:
        """Returns the digest, size and spans of each of a split's files or folders."""
        statuses = {file: stat_signature(chain([file], dataset.list_sidecar_files(file))) for file in files}
        # Two splits may read one folder with different sidecar files.
        variants = {
            file: dataset.get_source_split(str(file)) if file.is_dir() else dataset.span_lines for file in files
        }
        keys = {file: f"{file.absolute()}#{variant}" for file, variant in variants.items()}
        entries = {file: self._entries.get(key, [None]) for file, key in keys.items()}
        new = [file for file in statuses if entries[file][0] != statuses[file].digest]
        started, total_bytes = time.time(), sum(statuses[file].size for file in new)
        if total_bytes > self._bytes_left:
            entries |= {file: [None, UNHASHED] for file in new}
        elif new:
            self._bytes_left -= total_bytes
            results = digest_sources(new, dataset.list_sidecar_files, dataset.span_lines, total_bytes)
            try:
                for file, (digest, spans) in zip(new, results, strict=True):
                    is_settled = started - statuses[file].changed > MIN_CACHEABLE_AGE_SECONDS
                    entries[file] = [statuses[file].digest if is_settled else None, digest, *spans]
                    if is_settled:
                        self._entries[keys[file]], self._is_dirty = entries[file], True
            finally:
                if total_bytes >= MIN_ANNOUNCED_BYTES:  # so that Ctrl-C, or a later error in the config, loses none
                    self.save()
        return [_build_input(file, statuses[file].size, *entries[file]) for file in files]

    def save(self, always: bool = False) -> None:
        """Writes the cache to disk if it has new entries, or `always`."""
        if self._is_dirty or always:
            atomic_write_text(self._path, json.dumps(self._entries))
            for file in self._from_jobs:
                file.unlink(missing_ok=True)


def _build_input(file: Path, size: int, signature: str | None, digest: str, *spans: Span) -> RawInput:
    has_sidecars = file.is_dir() or size > file.stat().st_size
    return RawInput(
        name=str(file), sha256=digest, size=size, spans=spans, has_sidecars=has_sidecars, signature=signature
    )
