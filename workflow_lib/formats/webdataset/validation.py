"""Validates WebDataset shards from another tool for `shardline validate`, reading the tars in parallel."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.findings import Findings
from workflow_lib.core.parallel import map_in_processes
from workflow_lib.formats.split_reader import SplitReader, compute_dataset_stats
from workflow_lib.formats.webdataset import WebDatasetSettings
from workflow_lib.formats.webdataset.consistency import check_tar_consistency
from workflow_lib.formats.webdataset.manifests import find_manifest_problems, find_split_folders, find_tars
from workflow_lib.shards.pieces import format_summaries
from workflow_lib.shards.stats import RECORD_NUMBER_COL, DatasetStats, Fingerprints, RecordHashes, SplitStats
from workflow_lib.shards.validation import ValidationReport
from workflow_lib.sources.patterns import describe_missing_path, expand_pattern


class _TarStats(NamedTuple):
    stats: DatasetStats
    fingerprints: Fingerprints
    keys: dict[tuple[int, int], str]
    reader: SplitReader


def validate_tars(settings: WebDatasetSettings, source: str, num_workers: int) -> ValidationReport:
    """Returns the validation report of a tar, a brace pattern or a folder, whose subfolders may be splits."""
    if settings.similarity:
        raise ShardlineError(
            "`similarity` needs converted shards. Name the tars in a config, and run `snakemake prepare`."
        )
    findings, splits, readers = Findings(), {}, []
    for name, tars in _group_tars_by_split(settings, source, findings).items():
        check_tar_consistency(tars, findings, num_workers)
        parts = list(map_in_processes(partial(_compute_tar_stats, settings), list(enumerate(tars)), num_workers))
        keys = {location: key for part in parts for location, key in part.keys.items()}
        stats = DatasetStats.merge([part.stats for part in parts])
        fingerprints = np.concatenate([part.fingerprints for part in parts])
        fingerprints[:, RECORD_NUMBER_COL] = np.arange(len(fingerprints))  # each tar's reader counted from 0
        splits[name] = SplitStats(stats, [RecordHashes(fingerprints)], list(map(str, tars)), keys.get)
        readers += [part.reader for part in parts]
    if not splits:
        findings.error("no shards", source, "holds no .tar shards.")
    elif not any(reader.num_entries or reader.findings.with_severity("error") for reader in readers):
        findings.error("empty split", source, "holds no samples. Add some.")
    rules = settings.checks.model_copy(update={"labels_declared": True})
    all_findings = [findings, *(reader.findings for reader in readers)]
    notes = format_summaries(summary for reader in readers for summary in reader.summaries)
    return ValidationReport.from_splits(splits, all_findings, notes, rules)


def _group_tars_by_split(settings: WebDatasetSettings, source: str, findings: Findings) -> dict[str, list[Path]]:
    """Returns each split's tars, and adds an error for each tar that is missing or does not match its manifest."""
    root = settings.resolve_path(source)
    if not root.is_dir():
        paths = list(map(settings.resolve_path, expand_pattern(source)))
        if not (tars := list(filter(Path.is_file, paths))):
            raise ShardlineError(describe_missing_path(source))
        for path in paths:
            if not path.is_file():
                findings.error("missing shard", str(path), "is in the pattern but not on disk.")
        return {"all": tars}
    tars, split_by_folder = find_tars(root), {path: name for name, path in find_split_folders(root).items()}
    for path, problem in find_manifest_problems(root, tars):
        findings.error("manifest", str(path), problem)
    splits: dict[str, list[Path]] = {}
    for tar in tars:
        splits.setdefault(split_by_folder.get(root / tar.relative_to(root).parts[0], "all"), []).append(tar)
    return splits


def _compute_tar_stats(settings: WebDatasetSettings, work: tuple[int, Path]) -> _TarStats:
    file_index, tar = work
    reader = SplitReader.from_files(settings, [(tar, str(tar))])
    records = (replace(record, file_index=file_index) for _, record in reader.iter_shard_records())
    return _TarStats(*compute_dataset_stats(records), reader)
