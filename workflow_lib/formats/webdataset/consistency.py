"""Whether some tars agree with one another and with their manifest. It reads only headers, unless there is a sha256."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from workflow_lib.core.digests import digest_file, hash_text
from workflow_lib.core.findings import MAX_LISTED_PER_KIND, Findings
from workflow_lib.core.parallel import map_in_processes
from workflow_lib.formats.webdataset.manifests import TarManifestEntry, read_tar_manifest
from workflow_lib.shards.tar_reader import CorruptTarError, read_tar_samples

KeyHashes = NDArray[np.int64]


def check_tar_consistency(tars: Sequence[Path], findings: Findings, num_workers: int = 1) -> None:
    for folder in dict.fromkeys(tar.parent for tar in tars):
        listing, own = read_tar_manifest(folder), [tar for tar in tars if tar.parent == folder]
        entries = [listing.shards.get(tar.name) if listing else None for tar in own]
        read = map_in_processes(_scan_tar, list(zip(own, entries, strict=True)), num_workers)
        keys = {}
        for tar, entry, (hashes, is_as_listed) in zip(own, entries, read, strict=True):
            if not is_as_listed:
                findings.error("manifest", str(tar), "has other bytes than the manifest's sha256 says. Copy it again.")
            if hashes is not None:
                keys[tar] = hashes
                if entry and entry.num_samples not in (None, len(hashes)):
                    message = f"holds {len(hashes):,} samples; the manifest says {entry.num_samples:,}. Copy it again."
                    findings.error("manifest", str(tar), message)
        _report_duplicate_keys(keys, findings)
        samples = sum(map(len, keys.values()))
        if (
            listing
            and {tar.name for tar in keys} == listing.shards.keys()
            and listing.num_samples not in (None, samples)
        ):
            message = (
                f"promises {listing.num_samples:,} samples, but its tars hold {samples:,}. Copy them, or correct it."
            )
            findings.error("manifest", str(listing.path), message)


def _scan_tar(work: tuple[Path, TarManifestEntry | None]) -> tuple[KeyHashes | None, bool]:
    tar, entry = work
    is_as_listed = not (entry and entry.sha256) or digest_file(tar) == str(entry.sha256).lower()
    try:
        return np.array([hash_text(sample.key) for sample in read_tar_samples(tar)], dtype=np.int64), is_as_listed
    except CorruptTarError:  # its reader says so
        return None, is_as_listed


def _report_duplicate_keys(keys: dict[Path, KeyHashes], findings: Findings) -> None:
    hashes, counts = np.unique(np.concatenate([np.empty(0, np.int64), *keys.values()]), return_counts=True)
    named, homes = hashes[counts > 1][:MAX_LISTED_PER_KIND], dict[str, Path]()
    for tar in (tar for tar, own in keys.items() if np.isin(own, named).any()):
        for key in (sample.key for sample in read_tar_samples(tar) if hash_text(sample.key) in named):
            if (home := homes.setdefault(key, tar)) != tar:
                findings.error("duplicate key", f"{tar}, key {key}", f"is also in {home}. Keys must be unique.")
    if unnamed := int((counts[counts > 1][MAX_LISTED_PER_KIND:] - 1).sum()):
        findings.totals["duplicate key"] += unnamed
