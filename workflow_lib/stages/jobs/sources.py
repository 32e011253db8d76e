"""Jobs that bring things in from outside."""

from collections.abc import Callable
from pathlib import Path
from typing import Self

from workflow_lib.config.snapshot import Snapshot
from workflow_lib.core.digests import PACKAGE
from workflow_lib.core.layout import Layout
from workflow_lib.formats.sources import Download, HubSplit
from workflow_lib.models.files import TOKENIZER_FILES, WEIGHT_FILES, is_one_of
from workflow_lib.models.settings import VISION, ModelSource, TokenizerSource
from workflow_lib.stages.jobs.base import Job, no_rerun


class FetchJob(Job):
    stage = "fetch"
    module = "fetch"

    sha256: str
    download: Download | HubSplit = no_rerun()
    mirror: Path | None = no_rerun()
    whole_repository: bool = no_rerun()

    @property
    def is_pinned(self) -> bool:
        return True

    @classmethod
    def of(cls, snapshot: Snapshot, sha256: str) -> Self:
        config = snapshot.config
        sources = (
            (data, each) for data in config.datasets.values() for split in data.splits.values() for each in split
        )
        data, download = next((data, each) for data, each in sources if getattr(each, "sha256", None) == sha256)
        mirror = config.mirror and Path(config.mirror).expanduser()
        return cls(sha256=sha256, download=download, mirror=mirror, whole_repository=data.fetches_whole_repository)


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
    def _of(cls, snapshot: Snapshot, source_of: Callable[[str], ModelSource], slug: str, patterns: list[str]) -> Self:
        source = next(source for source in map(source_of, snapshot.config.runs) if source.slug == slug)
        folder = snapshot.model_folders.get(source.name)
        files = folder and {name: digest for name, digest in folder.items() if is_one_of(name, patterns)}
        if source.vision and (folder := snapshot.model_folders.get(source.vision.name)):
            files = (files or {}) | {f"{VISION}/{name}": digest for name, digest in folder.items()}
        return cls(source=source, files=files)


class FetchWeightsJob(_ModelJob):
    stage = "fetch_weights"

    @classmethod
    def of(cls, snapshot: Snapshot, source: str) -> Self:
        return cls._of(snapshot, snapshot.config.weights_source, source, WEIGHT_FILES)

    def inputs(self, layout: Layout) -> list[Path]:
        return [layout.run(self.source.name).model] if self.source.is_run else []


class FetchTokenizerJob(_ModelJob):
    stage = "fetch_tokenizer"
    source: TokenizerSource

    def selected_code(self) -> list[Path]:
        return [PACKAGE / "chat/templates.py", PACKAGE / "chat/inline.jinja"] if self.source.chats else []

    @classmethod
    def of(cls, snapshot: Snapshot, source: str) -> Self:
        return cls._of(snapshot, snapshot.config.tokenizer_source, source, TOKENIZER_FILES)
