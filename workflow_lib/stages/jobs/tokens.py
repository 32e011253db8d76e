"""Jobs that tokenize a dataset's shards into token caches.

In each job, `stage` names its Snakemake rule and the function that does the work, and `module` names the module of
`workflow_lib.stages` that has that function. A piece is a file, a span of a file's lines, or several small files. A
part is one parallel job's share of a split's pieces. A leak is a training record that is also held out.

A change to one of a job's `inputs` reruns the job, while its `order_only_inputs` need only exist. The job also reruns
if one of its `undeclared_outputs` goes missing.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from workflow_lib.config.schema import Config
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.core.digests import digest_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.settings import FrozenModel, VersionedModel
from workflow_lib.formats.base import TRAIN_SPLIT
from workflow_lib.models.bulk_tokenizer import get_fastokens_version
from workflow_lib.models.settings import TokenizerSource
from workflow_lib.shards.cache import CacheManifest
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.shards.manifest import PIECES_FOLDER
from workflow_lib.stages.jobs.data import DatasetSplit, SplitJob
from workflow_lib.tasks.base import AnyTask


class EncodingSpec(FrozenModel):
    """Holds the settings that decide how records are tokenized. Runs with equal specs share their token caches."""

    tokenizer: TokenizerSource
    task: AnyTask
    """The task, with the settings that do not affect tokenizing reset to their defaults."""
    cutoff_len: int
    """The most tokens in a sample."""

    @classmethod
    def for_run(cls, config: Config, run: str) -> Self:
        """Returns the spec of a run's tokenizer, task and `cutoff_len`."""
        task, cutoff_len = config.runs[run].task.for_encoding(), config.runs[run].batching.cutoff_len
        return cls(tokenizer=config.tokenizer_source(run), task=task, cutoff_len=cutoff_len)

    @classmethod
    def from_slug(cls, config: Config, slug: str) -> Self:
        """Returns the spec that has this slug, which some run must use."""
        return next(spec for spec in (cls.for_run(config, run) for run in config.runs) if spec.slug == slug)

    @property
    def slug(self) -> str:
        """The name of the token caches' folder, which is also the value of the `encoding` wildcard."""
        return f"{self.task.kind}-{digest_value(self.model_dump(mode='json', exclude_defaults=True))[:10]}"

    def manifest_paths(self, layout: ResultsLayout, *splits: DatasetSplit) -> list[Path]:
        """Returns the manifest of each split's whole cache: that of `merge_tokens`, or that of its only part."""
        return [
            layout.merged_tokens(split.dataset, self.slug, split.name)
            if split.num_parts > 1
            else layout.encoded_part(split.dataset, self.slug, split.name, 0)
            for split in splits
        ]

    def open_reader(self, layout: ResultsLayout, split: DatasetSplit) -> CacheReader:
        """Opens a split's token cache. Raises if the cache has no sample."""
        (path,) = self.manifest_paths(layout, split)
        cache = CacheManifest.read(path)
        if not cache.num_samples:
            why = "".join(f"\n  {note}" for note in cache.format_counts())
            raise ShardlineError(f"No sample of {split} is left, with `cutoff_len: {self.cutoff_len}`. Raise it.{why}")
        return CacheReader(path.parent, cache)


class EncodedPart(VersionedModel):
    """Lists what one of a split's several parts has encoded."""

    caches: list[CacheManifest | None]
    """The token cache of each of the part's pieces, or None for a piece without records or with errors."""


class EncodeJob(SplitJob):
    """Tokenizes one part of a split's shards into the token cache."""

    stage = "encode"
    module = "encode"

    part: int
    """The index of the part, from 0."""
    encoding: EncodingSpec
    fastokens_version: str | None = Field(default_factory=get_fastokens_version)
    """Removing or upgrading that library tokenizes again, since only a sample of its ids has been checked."""
    waits_for_dataset: bool
    """Whether the job starts only once the whole dataset is valid.

    One of several parts does not, so that it can share a SLURM job with its conversion. But only the whole split shows
    which records `duplicates: drop` or `similarity` leaves out.
    """
    drops_records: bool
    """Whether records may be left out of this split. If so, a change to any split reruns the job."""
    leak_splits: list[DatasetSplit]
    """The held-out splits whose records the job itself leaves out, if it does not wait for the dataset."""

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, dataset: str, split: str, **fields: Any) -> Self:
        """Builds the job. `fields` holds the wildcards `part` and `encoding`."""
        settings, is_train = snapshot.config.datasets[dataset], split == TRAIN_SPLIT
        splits = {name: DatasetSplit.from_snapshot(snapshot, dataset, name) for name in settings.sources}
        drops = is_train and settings.checks.drops_records
        waits = splits.pop(split).num_parts == 1 or (
            drops and bool(settings.duplicates == "drop" or settings.similarity)
        )
        fields["encoding"] = EncodingSpec.from_slug(snapshot.config, fields["encoding"])
        fields["leak_splits"] = list(splits.values()) if drops and not waits else []
        return super().from_snapshot(snapshot, dataset, split, waits_for_dataset=waits, drops_records=drops, **fields)

    @property
    def part_key(self) -> tuple[str, str, int]:
        """The dataset, split and index of the part, which `ResultsLayout` takes to locate its files."""
        return self.split.dataset, self.split.name, self.part

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the part's manifest, the tokenizer's metadata, and what says which records to leave out."""
        paths = [layout.converted_part(*self.part_key), layout.tokenizer_metadata(self.encoding.tokenizer.slug)]
        if self.waits_for_dataset:
            return [*paths, layout.validation_marker(self.split.dataset)] if self.drops_records else paths
        keys = [self.part_key, *(key for split in self.leak_splits for key in split.part_keys())]
        return [*paths, *(layout.validated_part(*key) for key in keys)]

    def order_only_inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the dataset's validation marker, if the job waits for it and it is not among `inputs`."""
        only_waits = self.waits_for_dataset and not self.drops_records
        return [layout.validation_marker(self.split.dataset)] if only_waits else []

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the manifest of this part's token files."""
        return [layout.encoded_part(self.split.dataset, self.encoding.slug, self.split.name, self.part)]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        """Returns the token files that this part's manifest lists."""
        (output,) = self.outputs(layout)
        if self.split.num_parts == 1:
            return map(output.with_name, CacheManifest.read(output).files)
        caches = filter(None, EncodedPart.read(output).caches)
        return [output.parent / PIECES_FOLDER / name for cache in caches for name in cache.files]


class MergeTokensJob(SplitJob):
    """Joins the token caches of a split that has several parts."""

    stage = "merge_tokens"
    module = "merge_tokens"

    encoding: str
    """The slug of the `EncodingSpec`."""

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the manifest of each part's token files."""
        keys = self.split.part_keys()
        return [layout.encoded_part(dataset, self.encoding, split, part) for dataset, split, part in keys]

    def order_only_inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the dataset's validation marker, so that only valid data goes on."""
        return [layout.validation_marker(self.split.dataset)]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the manifest of the whole split's token files."""
        return [layout.merged_tokens(self.split.dataset, self.encoding, self.split.name)]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        """Returns the token files that the manifest lists."""
        (output,) = self.outputs(layout)
        return map(output.with_name, CacheManifest.read(output).files)
