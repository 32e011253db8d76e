"""The validation report, for a dataset, a folder of shards or a raw file."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from workflow_lib.core.files import children
from workflow_lib.core.findings import Finding, Findings
from workflow_lib.core.parallel import map_in_processes
from workflow_lib.core.settings import Frozen, Stored
from workflow_lib.core.units import plural
from workflow_lib.shards import checks
from workflow_lib.shards.census import NUMBER, Census, Fingerprints, SplitCensus
from workflow_lib.shards.checks import Policy
from workflow_lib.shards.inspection import Depth, inspect_shard
from workflow_lib.shards.manifest import MANIFEST, REJECTS, Manifest, Shard, share
from workflow_lib.shards.tars import item_at

REJECTED = "rejected record"
_QUOTES_NOTHING = {"duplicate", "leak", "one group", "mixed contents", "wrong shape", "too many rejects"}
"""The kinds of finding whose message holds only places and counts. Any other may quote the data."""


class Checks(Frozen):
    """What a dataset's settings say of its validation."""

    labels_declared: bool = False
    max_rejected: float = math.inf
    duplicates: Policy = "warn"
    leaks: Policy = "warn"
    sensitive: bool = False

    @property
    def drops(self) -> bool:
        return "drop" in (self.duplicates, self.leaks)


class ValidationReport(Stored):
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
    def of(
        cls,
        splits: Mapping[str, SplitCensus],
        earlier: Iterable[Findings] = (),
        notes: Iterable[str] = (),
        rules: Checks = Checks(),  # noqa: B008 - frozen
    ) -> Self:
        """Adds the checks that need whole splits to what reading them found."""
        total = Census.merge([split.census for split in splits.values()])
        findings = Findings.merge([*earlier, total.findings])
        checks.find_mixed_kinds(splits, findings)
        checks.find_mixed_forms(splits, findings)
        rejected = findings.totals[REJECTED]
        if rejected > rules.max_rejected * (1 if rules.max_rejected >= 1 else rejected + total.counts["samples"]):
            message = f"{rejected:,} of {rejected + total.counts['samples']:,} records are bad, which is more than"
            findings.error("too many rejects", "", f"{message} `max_rejected: {rules.max_rejected:g}`. See {REJECTS}.")
        if "train" in splits and not rules.labels_declared and not findings.of("error"):
            checks.find_untrained_labels(splits, findings)
        for name, split in splits.items():
            checks.find_duplicates(split, findings, checks.policy_for(name, rules.duplicates))
            checks.find_lone_group(split, findings)
            if not rules.labels_declared:
                checks.find_lookalike_labels(split, findings)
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
            splits={name: dict(split.census.counts) for name, split in splits.items()},
            notes=list(notes),
            errors=findings.of("error"),
            warnings=findings.of("warning"),
        )

    def without_text(self, whole: Path) -> Self:
        """For a sensitive dataset. `whole` is where the report is kept as it was."""

        def hidden(finding: Finding) -> Finding:
            message = f"{finding.kind}. The dataset is sensitive, so see {whole} for the rest."
            is_safe = finding.kind in _QUOTES_NOTHING or not finding.place
            return finding if is_safe else finding.model_copy(update={"message": message})

        findings = {"errors": list(map(hidden, self.errors)), "warnings": list(map(hidden, self.warnings))}
        return self.model_copy(update={"notes": [], "labels": {}, **findings})

    def totals(self) -> str:
        counts = {"sample": self.samples, "word": self.tokens, "entity": self.entities}
        counts |= {REJECTED: self.rejected or None}
        totals = ", ".join(plural(count, name) for name, count in counts.items() if count is not None)
        return totals + f"; {self.dropped:,} dropped from training" * bool(self.dropped)


def census_of_shards(
    folder: Path, manifest: Manifest, shards: Sequence[Shard], decode_images: bool = False
) -> tuple[Census, Fingerprints]:
    findings, depth = (
        Findings(),
        Depth(decode_images=decode_images, whole_episodes=not manifest.findings.totals[REJECTED]),
    )
    records = (record for shard in shards for record in inspect_shard(folder, shard, findings, depth))
    return Census.take(records, findings)


def split_census(folder: Path, manifest: Manifest, parts: Sequence[tuple[Census, Fingerprints]]) -> SplitCensus:
    fingerprints = np.concatenate([fingerprints for _, fingerprints in parts])
    return SplitCensus(
        Census.merge([census for census, _ in parts]),
        fingerprints[np.argsort(fingerprints[:, NUMBER])],
        [source.name for source in manifest.sources],
        lambda place: item_at(folder, manifest.shards, *place),
    )


def own_splits(folder: Path) -> list[Path]:
    """Those that Shardline wrote: the folder itself, or those in a dataset's folder."""

    def is_ours(manifest: Path) -> bool:
        return manifest.is_file() and b'"format_version"' in manifest.read_bytes()[:100]

    return [path for path in [folder, *children(folder)] if is_ours(path / MANIFEST)] if folder.is_dir() else []


def validate_shards(folder: Path, decode_images: bool = False, jobs: int = 1) -> ValidationReport:
    splits, earlier, notes = {}, [], []
    for split in own_splits(folder):
        manifest = Manifest.read(split / MANIFEST)
        inspect = partial(census_of_shards, split, manifest, decode_images=decode_images)
        shares = [share(manifest.shards, job, jobs) for job in range(max(1, min(jobs, len(manifest.shards))))]
        splits[split.name] = census = split_census(split, manifest, list(map_in_processes(inspect, shares, jobs)))
        listed = {shard.name for shard in manifest.shards}
        for tar in children(split, lambda name: name.endswith(".tar")):
            if tar.name not in listed:
                census.census.findings.error("stray shard", str(tar), "is not in the manifest. Remove it.")
        if not listed:
            census.census.findings.error("no shards", str(split), "has a manifest that lists no shard.")
        earlier.append(manifest.findings)
        notes += manifest.notes
    # The config, which may declare the labels, is not at hand here.
    return ValidationReport.of(splits, earlier, notes, Checks(labels_declared=True))
