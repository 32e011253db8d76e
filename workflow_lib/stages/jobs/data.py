"""Jobs that turn a dataset's raw files into validated shards.

In each job, `stage` names its Snakemake rule and the function that does the work, and `module` names the module of
`workflow_lib.stages` that has that function. A piece is a file, a span of a file's lines, or several small files. A
part is one parallel job's share of a split's pieces. A leak is a training record that is also held out.

A change to one of a job's `inputs` reruns the job, while its `order_only_inputs` need only exist. The job also reruns
if one of its `undeclared_outputs` goes missing. Only the owner may read its `private_paths`.
"""

from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from pydantic import InstanceOf

from workflow_lib.config.pieces import Piece
from workflow_lib.config.raw_inputs import RawInput
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.config.split_sizes import count_parts, deal_split
from workflow_lib.core.digests import digest_value
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.settings import FrozenModel
from workflow_lib.formats.base import AnyDataset
from workflow_lib.shards.manifest import PIECES_FOLDER, REJECTS_FILE, Manifest
from workflow_lib.shards.pieces import PieceFiles, PieceManifest, read_pieces
from workflow_lib.shards.tars import index_path
from workflow_lib.shards.validation import ValidationRules
from workflow_lib.stages.jobs.base import Job, no_rerun_field


class DatasetSplit(FrozenModel):
    """Names one split of one dataset. It prints as `dataset/split`."""

    dataset: str
    name: str
    """The split's name, such as `train`."""
    num_parts: int
    """How many parallel jobs share the split's pieces, in each of `convert`, `validate_part` and `encode`."""

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, dataset: str, split: str) -> Self:
        """Returns the named split, with the number of parts that follows from its size and the `parts` setting."""
        return cls(dataset=dataset, name=split, num_parts=count_parts(snapshot, dataset, split))

    def part_keys(self) -> list[tuple[str, str, int]]:
        """Returns the dataset, split and index of each part, which `ResultsLayout` takes to locate a part's files."""
        return [(self.dataset, self.name, part) for part in range(self.num_parts)]

    def shard_dir(self, layout: ResultsLayout) -> Path:
        """Returns the folder of the split's tar shards."""
        return layout.shards_dir(self.dataset, self.name)

    def manifest_path(self, layout: ResultsLayout) -> Path:
        """Returns the path of the manifest that lists the split's shards."""
        return layout.manifest(self.dataset, self.name)

    def read_pieces(self, layout: ResultsLayout) -> list[PieceManifest]:
        """Returns the converted pieces of all the split's parts, in order."""
        return read_pieces(layout.converted_part(*key) for key in self.part_keys())

    def __str__(self) -> str:
        return f"{self.dataset}/{self.name}"


class SplitJob(Job):
    """The base class of jobs that work on one split of a dataset."""

    split: DatasetSplit
    sensitive: bool = no_rerun_field()
    """Whether the dataset is sensitive, so that only their owner may read the files and logs that hold its text."""

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, dataset: str, split: str, **fields: Any) -> Self:
        """Builds the job. `fields` are the subclass's fields, such as the wildcard `part`."""
        sensitive = snapshot.config.datasets[dataset].sensitive
        return cls(split=DatasetSplit.from_snapshot(snapshot, dataset, split), sensitive=sensitive, **fields)

    def private_paths(self, layout: ResultsLayout) -> list[Path]:
        """Returns the folders of the dataset's shards, token caches and logs if it is sensitive, and else none."""
        return _dirs_with_dataset_text(layout, self.split.dataset) if self.sensitive else []


def _dirs_with_dataset_text(layout: ResultsLayout, dataset: str) -> list[Path]:
    """Returns the folders of a dataset's shards, its token caches, and the logs that may quote its text."""
    logs = [layout.root / "logs" / stage / dataset for stage in ("convert", "manifest", "validate_part", "encode")]
    return [layout.dataset_dir(dataset), layout.root / "tokens" / dataset, *logs]


class ConvertJob(SplitJob):
    """Converts one part of a split from raw files to tar shards."""

    stage = "convert"
    module = "convert"

    part: int
    """The index of the part, from 0."""
    settings: AnyDataset
    """The dataset's format and the settings with which this split is read."""
    pieces: list[InstanceOf[Piece]] = no_rerun_field()
    pieces_digest: str
    """The digest of the pieces and their files, which are too many to list in Snakemake's record of the job."""

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, dataset: str, split: str, **fields: Any) -> Self:
        """Builds the job from the split's settings and raw files. `fields` holds the wildcard `part`."""
        fields["settings"] = snapshot.config.datasets[dataset].for_split(split).for_conversion()
        pieces = deal_split(snapshot, dataset, split)[int(fields["part"])]
        named = [[piece.name, piece.key_prefix, [(file.name, file.sha256) for file in piece.files]] for piece in pieces]
        return super().from_snapshot(
            snapshot, dataset, split, pieces=pieces, pieces_digest=digest_value(named), **fields
        )

    @property
    def files(self) -> list[RawInput]:
        """The raw files that the part's pieces are from."""
        return list({(file.name, file.sha256): file for piece in self.pieces for file in piece.files}.values())

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the downloads of the split's hub datasets, whose paths name the request and not the content."""
        return [file.path(layout) for file in self.files if file.is_from_hub]

    def order_only_inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the URL downloads. Local files are left out: Snakemake reads `{x}` or `<x>` as a wildcard."""
        return [file.path(layout) for file in self.files if file.is_download and not file.is_from_hub]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the file that lists this part's converted pieces."""
        return [layout.converted_part(self.split.dataset, self.split.name, self.part)]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterator[Path]:
        """Yields each piece's file of rejected records, and each of its shards with the shard's index."""
        folder = self.split.shard_dir(layout)
        for piece in read_pieces(self.outputs(layout)):
            yield PieceFiles.locate(folder, piece.name).rejects
            yield from _list_shard_files(folder / PIECES_FOLDER, piece)


class ManifestJob(SplitJob):
    """Joins the converted pieces of a split's parts into one folder of shards with a manifest."""

    stage = "manifest"
    module = "manifest"

    settings: AnyDataset
    files: list[RawInput] = no_rerun_field()
    """The split's raw files. A change to one reruns `convert`, and so this job."""

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, dataset: str, split: str, **fields: Any) -> Self:
        """Builds the job from the split's settings and raw files."""
        settings = snapshot.config.datasets[dataset].for_split(split).for_conversion()
        return super().from_snapshot(snapshot, dataset, split, settings=settings, files=snapshot.raw[dataset][split])

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the manifest of each of the split's converted parts."""
        return [layout.converted_part(*key) for key in self.split.part_keys()]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the manifest of the whole split."""
        return [self.split.manifest_path(layout)]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        """Yields the split's shards with their indexes, and its file of rejected records if it has one."""
        folder = self.split.shard_dir(layout)
        yield from _list_shard_files(folder, Manifest.read(*self.outputs(layout)))
        yield from filter(Path.exists, [folder / REJECTS_FILE])


def _list_shard_files(folder: Path, manifest: Manifest) -> list[Path]:
    return [path for shard in manifest.shards for path in (folder / shard.name, index_path(folder / shard.name))]


class ValidatePartJob(SplitJob):
    """Reads one part of a split's shards back, and stores its statistics and the hashes of its records."""

    stage = "validate_part"
    module = "validate"

    part: int
    """The index of the part, from 0."""
    minhash_version: str | None
    """The MinHash library's version, since signatures of two versions cannot be compared. None without `similarity`."""

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, dataset: str, split: str, **fields: Any) -> Self:
        """Builds the job. `fields` holds the wildcard `part`."""
        fields["minhash_version"] = version("rensa") if snapshot.config.datasets[dataset].similarity else None
        return super().from_snapshot(snapshot, dataset, split, **fields)

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the part's manifest, which lists the shards to read."""
        return [layout.converted_part(self.split.dataset, self.split.name, self.part)]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns this part's statistics."""
        return [layout.validated_part(self.split.dataset, self.split.name, self.part)]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        """Yields the statistics and the record hashes of each of the part's pieces."""
        for piece in read_pieces(self.inputs(layout)):
            paths = PieceFiles.locate(self.split.shard_dir(layout), piece.name)
            yield from (paths.validated, *self.list_hash_files(paths))

    def list_hash_files(self, paths: PieceFiles) -> list[Path]:
        """Returns a piece's fingerprints, and its sketches if the dataset sets `similarity`."""
        return [paths.fingerprints, *(paths.sketches if self.minhash_version else ())]


class ValidateJob(Job):
    """Checks a whole dataset, across its splits, and lists the duplicates and leaks to drop from training."""

    stage = "validate"
    module = "validate"

    dataset: str
    splits: list[DatasetSplit]
    checks: ValidationRules
    """The dataset's rules, such as what to do about duplicates and leaks."""
    mapped_labels: list[str]
    """The entity types that the dataset's `label_map` names."""
    download_digests: list[str] = no_rerun_field()
    """The sha256 of each of the dataset's downloads, which are made private if the dataset is sensitive."""

    @classmethod
    def from_snapshot(cls, snapshot: ConfigSnapshot, dataset: str) -> Self:
        """Builds the job for all of a dataset's splits."""
        settings = snapshot.config.datasets[dataset]
        splits = [DatasetSplit.from_snapshot(snapshot, dataset, split) for split in settings.sources]
        downloads = [file.sha256 for files in snapshot.raw[dataset].values() for file in files if file.is_download]
        checks, mapped = settings.checks, list(getattr(settings, "label_map", ()))
        return cls(dataset=dataset, splits=splits, checks=checks, mapped_labels=mapped, download_digests=downloads)

    def inputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the manifest of every split, and the validation report of each of their parts."""
        reports = (layout.validated_part(*key) for split in self.splits for key in split.part_keys())
        return [*(split.manifest_path(layout) for split in self.splits), *reports]

    def outputs(self, layout: ResultsLayout) -> list[Path]:
        """Returns the marker file that says that the dataset has passed validation."""
        return [layout.validation_marker(self.dataset)]

    def undeclared_outputs(self, layout: ResultsLayout) -> Iterable[Path]:
        """Returns the dataset's validation report, and the records to drop and the near copies if `checks` has them."""
        dropped = [layout.dropped_records(self.dataset)] if self.checks.drops_records else []
        near_copies = [layout.near_copies(self.dataset)] if self.checks.similarity else []
        return [layout.validation_report(self.dataset), *dropped, *near_copies]

    def private_paths(self, layout: ResultsLayout) -> list[Path]:
        """Includes what earlier jobs wrote, since this is the job that reruns when `sensitive` is set later."""
        if not self.checks.sensitive:
            return []
        fetched = [*map(layout.download_path, self.download_digests), *map(layout.download_dir, self.download_digests)]
        return [*_dirs_with_dataset_text(layout, self.dataset), *filter(Path.exists, fetched)]
