"""Jobs that bring things in from outside."""

from pathlib import Path
from typing import Self

from workflow_lib.config.snapshot import Snapshot
from workflow_lib.core.layout import Layout
from workflow_lib.formats.sources import Download
from workflow_lib.models.files import TOKENIZER_FILES, WEIGHT_FILES, is_one_of
from workflow_lib.models.settings import ModelSource
from workflow_lib.stages.jobs.base import Job, no_rerun


class FetchJob(Job):
    stage = "fetch"
    module = "fetch"

    sha256: str
    download: Download = no_rerun()
    mirror: Path | None = no_rerun()

    @property
    def is_pinned(self) -> bool:
        return True

    @classmethod
    def of(cls, snapshot: Snapshot, sha256: str) -> Self:
        config = snapshot.config
        sources = (source for data in config.datasets.values() for split in data.splits.values() for source in split)
        download = next(source for source in sources if isinstance(source, Download) and source.sha256 == sha256)
        return cls(sha256=sha256, download=download, mirror=config.mirror and Path(config.mirror).expanduser())


class _ModelJob(Job):
    module = "fetch_model"
    modules = ("models/fetching.py",)

    source: ModelSource
    files: dict[str, str] | None
    """Where the source is a folder."""

    @property
    def is_pinned(self) -> bool:
        return self.files is None and not self.source.is_run

    @classmethod
    def _of(cls, snapshot: Snapshot, slug: str, patterns: list[str]) -> Self:
        config = snapshot.config
        sources = (
            source for run in config.runs for source in (config.weights_source(run), config.tokenizer_source(run))
        )
        source = next(source for source in sources if source.slug == slug)
        folder = snapshot.model_folders.get(source.name)
        files = folder and {name: digest for name, digest in folder.items() if is_one_of(name, patterns)}
        return cls(source=source, files=files)


class FetchWeightsJob(_ModelJob):
    stage = "fetch_weights"

    @classmethod
    def of(cls, snapshot: Snapshot, source: str) -> Self:
        return cls._of(snapshot, source, WEIGHT_FILES)

    def inputs(self, layout: Layout) -> list[Path]:
        return [layout.run(self.source.name).model] if self.source.is_run else []


class FetchTokenizerJob(_ModelJob):
    stage = "fetch_tokenizer"

    @classmethod
    def of(cls, snapshot: Snapshot, source: str) -> Self:
        return cls._of(snapshot, source, TOKENIZER_FILES)
