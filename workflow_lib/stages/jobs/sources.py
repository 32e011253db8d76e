"""Jobs that bring things in from outside."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

from workflow_lib.config.snapshot import Snapshot
from workflow_lib.core.code import digest_code
from workflow_lib.core.files import visible_files
from workflow_lib.core.layout import Layout
from workflow_lib.models.files import TOKENIZER_FILES, WEIGHT_FILES, is_one_of
from workflow_lib.models.settings import VISION, ModelSource, TokenizerSource
from workflow_lib.sources.settings import Download, HubSplit
from workflow_lib.stages.jobs.base import Job, no_rerun


class FetchJob(Job):
    stage = "fetch"
    module = "fetch"
    is_pinned = True

    sha256: str
    download: Download | HubSplit = no_rerun()
    mirror: Path | None = no_rerun()
    whole_repository: bool = no_rerun()
    sensitive: bool = no_rerun()

    @classmethod
    def of(cls, snapshot: Snapshot, sha256: str) -> Self:
        config = snapshot.config
        sources = (
            (data, each) for data in config.datasets.values() for split in data.splits.values() for each in split
        )
        data, download = next((data, each) for data, each in sources if getattr(each, "sha256", None) == sha256)
        mirror = config.mirror and Path(config.mirror).expanduser()
        whole = data.fetches_whole_repository
        return cls(sha256=sha256, download=download, mirror=mirror, whole_repository=whole, sensitive=data.sensitive)

    def outputs(self, layout: Layout) -> list[Path]:
        return [layout.download(self.sha256)]

    def side_files(self, layout: Layout) -> Iterable[Path]:
        return filter(Path.exists, [layout.download_pin(self.sha256)])

    def code_digest(self) -> str:
        """No code counts, so that an upgrade downloads nothing again."""
        return digest_code([])


class _ModelJob(Job):
    module = "fetch_model"

    source: ModelSource
    files: dict[str, str] | None
    """Where the source is a folder."""

    def side_files(self, layout: Layout) -> Iterable[Path]:
        return visible_files(self.outputs(layout)[0].parent)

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

    def outputs(self, layout: Layout) -> list[Path]:
        return [layout.weights(self.source.slug)]


class FetchTokenizerJob(_ModelJob):
    stage = "fetch_tokenizer"
    source: TokenizerSource

    @classmethod
    def of(cls, snapshot: Snapshot, source: str) -> Self:
        return cls._of(snapshot, snapshot.config.tokenizer_source, source, TOKENIZER_FILES)

    def outputs(self, layout: Layout) -> list[Path]:
        return [layout.tokenizer(self.source.slug)]
