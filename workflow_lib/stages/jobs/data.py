"""Jobs that turn a dataset's raw files into shards and tokens."""

from pathlib import Path
from typing import Self

from workflow_lib.config.schema import Config
from workflow_lib.config.snapshot import RawInput, Snapshot
from workflow_lib.core.digests import PACKAGE, digest_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.layout import Layout
from workflow_lib.core.registry import code_of
from workflow_lib.core.settings import Frozen
from workflow_lib.formats.base import TRAIN, AnyDataset
from workflow_lib.models.settings import TokenizerSource
from workflow_lib.shards.cache import Cache
from workflow_lib.shards.cache_reader import CacheReader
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


class ConvertJob(Job):
    stage = "convert"
    module = "convert"
    modules = (
        "stages/convert.py",
        *("formats/reading.py", "formats/text.py", "formats/entities.py", "formats/division.py", "formats/sharding.py"),
        *("shards/tars.py", "shards/ustar.py", "core/records.py", "core/content.py", "core/conversation.py"),
        *("core/tagged.py", "core/words.py", "tagging/schemes.py", "tagging/spans.py"),
        *("formats/compression.py", "formats/long_records.py", "core/limits.py", "core/nested.py"),
    )

    split: Split
    part: int
    settings: AnyDataset
    files: list[RawInput]

    @classmethod
    def of(cls, snapshot: Snapshot, dataset: str, split: str, part: str) -> Self:
        files = snapshot.raw[dataset][split]
        settings = snapshot.config.datasets[dataset].for_split(split).for_conversion()
        return cls(split=Split.of(snapshot, dataset, split), part=part, settings=settings, files=files)

    def gates(self, layout: Layout) -> list[Path]:
        return [file.path(layout) for file in self.files]

    def selected_code(self) -> list[Path]:
        return [code_of(self.settings), *(PACKAGE / module for module in self.settings.shared_code)]


class ManifestJob(Job):
    stage = "manifest"
    module = "convert"
    modules = ("shards/manifest.py",)

    split: Split
    sensitive: bool = no_rerun()

    @classmethod
    def of(cls, snapshot: Snapshot, dataset: str, split: str) -> Self:
        return cls(split=Split.of(snapshot, dataset, split), sensitive=snapshot.config.datasets[dataset].sensitive)

    def inputs(self, layout: Layout) -> list[Path]:
        return [layout.converted_part(self.split.dataset, self.split.name, part) for part in range(self.split.parts)]


class ValidatePartJob(Job):
    stage = "validate_part"
    module = "validate"
    modules = ("shards/inspection.py", "shards/census.py")

    split: Split
    part: int

    @classmethod
    def of(cls, snapshot: Snapshot, dataset: str, split: str, part: str) -> Self:
        return cls(split=Split.of(snapshot, dataset, split), part=part)

    def inputs(self, layout: Layout) -> list[Path]:
        return [self.split.manifest(layout)]


class ValidateJob(Job):
    stage = "validate"
    module = "validate"
    modules = ("stages/validate.py", "shards/census.py", "shards/checks.py", "shards/validation.py")

    dataset: str
    splits: list[Split]
    checks: Checks

    @classmethod
    def of(cls, snapshot: Snapshot, dataset: str) -> Self:
        settings = snapshot.config.datasets[dataset]
        splits = [Split.of(snapshot, dataset, split) for split in settings.sources]
        return cls(dataset=dataset, splits=splits, checks=settings.checks)

    def inputs(self, layout: Layout) -> list[Path]:
        return [layout.validated_part(self.dataset, s.name, part) for s in self.splits for part in range(s.parts)]


class EncodeJob(Job):
    stage = "encode"
    module = "encode"
    modules = (
        "stages/encode.py",
        "shards/indexed.py",
        "models/tokenizer.py",
        "models/word_cache.py",
        "tasks/encoder.py",
    )

    split: Split
    part: int
    encoding: Encoding
    drops: bool
    """Whether validation names records to leave out. Then a change to any split bears on this one."""
    sensitive: bool = no_rerun()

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

    def selected_code(self) -> list[Path]:
        return self.encoding.task.code("encode")
