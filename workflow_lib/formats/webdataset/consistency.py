"""Checks tars against each other and their manifest. Only headers are read, unless the manifest has a sha256."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.digests import digest_file, hash_text
from workflow_lib.core.findings import MAX_LISTED_PER_KIND, Findings
from workflow_lib.core.parallel import map_in_processes
from workflow_lib.formats.webdataset.manifests import TarManifestEntry, read_tar_manifest
from workflow_lib.shards.tar_reader import CorruptTarError, read_tar_samples


def check_tar_consistency(tars: Sequence[Path], findings: Findings, num_workers: int = 1) -> None:
    """Adds an error for each digest or sample count that differs from the manifest, and each key that two tars share.

    Each folder is checked on its own.
    """
    for folder in dict.fromkeys(tar.parent for tar in tars):
        manifest, hashes_by_tar = read_tar_manifest(folder), {}
        work = [(tar, manifest.shards.get(tar.name) if manifest else None) for tar in tars if tar.parent == folder]
        scans = map_in_processes(_scan_tar, work, num_workers)
        for (tar, entry), (hashes, digest_matches) in zip(work, scans, strict=True):
            if not digest_matches:
                findings.error("manifest", str(tar), "has other bytes than the manifest's sha256 says. Copy it again.")
            if hashes is not None:
                hashes_by_tar[tar] = hashes
                if entry and entry.num_samples not in (None, len(hashes)):
                    message = f"holds {len(hashes):,} samples; the manifest says {entry.num_samples:,}. Copy it again."
                    findings.error("manifest", str(tar), message)
        _report_duplicate_keys(hashes_by_tar, findings)
        total, names = sum(map(len, hashes_by_tar.values())), {tar.name for tar in hashes_by_tar}
        if manifest and names == manifest.shards.keys() and manifest.num_samples not in (None, total):
            message = f"promises {manifest.num_samples:,} samples, but its tars hold {total:,}."
            findings.error("manifest", str(manifest.path), f"{message} Copy the tars again, or correct the manifest.")


def _scan_tar(work: tuple[Path, TarManifestEntry | None]) -> tuple[Array | None, bool]:
    """Returns the hashes of a tar's keys, or None if it is corrupt, and whether its sha256 matches the manifest's."""
    tar, entry = work
    digest_matches = not (entry and entry.sha256) or digest_file(tar) == str(entry.sha256).lower()
    try:
        return np.array([hash_text(sample.key) for sample in read_tar_samples(tar)], dtype=np.int64), digest_matches
    except CorruptTarError:  # the tar's reader reports this
        return None, digest_matches


def _report_duplicate_keys(hashes_by_tar: dict[Path, Array], findings: Findings) -> None:
    """Reads tars again to name the first few duplicate keys, and only counts the others."""
    hashes, counts = np.unique(np.concatenate([np.empty(0, np.int64), *hashes_by_tar.values()]), return_counts=True)
    to_list, first_tar_by_key = hashes[counts > 1][:MAX_LISTED_PER_KIND], dict[str, Path]()
    for tar in (tar for tar, tar_hashes in hashes_by_tar.items() if np.isin(tar_hashes, to_list).any()):
        for key in (sample.key for sample in read_tar_samples(tar) if hash_text(sample.key) in to_list):
            if (first_tar := first_tar_by_key.setdefault(key, tar)) != tar:
                findings.error("duplicate key", f"{tar}, key {key}", f"is also in {first_tar}. Keys must be unique.")
    if num_unlisted := int((counts[counts > 1][MAX_LISTED_PER_KIND:] - 1).sum()):
        findings.totals["duplicate key"] += num_unlisted
