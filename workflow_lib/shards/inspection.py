"""Reads shards back and checks their structure and content."""

import json
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from workflow_lib.core.digests import digest_file
from workflow_lib.core.findings import Findings
from workflow_lib.core.records import Record
from workflow_lib.shards.manifest import Shard
from workflow_lib.shards.tars import index_path

_END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)


def inspect_shard(folder: Path, shard: Shard, findings: Findings) -> Iterator[Record]:
    """The shard's sound records. Everything else becomes a finding."""
    path = folder / shard.name
    if not path.is_file():
        findings.error("missing shard", str(path), "is in the manifest but not on disk")
        return
    if (size := path.stat().st_size) != shard.bytes:
        findings.error("damaged shard", str(path), f"has {size:,} bytes; the manifest says {shard.bytes:,}")
    elif digest_file(path) != shard.sha256:
        findings.error("damaged shard", str(path), "its bytes have changed since the manifest was written")

    offsets = []
    for key, offset, members in read_samples(path, findings):
        offsets.append(offset)
        try:
            record = Record.from_json(key, json.loads(members["json"]))
            problems = list(record.content.problems())
        except (KeyError, TypeError, ValueError) as error:
            problems = [f"is not a readable record ({type(error).__name__}: {error})"]
        for problem in problems:
            findings.error("bad sample", f"{path}, key {key}", problem)
        if not problems:
            yield record

    if len(offsets) != shard.samples:
        message = f"holds {len(offsets):,} samples; the manifest says {shard.samples:,}"
        findings.error("damaged shard", str(path), message)
    elif _read_index(path) != offsets:
        findings.error("damaged index", str(index_path(path)), "is missing, or does not match its shard")


def read_samples(path: Path, findings: Findings) -> Iterator[tuple[str, int, dict[str, bytes]]]:
    """Key, offset and members of each sample, grouped as WebDataset groups them."""
    seen: set[str] = set()
    key, offset, members = "", 0, dict[str, bytes]()
    for member, payload in _read_members(path, findings):
        folder, slash, name = member.name.rpartition("/")
        stem, _, suffix = name.partition(".")
        if (member_key := folder + slash + stem) != key:
            if members:
                yield key, offset, members
            key, offset, members = member_key, member.offset, {}
            if key in seen:
                message = "appears twice: a sample's members must be adjacent, and keys unique"
                findings.error("split sample", f"{path}, key {key}", message)
            seen.add(key)
        elif suffix in members:
            findings.error("split sample", f"{path}, key {key}", f"has two members named .{suffix}")
        members[suffix] = payload
    if members:
        yield key, offset, members


def _read_members(path: Path, findings: Findings) -> Iterator[tuple[tarfile.TarInfo, bytes]]:
    try:
        with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
            for member in tar:
                if member.isfile() and (content := tar.extractfile(member)):
                    yield member, content.read()
            # tarfile stops in silence at a cut or at a bad header.
            file.seek(tar.offset)
            if file.read(len(_END_OF_ARCHIVE)) != _END_OF_ARCHIVE:
                findings.error("damaged shard", str(path), f"is cut short or corrupt at byte {tar.offset:,}")
    except tarfile.TarError as error:
        findings.error("damaged shard", str(path), f"is not a whole tar file ({error})")


def _read_index(shard: Path) -> object:
    try:
        return np.load(index_path(shard)).tolist()
    except (OSError, ValueError, EOFError):
        return None
