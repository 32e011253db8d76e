"""The validation report, for a dataset, a folder of shards or a raw file."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

from workflow_lib.core.files import children
from workflow_lib.core.findings import Finding, Findings
from workflow_lib.core.settings import Frozen, Stored
from workflow_lib.core.units import plural
from workflow_lib.shards import census as checks
from workflow_lib.shards.census import Census, Fingerprints, Policy, SplitCensus
from workflow_lib.shards.inspection import inspect_shard, read_samples
from workflow_lib.shards.manifest import MANIFEST, REJECTS, Manifest, Shard

REJECTED = "rejected record"


class Checks(Frozen):
    """What a dataset's settings say of its validation."""

    labels_declared: bool = False
    max_rejected: float = math.inf
    duplicates: Policy = "warn"
    leaks: Policy = "warn"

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
        return cls(
            samples=total.counts["samples"],
            rejected=rejected,
            dropped=len(checks.records_to_drop(splits, rules.duplicates, rules.leaks)),
            holds=next(iter(total.kinds), None),
            tokens=total.counts.get("tokens"),
            entities=total.counts.get("entities"),
            labels=dict(sorted(total.labels.items())),
            splits={name: dict(split.census.counts) for name, split in splits.items()},
            notes=list(notes),
            errors=findings.of("error"),
            warnings=findings.of("warning"),
        )

    def totals(self) -> str:
        counts = {"sample": self.samples, "word": self.tokens, "entity": self.entities}
        counts |= {REJECTED: self.rejected or None}
        totals = ", ".join(plural(count, name) for name, count in counts.items() if count is not None)
        return totals + f"; {self.dropped:,} dropped from training" * bool(self.dropped)


def census_of_shards(folder: Path, shards: Sequence[Shard]) -> tuple[Census, Fingerprints]:
    findings = Findings()
    return Census.take((record for shard in shards for record in inspect_shard(folder, shard, findings)), findings)


def validate_shards(folder: Path) -> ValidationReport:
    """One split's folder, a dataset's folder of splits, or tars with no manifest."""
    folders = [path for path in [folder, *(children(folder) if folder.is_dir() else [])] if (path / MANIFEST).is_file()]
    if not folders:
        return _validate_bare_tars(folder)
    splits, earlier, notes = {}, [], []
    for split in folders:
        manifest = Manifest.read(split / MANIFEST)
        census, fingerprints = census_of_shards(split, manifest.shards)
        listed = {shard.name for shard in manifest.shards}
        for tar in _tars(split):
            if tar.name not in listed:
                census.findings.error("stray shard", str(tar), "is not in the manifest. Remove it.")
        splits[split.name] = SplitCensus(census, fingerprints, [raw.name for raw in manifest.sources])
        earlier.append(manifest.findings)
        notes += manifest.notes
    # The config, which may declare the labels, is not at hand here.
    return ValidationReport.of(splits, earlier, notes, Checks(labels_declared=True))


def _validate_bare_tars(folder: Path) -> ValidationReport:
    findings = Findings()
    if tars := _tars(folder):
        findings.warn("no manifest", str(folder), f"has no {MANIFEST}, so only the tars' structure was checked")
    else:
        findings.error("no shards", str(folder), "holds no .tar shards, and no raw files.")
    samples = sum(1 for tar in tars for _ in read_samples(tar, findings))
    census, fingerprints = Census.take([], findings)
    counted = census.model_copy(update={"counts": Counter(samples=samples)})
    return ValidationReport.of({folder.name: SplitCensus(counted, fingerprints, [])})


def _tars(folder: Path) -> list[Path]:
    return [path for path in (children(folder) if folder.is_dir() else [folder]) if path.suffix == ".tar"]
