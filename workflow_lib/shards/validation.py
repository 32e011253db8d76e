"""The validation report, for a dataset, a folder of shards or a raw file."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from workflow_lib.core.files import list_dir
from workflow_lib.core.findings import Finding, Findings
from workflow_lib.core.formatting import format_count
from workflow_lib.core.parallel import map_in_processes
from workflow_lib.core.settings import FrozenModel, VersionedModel
from workflow_lib.shards import checks
from workflow_lib.shards.checks import DuplicatePolicy
from workflow_lib.shards.inspection import InspectionOptions, inspect_shard
from workflow_lib.shards.manifest import MANIFEST_FILE, REJECTS_FILE, Manifest, ShardInfo, select_part
from workflow_lib.shards.stats import RECORD_NUMBER_COL, DatasetStats, Fingerprints, SplitStats
from workflow_lib.shards.tars import find_item_name

REJECTED_RECORD = "rejected record"
_KINDS_WITHOUT_DATA = {"duplicate", "leak", "one group", "mixed contents", "wrong shape", "too many rejects"}
"""The kinds of finding whose message holds only places and counts. Any other may quote the data."""


class ValidationRules(FrozenModel):
    """What a dataset's settings say of its validation."""

    labels_declared: bool = False
    max_rejected: float = math.inf
    duplicates: DuplicatePolicy = "warn"
    leaks: DuplicatePolicy = "warn"
    sensitive: bool = False

    @property
    def drops_records(self) -> bool:
        return "drop" in (self.duplicates, self.leaks)


class ValidationReport(VersionedModel):
    samples: int
    rejected: int
    """Bad records that `on_error: skip` left out. They are not among the samples."""
    dropped: int
    """Samples of the train split that are duplicates or leaks, and are not trained on."""
    holds: str | None
    tokens: int | None
    entities: int | None
    labels: dict[str, int]
    splits: dict[str, dict[str, int]]
    notes: list[str]
    errors: list[Finding]
    warnings: list[Finding]

    @classmethod
    def from_splits(
        cls,
        splits: Mapping[str, SplitStats],
        read_findings: Iterable[Findings] = (),
        notes: Iterable[str] = (),
        rules: ValidationRules = ValidationRules(),  # noqa: B008 - frozen
    ) -> Self:
        """Adds the checks that need whole splits to what reading them found."""
        total = DatasetStats.merge([split.stats for split in splits.values()])
        findings = Findings.merge([*read_findings, total.findings])
        checks.find_mixed_kinds(splits, findings)
        checks.find_mixed_shapes(splits, findings)
        rejected = findings.totals[REJECTED_RECORD]
        if rejected > rules.max_rejected * (1 if rules.max_rejected >= 1 else rejected + total.counts["samples"]):
            message = f"{rejected:,} of {rejected + total.counts['samples']:,} records are bad, which is more than"
            findings.error(
                "too many rejects", "", f"{message} `max_rejected: {rules.max_rejected:g}`. See {REJECTS_FILE}."
            )
        if "train" in splits and not rules.labels_declared and not findings.with_severity("error"):
            checks.find_labels_missing_from_train(splits, findings)
        for name, split in splits.items():
            checks.find_duplicates(split, findings, checks.policy_for(name, rules.duplicates))
            checks.find_single_group(split, findings)
            if not rules.labels_declared:
                checks.find_misspelled_labels(split, findings)
        checks.find_leaks(splits, findings, rules.leaks)
        dropped = len(checks.records_to_drop(splits, rules.duplicates, rules.leaks))
        if dropped and dropped == len(splits["train"].fingerprints):
            message = "Every training record is also held out, so `leaks: drop` leaves nothing to train on."
            fix = "Give the splits other records, or set `leaks: warn`."
            findings.error("all leaked", "", f"{message} {fix}")
        return cls(
            samples=total.counts["samples"],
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
        )

    def redacted(self, full_report_path: Path) -> Self:
        """For a sensitive dataset. `whole` is where the report is kept as it was."""

        def hidden(finding: Finding) -> Finding:
            message = f"{finding.kind}. The dataset is sensitive, so see {full_report_path} for the rest."
            is_safe = finding.kind in _KINDS_WITHOUT_DATA or not finding.place
            return finding if is_safe else finding.model_copy(update={"message": message})

        findings = {"errors": list(map(hidden, self.errors)), "warnings": list(map(hidden, self.warnings))}
        return self.model_copy(update={"notes": [], "labels": {}, **findings})

    def format_totals(self) -> str:
        counts = {"sample": self.samples, "word": self.tokens, "entity": self.entities}
        counts |= {REJECTED_RECORD: self.rejected or None}
        totals = ", ".join(format_count(count, name) for name, count in counts.items() if count is not None)
        return totals + f"; {self.dropped:,} dropped from training" * bool(self.dropped)


def compute_shard_stats(
    folder: Path, manifest: Manifest, shards: Sequence[ShardInfo], decode_images: bool = False
) -> tuple[DatasetStats, Fingerprints]:
    findings, depth = (
        Findings(),
        InspectionOptions(
            decode_images=decode_images, require_whole_episodes=not manifest.findings.totals[REJECTED_RECORD]
        ),
    )
    records = (record for shard in shards for record in inspect_shard(folder, shard, findings, depth))
    return DatasetStats.compute(records, findings)


def merge_split_stats(
    folder: Path, manifest: Manifest, parts: Sequence[tuple[DatasetStats, Fingerprints]]
) -> SplitStats:
    fingerprints = np.concatenate([fingerprints for _, fingerprints in parts])
    return SplitStats(
        DatasetStats.merge([census for census, _ in parts]),
        fingerprints[np.argsort(fingerprints[:, RECORD_NUMBER_COL])],
        [source.name for source in manifest.sources],
        lambda place: find_item_name(folder, manifest.shards, *place),
    )


def find_manifest_folders(folder: Path) -> list[Path]:
    """Those that Shardline wrote: the folder itself, or those in a dataset's folder."""

    def is_ours(manifest: Path) -> bool:
        return manifest.is_file() and b'"format_version"' in manifest.read_bytes()[:100]

    return [path for path in [folder, *list_dir(folder)] if is_ours(path / MANIFEST_FILE)] if folder.is_dir() else []


def validate_shards(folder: Path, decode_images: bool = False, jobs: int = 1) -> ValidationReport:
    splits, earlier, notes = {}, [], []
    for split in find_manifest_folders(folder):
        manifest = Manifest.read(split / MANIFEST_FILE)
        inspect = partial(compute_shard_stats, split, manifest, decode_images=decode_images)
        shares = [select_part(manifest.shards, job, jobs) for job in range(max(1, min(jobs, len(manifest.shards))))]
        splits[split.name] = census = merge_split_stats(split, manifest, list(map_in_processes(inspect, shares, jobs)))
        listed = {shard.name for shard in manifest.shards}
        for tar in list_dir(split, lambda name: name.endswith(".tar")):
            if tar.name not in listed:
                census.stats.findings.error("stray shard", str(tar), "is not in the manifest. Remove it.")
        if not listed:
            census.stats.findings.error("no shards", str(split), "has a manifest that lists no shard.")
        earlier.append(manifest.findings)
        notes += manifest.notes
    # The config, which may declare the labels, is not at hand here.
    return ValidationReport.from_splits(splits, earlier, notes, ValidationRules(labels_declared=True))
