"""Validates shards that another tool made, a tar in each process."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.findings import Findings
from workflow_lib.core.parallel import map_in_processes
from workflow_lib.formats.split_reader import SplitReader, compute_dataset_stats, summarize_files
from workflow_lib.formats.webdataset import WebDatasetSettings
from workflow_lib.formats.webdataset.consistency import check_tar_consistency
from workflow_lib.formats.webdataset.manifests import find_manifest_problems, find_split_folders, find_tars
from workflow_lib.shards.stats import DatasetStats, Fingerprints, SplitStats
from workflow_lib.shards.validation import ValidationReport


@dataclass(frozen=True)
class _TarStats:
    stats: DatasetStats
    fingerprints: Fingerprints
    keys: dict[tuple[int, int], str]
    reader: SplitReader


def validate_tars(settings: WebDatasetSettings, source: str, num_workers: int) -> ValidationReport:
    findings, splits, readers = Findings(), {}, []
    for name, tars in _group_tars_by_split(settings, source, findings).items():
        check_tar_consistency(tars, findings, num_workers)
        parts = list(map_in_processes(partial(_compute_tar_stats, settings), list(enumerate(tars)), num_workers))
        keys = {place: key for part in parts for place, key in part.keys.items()}
        census, fingerprints = (
            DatasetStats.merge([p.stats for p in parts]),
            np.concatenate([p.fingerprints for p in parts]),
        )
        splits[name] = SplitStats(census, fingerprints, list(map(str, tars)), keys.get)
        readers += [part.reader for part in parts]
    if not splits:
        findings.error("no shards", source, "holds no .tar shards.")
    rules = settings.checks.model_copy(update={"labels_declared": True})
    return ValidationReport.from_splits(
        splits, [findings, *(each.findings for each in readers)], summarize_files(readers), rules
    )


def _group_tars_by_split(settings: WebDatasetSettings, source: str, findings: Findings) -> dict[str, list[Path]]:
    if not (root := settings.resolve_path(source)).is_dir():
        named = list(map(settings.resolve_path, settings.expand_pattern(source)))
        if not (found := list(filter(Path.is_file, named))):
            raise ShardlineError(f"There is no file or folder {source}.")
        for tar in named:
            if not tar.is_file():
                findings.error("missing shard", str(tar), "is in the pattern but not on disk.")
        return {"all": found}
    tars, folders = find_tars(root), {path: name for name, path in find_split_folders(root).items()}
    for tar, problem in find_manifest_problems(root, tars):
        findings.error("manifest", str(tar), problem)
    splits: dict[str, list[Path]] = {}
    for tar in tars:
        splits.setdefault(folders.get(root / tar.relative_to(root).parts[0], "all"), []).append(tar)
    return splits


def _compute_tar_stats(settings: WebDatasetSettings, work: tuple[int, Path]) -> _TarStats:
    file, tar = work
    reader = SplitReader(settings, [(tar, str(tar))], first_file_index=file, has_all_files=False)
    return _TarStats(*compute_dataset_stats(reader), reader)
