"""Jobs that fetch raw files, model weights and tokenizers.

In each job, `stage` names its Snakemake rule and the function that does the work, and `module` names the module of
`workflow_lib.stages` that has that function. The wildcard `source` is a model source's slug, the name of its folder.

A change to one of a job's `inputs` reruns the job, while its `order_only_inputs` need only exist. The job also reruns
if one of its `undeclared_outputs` goes missing. Only the owner may read its `private_paths`.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.core.code_digests import digest_code
from workflow_lib.core.files import list_visible_files
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.models.files import TOKENIZER_FILES, WEIGHT_FILES, matches_any
from workflow_lib.models.settings import PROVENANCE_FILE, VISION_SUBFOLDER, ModelSource, TokenizerSource
from workflow_lib.sources.settings import HubSplit, ObjectSource, UrlSource
from workflow_lib.stages.jobs.base import Job, no_rerun_field


class FetchJob(Job):
    """Downloads one URL, object in cloud storage, or split of a hub dataset, to a path that is named by its sha256."""

    stage = "fetch"
    module = "fetch"
    is_content_addressed = True
    """The path names the content, so a file that exists is never downloaded again."""

    sha256: str
    """The digest that the config gives for a URL's file. For other downloads, it is a digest of the request."""
    download: UrlSource | HubSplit | ObjectSource = no_rerun_field()
    mirror: Path | None = no_rerun_field()
    """A local folder that is searched for the file before its URL is tried."""
    whole_repository: bool = no_rerun_field()
    """Whether a hub dataset is fetched as its repository's files, and not as rows."""
    sensitive: bool = no_rerun_field()
    """Whether the dataset is sensitive, so that only its owner may read the download."""

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, sha256: str) -> Self:
        """Builds the job for the first download in the config that has this `sha256`."""
        config = snapshot.config
        data, download = snapshot.downloads[sha256]
        mirror = config.mirror and Path(config.mirror).expanduser()
        whole = data.fetches_whole_repository
        return cls(sha256=sha256, download=download, mirror=mirror, whole_repository=whole, sensitive=data.sensitive)

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the download's file, which is named by `sha256`."""
        return [layout.download_path(self.sha256)]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        """Returns the file that pins a hub dataset to a commit, if there is one."""
        return filter(Path.exists, [layout.download_commit_file(self.sha256)])

    def code_digest(self) -> str:
        """Returns a constant, so that upgrading Shardline downloads nothing again."""
        return digest_code([])


class _FetchModelJob(Job):
    source: ModelSource
    local_file_digests: dict[str, str] | None
    """Maps each file to copy to its digest. It is None unless the source or its vision model is a local folder."""

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        """Returns every visible file in the folder of the fetched weights or tokenizer."""
        return list_visible_files(self.outputs(layout)[0].parent)

    @classmethod
    def _from_source(
        cls, snapshot: ConfigSnapshot, source_of_run: Callable[[str], ModelSource], slug: str, patterns: list[str]
    ) -> Self:
        source = next(source for source in map(source_of_run, snapshot.config.runs) if source.slug == slug)
        folder = snapshot.model_folders.get(source.name)
        files = folder and {name: digest for name, digest in folder.items() if matches_any(name, patterns)}
        if source.vision and (folder := snapshot.model_folders.get(source.vision.name)):
            files = (files or {}) | {f"{VISION_SUBFOLDER}/{name}": digest for name, digest in folder.items()}
        return cls(source=source, local_file_digests=files)


class FetchWeightsJob(_FetchModelJob):
    """Gets a base model's config and weights from the hub, a local folder, a checkpoint or another run."""

    stage = module = "fetch_weights"

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, source: str) -> Self:
        """Builds the job for the weights whose slug is `source`, which some run must use."""
        return cls._from_source(snapshot, snapshot.config.weights_source, source, [*WEIGHT_FILES, PROVENANCE_FILE])

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the `model/` folder of the run that gives the weights, or nothing for the hub or a local folder."""
        return [layout.run(self.source.name).model] if self.source.is_run else []

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the metadata file that describes the fetched weights, and lies in their folder."""
        return [layout.weights_metadata(self.source.slug)]


class FetchTokenizerJob(_FetchModelJob):
    """Gets a tokenizer from the hub or a local folder."""

    stage = module = "fetch_tokenizer"
    source: TokenizerSource

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, source: str) -> Self:
        """Builds the job for the tokenizer whose slug is `source`, which some run must use."""
        return cls._from_source(snapshot, snapshot.config.tokenizer_source, source, TOKENIZER_FILES)

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the metadata file that describes the fetched tokenizer, and lies in its folder."""
        return [layout.tokenizer_metadata(self.source.slug)]
