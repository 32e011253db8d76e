"""Jobs that turn a dataset's raw files into shards and tokens."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from workflow_lib.config.schema import Config
from workflow_lib.config.snapshot import ConfigSnapshot, RawInput
from workflow_lib.core.digests import digest_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.settings import FrozenModel
from workflow_lib.formats.base import TRAIN_SPLIT, AnyDataset
from workflow_lib.models.settings import TokenizerSource
from workflow_lib.shards.cache import CacheManifest
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.shards.manifest import REJECTS_FILE, Manifest
from workflow_lib.shards.tars import index_path
from workflow_lib.shards.validation import ValidationRules
from workflow_lib.stages.jobs.base import Job, no_rerun_field
from workflow_lib.tasks.base import AnyTask


class DatasetSplit(FrozenModel):
    dataset: str
    name: str
    num_parts: int

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, dataset: str, split: str) -> Self:
        return cls(dataset=dataset, name=split, num_parts=snapshot.config.datasets[dataset].parts)

    def shard_dir(self, layout: ResultsLayout) -> Path:
        return layout.shards_dir(self.dataset, self.name)

    def manifest_path(self, layout: ResultsLayout) -> Path:
        return layout.manifest(self.dataset, self.name)

    def __str__(self) -> str:
        return f"{self.dataset}/{self.name}"


class EncodingSpec(FrozenModel):
    """All that decides a token cache, beside the data. Runs that agree on it share one."""

    tokenizer: TokenizerSource
    task: AnyTask
    cutoff_len: int

    @classmethod
    def for_run(cls, config: Config, run: str) -> Self:
        settings = config.runs[run]
        return cls(
            tokenizer=config.tokenizer_source(run),
            task=settings.task.for_encoding(),
            cutoff_len=settings.batching.cutoff_len,
        )

    @property
    def slug(self) -> str:
        return f"{self.task.kind}-{digest_value(self.model_dump(mode='json', exclude_defaults=True))[:10]}"

    def part_paths(self, layout: ResultsLayout, split: DatasetSplit) -> list[Path]:
        return [layout.encoded_part(split.dataset, self.slug, split.name, part) for part in range(split.num_parts)]

    def open_reader(self, layout: ResultsLayout, split: DatasetSplit) -> CacheReader:
        parts = self.part_paths(layout, split)
        cache = CacheManifest.merge([CacheManifest.read(part) for part in parts])
        if not cache.num_samples:
            why = "".join(f"\n  {note}" for note in cache.format_counts())
            raise ShardlineError(f"No sample of {split} is left, with `cutoff_len: {self.cutoff_len}`. Raise it.{why}")
        return CacheReader(parts[0].parent, cache)


class SplitJob(Job):
    """Works on one split of a dataset."""

    split: DatasetSplit
    sensitive: bool = no_rerun_field()

    def private_paths(self, layout: ResultsLayout) -> list[Path]:
        return _dirs_with_dataset_text(layout, self.split.dataset) if self.sensitive else []


def _dirs_with_dataset_text(layout: ResultsLayout, dataset: str) -> list[Path]:
    """The folders of a dataset's shards, token caches, and the logs that may quote it."""
    logs = [layout.root / "logs" / stage / dataset for stage in ("convert", "manifest", "validate_part", "encode")]
    return [layout.dataset_dir(dataset), layout.root / "tokens" / dataset, *logs]


def _iter_shard_files(manifest: Path, folder: Path) -> Iterator[Path]:
    for shard in Manifest.read(manifest).shards:
        yield from (folder / shard.name, index_path(folder / shard.name))


class ConvertJob(SplitJob):
    stage = "convert"
    module = "convert"

    part: int
    settings: AnyDataset
    files: list[RawInput]

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, dataset: str, split: str, part: str) -> Self:
        settings = snapshot.config.datasets[dataset]
        return cls(
            split=DatasetSplit.from_snapshot(snapshot, dataset, split),
            sensitive=settings.sensitive,
            part=part,
            settings=settings.for_split(split).for_conversion(),
            files=snapshot.raw[dataset][split],
        )

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        return [file.path(layout) for file in self.files if file.is_from_hub]

    def order_only_inputs(self, layout: ResultsLayout) -> list[Path]:
        """Local files are not shown to Snakemake, which would read `{x}` or `<x>` in a name as a wildcard."""
        return [file.path(layout) for file in self.files if file.is_download and not file.is_from_hub]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        return [layout.converted_part(self.split.dataset, self.split.name, self.part)]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        rejects = layout.rejects_file(self.split.dataset, self.split.name, self.part)
        return [rejects, *_iter_shard_files(self.outputs(layout)[0], self.split.shard_dir(layout))]


class ManifestJob(SplitJob):
    stage = "manifest"
    module = "convert"

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, dataset: str, split: str) -> Self:
        return cls(
            split=DatasetSplit.from_snapshot(snapshot, dataset, split),
            sensitive=snapshot.config.datasets[dataset].sensitive,
        )

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        return [
            layout.converted_part(self.split.dataset, self.split.name, part) for part in range(self.split.num_parts)
        ]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        return [self.split.manifest_path(layout)]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        return filter(Path.exists, [self.split.shard_dir(layout) / REJECTS_FILE])


class ValidatePartJob(SplitJob):
    stage = "validate_part"
    module = "validate"

    part: int

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, dataset: str, split: str, part: str) -> Self:
        sensitive = snapshot.config.datasets[dataset].sensitive
        return cls(split=DatasetSplit.from_snapshot(snapshot, dataset, split), part=part, sensitive=sensitive)

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        return [self.split.manifest_path(layout)]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        part = (self.split.dataset, self.split.name, self.part)
        return [layout.validated_part(*part), layout.dedup_hashes(*part)]


class ValidateJob(Job):
    stage = "validate"
    module = "validate"

    dataset: str
    splits: list[DatasetSplit]
    checks: ValidationRules
    download_digests: list[str] = no_rerun_field()

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, dataset: str) -> Self:
        settings = snapshot.config.datasets[dataset]
        splits = [DatasetSplit.from_snapshot(snapshot, dataset, split) for split in settings.sources]
        downloads = [file.sha256 for files in snapshot.raw[dataset].values() for file in files if file.is_download]
        return cls(dataset=dataset, splits=splits, checks=settings.checks, download_digests=downloads)

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        return [layout.validated_part(self.dataset, s.name, part) for s in self.splits for part in range(s.num_parts)]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        return [layout.validation_marker(self.dataset)]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        return [
            layout.validation_report(self.dataset),
            *[layout.dropped_records(self.dataset)] * self.checks.drops_records,
        ]

    def private_paths(self, layout: ResultsLayout) -> list[Path]:
        """This job reruns when `sensitive` is set later, and so also covers what was written before."""
        if not self.checks.sensitive:
            return []
        fetched = (
            path for each in self.download_digests for path in (layout.download_path(each), layout.download_dir(each))
        )
        return [*_dirs_with_dataset_text(layout, self.dataset), *filter(Path.exists, fetched)]


class EncodeJob(SplitJob):
    stage = "encode"
    module = "encode"

    part: int
    encoding: EncodingSpec
    drops_records: bool
    """Whether validation names records to leave out. Then a change to any split bears on this one."""

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, dataset: str, encoding: str, split: str, part: str) -> Self:
        encodings = (EncodingSpec.for_run(snapshot.config, run) for run in snapshot.config.runs)
        chosen = next(each for each in encodings if each.slug == encoding)
        checks = snapshot.config.datasets[dataset].checks
        return cls(
            split=DatasetSplit.from_snapshot(snapshot, dataset, split),
            part=part,
            encoding=chosen,
            drops_records=split == TRAIN_SPLIT and checks.drops_records,
            sensitive=checks.sensitive,
        )

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        verdict = [layout.validation_marker(self.split.dataset)] if self.drops_records else []
        return [self.split.manifest_path(layout), layout.tokenizer_metadata(self.encoding.tokenizer.slug), *verdict]

    def order_only_inputs(self, layout: ResultsLayout) -> list[Path]:
        return [] if self.drops_records else [layout.validation_marker(self.split.dataset)]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        return [layout.encoded_part(self.split.dataset, self.encoding.slug, self.split.name, self.part)]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        (output,) = self.outputs(layout)
        return map(output.with_name, CacheManifest.read(output).files)
