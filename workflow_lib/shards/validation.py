"""Builds the validation report for a dataset, a folder of shards or a raw file."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Self

from pydantic import Field

from workflow_lib.core.content import CONTENT_TYPES, RecordContent
from workflow_lib.core.files import list_dir
from workflow_lib.core.findings import Finding, Findings
from workflow_lib.core.formatting import format_count
from workflow_lib.core.parallel import map_in_processes
from workflow_lib.core.settings import FrozenModel, VersionedModel
from workflow_lib.core.text_batch import unbatch
from workflow_lib.shards import checks
from workflow_lib.shards.duplicates import DuplicatePolicy, find_duplicates, find_leaks
from workflow_lib.shards.inspection import InspectionOptions, inspect_shard
from workflow_lib.shards.joins import SplitDatabase, open_split_database
from workflow_lib.shards.manifest import MANIFEST_FILE, REJECTS_FILE, Manifest, ShardInfo
from workflow_lib.shards.near_copies import NearCopy, NearCopyFinder
from workflow_lib.shards.sketches import SketchFiles, write_sketches
from workflow_lib.shards.stats import DatasetStats, Fingerprints, RecordHashes, SplitStats
from workflow_lib.shards.tars import find_item_name

REJECTED_RECORD = "rejected record"
"""The kind of finding for a bad record that `on_error: skip` left out."""
_KINDS_WITHOUT_DATA = {"duplicate", "leak", "one group", "mixed contents", "wrong shape", "too many rejects"}
"""The kinds of finding whose message holds only locations and counts. Any other kind may quote the data."""


class ValidationRules(FrozenModel):
    """Holds the settings of a dataset that affect its validation."""

    labels_declared: bool = False
    """Whether the config lists the labels, in which case rare and held-out labels are not questioned."""
    max_rejected: float = math.inf
    """The most bad records that may be skipped: a number if at least 1, and else a fraction."""
    duplicates: DuplicatePolicy = "warn"
    """What to do with a record that occurs twice in one split."""
    leaks: DuplicatePolicy = "warn"
    """What to do with an input or a group that occurs in two splits."""
    similarity: float | None = None
    """From which similarity two texts are near copies, or None if only exact copies count."""
    sensitive: bool = False
    """Whether the data is private, so that only a `redacted` report may be shown."""

    @property
    def drops_records(self) -> bool:
        """Whether duplicates or leaks are dropped from training."""
        return "drop" in (self.duplicates, self.leaks)


class ValidationReport(VersionedModel):
    """Holds the counts, errors and warnings of a dataset's validation."""

    samples: int
    """The number of valid records in all the splits."""
    rejected: int
    """The number of bad records that `on_error: skip` left out. They are not among the samples."""
    dropped: int
    """The number of the train split's samples that are duplicates or leaks, and are not trained on."""
    holds: str | None
    """The records' `RecordContent.kind`, such as "tagged_text" (not the `holds` setting). None without a record."""
    tokens: int | None
    """The number of words, not of a tokenizer's tokens, in a dataset of named entities. None for other data."""
    entities: int | None
    """The number of entities in a dataset of named entities. None for other data."""
    labels: dict[str, int]
    """How often each class or entity label occurs, in all the splits."""
    splits: dict[str, dict[str, int]]
    """For each split, the number of its `samples`, and of what they hold, such as `entities` or `messages`."""
    notes: list[str]
    """Lines for the user on what the readers detected, such as columns and tag scheme."""
    errors: list[Finding]
    warnings: list[Finding]
    near_copies: list[NearCopy] = Field(default_factory=list)
    """The first pairs of each kind that `similarity` found."""

    @classmethod
    def from_splits(
        cls,
        splits: Mapping[str, SplitStats],
        read_findings: Iterable[Findings] = (),
        notes: Iterable[str] = (),
        rules: ValidationRules = ValidationRules(),  # noqa: B008 - frozen
    ) -> Self:
        """Runs the checks that need whole splits, and reports their findings together with `read_findings`."""
        with open_split_database(splits) as database:
            near = NearCopyFinder(database, rules.similarity) if rules.similarity else None
            return cls.from_database(database, near, read_findings, notes, rules)

    @classmethod
    def from_database(
        cls,
        database: SplitDatabase,
        near: NearCopyFinder | None,
        read_findings: Iterable[Findings],
        notes: Iterable[str],
        rules: ValidationRules,
    ) -> Self:
        """Does what `from_splits` does, and leaves the records to drop in `database` and the near copies in `near`."""
        splits = database.splits
        total = DatasetStats.merge([split.stats for split in splits.values()])
        findings = Findings.merge([*read_findings, total.findings])
        checks.find_mixed_kinds(splits, findings)
        checks.find_mixed_shapes(splits, findings)
        for kind in map(CONTENT_TYPES.__getitem__, total.kinds if near else ()):
            if kind.comparable_texts is RecordContent.comparable_texts:
                message = f"`similarity` compares texts, but the dataset holds {kind.display_name}. Remove the setting."
                findings.error("no text", "", message)
        rejected, samples, limit = findings.totals[REJECTED_RECORD], total.counts["samples"], rules.max_rejected
        if rejected > (limit if limit >= 1 else limit * (rejected + samples)):
            message = f"{rejected:,} of {rejected + samples:,} records are bad, which is more than"
            findings.error("too many rejects", "", f"{message} `max_rejected: {limit:g}`. See {REJECTS_FILE}.")
        if "train" in splits and not rules.labels_declared and not findings.with_severity("error"):
            checks.find_labels_missing_from_train(splits, findings)
        for name, split in splits.items():
            find_duplicates(database, near, name, findings, rules.duplicates)
            checks.find_single_group(database, name, findings)
            if not rules.labels_declared:
                checks.find_misspelled_labels(split, findings)
        find_leaks(database, near, findings, rules.leaks)
        dropped = database.count_dropped()
        if dropped and dropped == splits["train"].num_records:
            message = "Every training record is also held out, so `leaks: drop` leaves nothing to train on."
            findings.error("all leaked", "", f"{message} Give the splits other records, or set `leaks: warn`.")
        return cls(
            samples=samples,
            rejected=rejected,
            dropped=dropped,
            holds=next(iter(total.kinds), None),
            tokens=total.counts.get("tokens"),
            entities=total.counts.get("entities"),
            labels=dict(sorted(total.labels.items())),
            splits={name: dict(split.stats.counts) for name, split in splits.items()},
            notes=list(notes),
            errors=findings.with_severity("error"),
            warnings=findings.with_severity("warning"),
            near_copies=near.listed if near else [],
        )

    def redacted(self, full_report_path: Path) -> Self:
        """Returns a copy that quotes no data, for a sensitive dataset. Its messages point to `full_report_path`."""

        def redact(finding: Finding) -> Finding:
            message = f"{finding.kind}. The dataset is sensitive, so see {full_report_path} for the rest."
            is_safe = finding.kind in _KINDS_WITHOUT_DATA or not finding.place
            return finding if is_safe else finding.model_copy(update={"message": message})

        findings = {"errors": list(map(redact, self.errors)), "warnings": list(map(redact, self.warnings))}
        return self.model_copy(update={"notes": [], "labels": {}, **findings})

    def format_totals(self) -> str:
        """Returns the report's counts as one line of text."""
        counts = {"sample": self.samples, "word": self.tokens, "entity": self.entities}
        counts |= {REJECTED_RECORD: self.rejected or None}
        totals = ", ".join(format_count(count, name) for name, count in counts.items() if count is not None)
        return f"{totals}; {self.dropped:,} dropped from training" if self.dropped else totals


def compute_shard_stats(
    folder: Path,
    manifest: Manifest,
    shards: Sequence[ShardInfo],
    decode_images: bool = False,
    sketches: SketchFiles | None = None,
    is_train: bool = False,
) -> tuple[DatasetStats, Fingerprints]:
    """Inspects some of a split's shards, and returns the statistics and fingerprints of their valid records.

    A fingerprint is a row of hashes by which duplicates and leaks are found. Faults go into the statistics' findings.
    With `sketches`, it also writes the files from which near copies are found.
    """
    findings, has_rejects = Findings(), manifest.findings.totals[REJECTED_RECORD] > 0
    options = InspectionOptions(decode_images=decode_images, require_whole_episodes=not has_rejects)
    records = (record for shard in shards for record in inspect_shard(folder, shard, findings, options))
    passed = write_sketches(unbatch(records), sketches, is_train) if sketches else records
    return DatasetStats.compute(passed, findings)


def merge_split_stats(
    folder: Path, manifest: Manifest, parts: Sequence[tuple[DatasetStats, RecordHashes]]
) -> SplitStats:
    """Combines the results of `compute_shard_stats` for all of a split's shards."""
    return SplitStats(
        DatasetStats.merge([stats.shift_files(hashes.offsets.file) for stats, hashes in parts]),
        [hashes for _, hashes in parts],
        [source.name for source in manifest.sources],
        lambda location: find_item_name(folder, manifest.shards, *location),
    )


def find_manifest_folders(folder: Path) -> list[Path]:
    """Returns those of `folder` and its subfolders that have a manifest written by Shardline."""
    paths = [path / MANIFEST_FILE for path in [folder, *list_dir(folder)]] if folder.is_dir() else []
    return [path.parent for path in paths if path.is_file() and b'"format_version"' in path.read_bytes()[:100]]


def validate_shards(folder: Path, decode_images: bool = False, jobs: int = 1) -> ValidationReport:
    """Validates the folder of a split or of a dataset that Shardline wrote, in `jobs` processes and with no config."""
    splits, read_findings, notes = {}, [], []
    for split_dir in find_manifest_folders(folder):
        manifest = Manifest.read(split_dir / MANIFEST_FILE)
        inspect = partial(compute_shard_stats, split_dir, manifest, decode_images=decode_images)
        parts = [manifest.shards[job::jobs] for job in range(max(1, min(jobs, len(manifest.shards))))]
        results = [(stats, RecordHashes(hashes)) for stats, hashes in map_in_processes(inspect, parts, jobs)]
        split = merge_split_stats(split_dir, manifest, results)
        listed = {shard.name for shard in manifest.shards}
        for tar in list_dir(split_dir, lambda name: name.endswith(".tar")):
            if tar.name not in listed:
                split.stats.findings.error("stray shard", str(tar), "is not in the manifest. Remove it.")
        if not listed:
            split.stats.findings.error("no shards", str(split_dir), "has a manifest that lists no shard.")
        splits[split_dir.name] = split
        read_findings.append(manifest.findings)
        notes += manifest.notes
    # The config, which may declare the labels, is not at hand here.
    return ValidationReport.from_splits(splits, read_findings, notes, ValidationRules(labels_declared=True))
