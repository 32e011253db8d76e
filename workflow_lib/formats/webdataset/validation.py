"""Validates shards that another tool made, a tar in each process."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.findings import Findings
from workflow_lib.core.parallel import map_in_processes
from workflow_lib.formats.reading import SplitReader, join_notes, take_census
from workflow_lib.formats.webdataset import WebDatasetSettings
from workflow_lib.formats.webdataset.agreement import check_agreement
from workflow_lib.formats.webdataset.layouts import manifest_problems, split_folders, tars_in
from workflow_lib.shards.census import Census, Fingerprints, SplitCensus
from workflow_lib.shards.validation import ValidationReport


@dataclass(frozen=True)
class _Inspected:
    census: Census
    fingerprints: Fingerprints
    keys: dict[tuple[int, int], str]
    reader: SplitReader


def validate_tars(settings: WebDatasetSettings, source: str, jobs: int) -> ValidationReport:
    findings, splits, readers = Findings(), {}, []
    for name, tars in _splits(settings, source, findings).items():
        check_agreement(tars, findings, jobs)
        parts = list(map_in_processes(partial(_inspect, settings), list(enumerate(tars)), jobs))
        keys = {place: key for part in parts for place, key in part.keys.items()}
        census, fingerprints = Census.merge([p.census for p in parts]), np.concatenate([p.fingerprints for p in parts])
        splits[name] = SplitCensus(census, fingerprints, list(map(str, tars)), keys.get)
        readers += [part.reader for part in parts]
    if not splits:
        findings.error("no shards", source, "holds no .tar shards.")
    rules = settings.checks.model_copy(update={"labels_declared": True})
    return ValidationReport.of(splits, [findings, *(each.findings for each in readers)], join_notes(readers), rules)


def _splits(settings: WebDatasetSettings, source: str, findings: Findings) -> dict[str, list[Path]]:
    if not (root := settings.locate(source)).is_dir():
        named = list(map(settings.locate, settings.expand(source)))
        if not (found := list(filter(Path.is_file, named))):
            raise ShardlineError(f"There is no file or folder {source}.")
        for tar in named:
            if not tar.is_file():
                findings.error("missing shard", str(tar), "is in the pattern but not on disk.")
        return {"all": found}
    tars, folders = tars_in(root), {path: name for name, path in split_folders(root).items()}
    for tar, problem in manifest_problems(root, tars):
        findings.error("manifest", str(tar), problem)
    splits: dict[str, list[Path]] = {}
    for tar in tars:
        splits.setdefault(folders.get(root / tar.relative_to(root).parts[0], "all"), []).append(tar)
    return splits


def _inspect(settings: WebDatasetSettings, work: tuple[int, Path]) -> _Inspected:
    file, tar = work
    reader = SplitReader(settings, [(tar, str(tar))], first_file=file, is_whole=False)
    return _Inspected(*take_census(reader), reader)
