"""Jobs that turn a dataset's raw files into shards and tokens."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from workflow_lib.config.schema import Config
from workflow_lib.config.snapshot import RawInput, Snapshot
from workflow_lib.core.digests import digest_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.layout import Layout
from workflow_lib.core.settings import Frozen
from workflow_lib.formats.base import TRAIN, AnyDataset
from workflow_lib.models.settings import TokenizerSource
from workflow_lib.shards.cache import Cache
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.shards.manifest import REJECTS, Manifest
from workflow_lib.shards.tars import index_path
from workflow_lib.shards.validation import Checks
from workflow_lib.stages.jobs.base import Job, no_rerun
from workflow_lib.tasks.base import AnyTask


class Split(Frozen):
    dataset: str
    name: str
    parts: int

    @classmethod
    def of(cls, snapshot: Snapshot, dataset: str, split: str) -> Self:
        return cls(dataset=dataset, name=split, parts=snapshot.config.datasets[dataset].parts)

    def shards(self, layout: Layout) -> Path:
        return layout.shards(self.dataset, self.name)

    def manifest(self, layout: Layout) -> Path:
        return layout.manifest(self.dataset, self.name)

    def __str__(self) -> str:
        return f"{self.dataset}/{self.name}"


class Encoding(Frozen):
    """All that decides a token cache, beside the data. Runs that agree on it share one."""

    tokenizer: TokenizerSource
    task: AnyTask
    cutoff_len: int

    @classmethod
    def of(cls, config: Config, run: str) -> Self:
        settings = config.runs[run]
        return cls(
            tokenizer=config.tokenizer_source(run),
            task=settings.task.for_encoding(),
            cutoff_len=settings.batching.cutoff_len,
        )

    @property
    def slug(self) -> str:
        return f"{self.task.kind}-{digest_value(self.model_dump(mode='json', exclude_defaults=True))[:10]}"

    def parts(self, layout: Layout, split: Split) -> list[Path]:
        return [layout.encoded_part(split.dataset, self.slug, split.name, part) for part in range(split.parts)]

    def reader(self, layout: Layout, split: Split) -> CacheReader:
        parts = self.parts(layout, split)
        cache = Cache.merge([Cache.read(part) for part in parts])
        if not cache.samples:
            why = "".join(f"\n  {note}" for note in cache.notes())
            raise ShardlineError(f"No sample of {split} is left, with `cutoff_len: {self.cutoff_len}`. Raise it.{why}")
        return CacheReader(parts[0].parent, cache)


class SplitJob(Job):
    """Works on one split of a dataset."""

    split: Split
    sensitive: bool = no_rerun()

    def private_paths(self, layout: Layout) -> list[Path]:
        return _text_folders(layout, self.split.dataset) if self.sensitive else []


def _text_folders(layout: Layout, dataset: str) -> list[Path]:
    """The folders of a dataset's shards, token caches, and the logs that may quote it."""
    logs = [layout.root / "logs" / stage / dataset for stage in ("convert", "manifest", "validate_part", "encode")]
    return [layout.dataset(dataset), layout.root / "tokens" / dataset, *logs]


def _shard_files(manifest: Path, folder: Path) -> Iterator[Path]:
    for shard in Manifest.read(manifest).shards:
        yield from (folder / shard.name, index_path(folder / shard.name))


class ConvertJob(SplitJob):
    stage = "convert"
    module = "convert"

    part: int
    settings: AnyDataset
    files: list[RawInput]

    @classmethod
    def of(cls, snapshot: Snapshot, dataset: str, split: str, part: str) -> Self:
        settings = snapshot.config.datasets[dataset]
        return cls(
            split=Split.of(snapshot, dataset, split),
            sensitive=settings.sensitive,
            part=part,
            settings=settings.for_split(split).for_conversion(),
            files=snapshot.raw[dataset][split],
        )

    def inputs(self, layout: Layout) -> list[Path]:
        return [file.path(layout) for file in self.files if file.is_from_hub]

    def gates(self, layout: Layout) -> list[Path]:
        """Local files are not shown to Snakemake, which would read `{x}` or `<x>` in a name as a wildcard."""
        return [file.path(layout) for file in self.files if file.is_download and not file.is_from_hub]

    def outputs(self, layout: Layout) -> list[Path]:
        return [layout.converted_part(self.split.dataset, self.split.name, self.part)]

    def side_files(self, layout: Layout) -> Iterable[Path]:
        rejects = layout.rejected_part(self.split.dataset, self.split.name, self.part)
        return [rejects, *_shard_files(self.outputs(layout)[0], self.split.shards(layout))]


class ManifestJob(SplitJob):
    stage = "manifest"
    module = "convert"

    @classmethod
    def of(cls, snapshot: Snapshot, dataset: str, split: str) -> Self:
        return cls(split=Split.of(snapshot, dataset, split), sensitive=snapshot.config.datasets[dataset].sensitive)

    def inputs(self, layout: Layout) -> list[Path]:
        return [layout.converted_part(self.split.dataset, self.split.name, part) for part in range(self.split.parts)]

    def outputs(self, layout: Layout) -> list[Path]:
        return [self.split.manifest(layout)]

    def side_files(self, layout: Layout) -> Iterable[Path]:
        return filter(Path.exists, [self.split.shards(layout) / REJECTS])


class ValidatePartJob(SplitJob):
    stage = "validate_part"
    module = "validate"

    part: int

    @classmethod
    def of(cls, snapshot: Snapshot, dataset: str, split: str, part: str) -> Self:
        sensitive = snapshot.config.datasets[dataset].sensitive
        return cls(split=Split.of(snapshot, dataset, split), part=part, sensitive=sensitive)

    def inputs(self, layout: Layout) -> list[Path]:
        return [self.split.manifest(layout)]

    def outputs(self, layout: Layout) -> list[Path]:
        part = (self.split.dataset, self.split.name, self.part)
        return [layout.validated_part(*part), layout.fingerprints(*part)]


class ValidateJob(Job):
    stage = "validate"
    module = "validate"

    dataset: str
    splits: list[Split]
    checks: Checks
    downloads: list[str] = no_rerun()

    @classmethod
    def of(cls, snapshot: Snapshot, dataset: str) -> Self:
        settings = snapshot.config.datasets[dataset]
        splits = [Split.of(snapshot, dataset, split) for split in settings.sources]
        downloads = [file.sha256 for files in snapshot.raw[dataset].values() for file in files if file.is_download]
        return cls(dataset=dataset, splits=splits, checks=settings.checks, downloads=downloads)

    def inputs(self, layout: Layout) -> list[Path]:
        return [layout.validated_part(self.dataset, s.name, part) for s in self.splits for part in range(s.parts)]

    def outputs(self, layout: Layout) -> list[Path]:
        return [layout.validation_stamp(self.dataset)]

    def side_files(self, layout: Layout) -> Iterable[Path]:
        return [layout.validation(self.dataset), *[layout.dropped(self.dataset)] * self.checks.drops]

    def private_paths(self, layout: Layout) -> list[Path]:
        """This job reruns when `sensitive` is set later, and so also covers what was written before."""
        if not self.checks.sensitive:
            return []
        fetched = (path for each in self.downloads for path in (layout.download(each), layout.downloaded_folder(each)))
        return [*_text_folders(layout, self.dataset), *filter(Path.exists, fetched)]


class EncodeJob(SplitJob):
    stage = "encode"
    module = "encode"

    part: int
    encoding: Encoding
    drops: bool
    """Whether validation names records to leave out. Then a change to any split bears on this one."""

    @classmethod
    def of(cls, snapshot: Snapshot, dataset: str, encoding: str, split: str, part: str) -> Self:
        encodings = (Encoding.of(snapshot.config, run) for run in snapshot.config.runs)
        chosen = next(each for each in encodings if each.slug == encoding)
        checks = snapshot.config.datasets[dataset].checks
        return cls(
            split=Split.of(snapshot, dataset, split),
            part=part,
            encoding=chosen,
            drops=split == TRAIN and checks.drops,
            sensitive=checks.sensitive,
        )

    def inputs(self, layout: Layout) -> list[Path]:
        verdict = [layout.validation_stamp(self.split.dataset)] if self.drops else []
        return [self.split.manifest(layout), layout.tokenizer(self.encoding.tokenizer.slug), *verdict]

    def gates(self, layout: Layout) -> list[Path]:
        return [] if self.drops else [layout.validation_stamp(self.split.dataset)]

    def outputs(self, layout: Layout) -> list[Path]:
        return [layout.encoded_part(self.split.dataset, self.encoding.slug, self.split.name, self.part)]

    def side_files(self, layout: Layout) -> Iterable[Path]:
        (output,) = self.outputs(layout)
        return map(output.with_name, Cache.read(output).files)
