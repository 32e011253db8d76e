"""Whether some tars agree with one another and with their manifest. It reads only headers, unless there is a sha256."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from workflow_lib.core.digests import digest_file, hash_text
from workflow_lib.core.findings import LISTED_PER_KIND, Findings
from workflow_lib.core.parallel import map_in_processes
from workflow_lib.formats.webdataset.layouts import Listed, read_listing
from workflow_lib.shards.members import BrokenTar, read_samples

Hashes = NDArray[np.int64]


def check_agreement(tars: Sequence[Path], findings: Findings, jobs: int = 1) -> None:
    for folder in dict.fromkeys(tar.parent for tar in tars):
        listing, own = read_listing(folder), [tar for tar in tars if tar.parent == folder]
        entries = [listing.shards.get(tar.name) if listing else None for tar in own]
        read = map_in_processes(_read, list(zip(own, entries, strict=True)), jobs)
        keys = {}
        for tar, entry, (hashes, is_as_listed) in zip(own, entries, read, strict=True):
            if not is_as_listed:
                findings.error("manifest", str(tar), "has other bytes than the manifest's sha256 says. Copy it again.")
            if hashes is not None:
                keys[tar] = hashes
                if entry and entry.samples not in (None, len(hashes)):
                    message = f"holds {len(hashes):,} samples; the manifest says {entry.samples:,}. Copy it again."
                    findings.error("manifest", str(tar), message)
        _find_shared_keys(keys, findings)
        samples = sum(map(len, keys.values()))
        if listing and {tar.name for tar in keys} == listing.shards.keys() and listing.samples not in (None, samples):
            message = f"promises {listing.samples:,} samples, but its tars hold {samples:,}. Copy them, or correct it."
            findings.error("manifest", str(listing.path), message)


def _read(work: tuple[Path, Listed | None]) -> tuple[Hashes | None, bool]:
    tar, entry = work
    is_as_listed = not (entry and entry.sha256) or digest_file(tar) == str(entry.sha256).lower()
    try:
        return np.array([hash_text(sample.key) for sample in read_samples(tar)], dtype=np.int64), is_as_listed
    except BrokenTar:  # its reader says so
        return None, is_as_listed


def _find_shared_keys(keys: dict[Path, Hashes], findings: Findings) -> None:
    hashes, counts = np.unique(np.concatenate([np.empty(0, np.int64), *keys.values()]), return_counts=True)
    named, homes = hashes[counts > 1][:LISTED_PER_KIND], dict[str, Path]()
    for tar in (tar for tar, own in keys.items() if np.isin(own, named).any()):
        for key in (sample.key for sample in read_samples(tar) if hash_text(sample.key) in named):
            if (home := homes.setdefault(key, tar)) != tar:
                findings.error("duplicate key", f"{tar}, key {key}", f"is also in {home}. Keys must be unique.")
    if unnamed := int((counts[counts > 1][LISTED_PER_KIND:] - 1).sum()):
        findings.totals["duplicate key"] += unnamed
