"""Reads shards back and checks their structure and content."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from workflow_lib.core.digests import digest_file
from workflow_lib.core.findings import Findings
from workflow_lib.core.media import MediaContent, RobotStep, short_digest
from workflow_lib.core.records import Record
from workflow_lib.core.settings import Frozen
from workflow_lib.media import BadMedium
from workflow_lib.media.arrays import as_numbers, decode_array
from workflow_lib.media.decoding import shape_of
from workflow_lib.media.images import check_image
from workflow_lib.shards.episodes import EpisodeWatch
from workflow_lib.shards.manifest import Shard
from workflow_lib.shards.members import BrokenTar, TarSample, read_samples
from workflow_lib.shards.tars import index_path, plain_members


class Depth(Frozen):
    """How closely shards are looked at."""

    decode_images: bool = False
    whole_episodes: bool = True
    """False where `on_error: skip` has left steps out."""


def inspect_shard(folder: Path, shard: Shard, findings: Findings, depth: Depth) -> Iterator[Record]:
    """The shard's sound records. Everything else becomes a finding."""
    path = folder / shard.name
    if not path.is_file():
        findings.error("missing shard", str(path), "is in the manifest but not on disk")
        return
    if (size := path.stat().st_size) != shard.bytes:
        findings.error("damaged shard", str(path), f"has {size:,} bytes; the manifest says {shard.bytes:,}")
    elif digest_file(path) != shard.sha256:
        findings.error("damaged shard", str(path), "its bytes have changed since the manifest was written")

    offsets, episodes, place = [], EpisodeWatch(), str(path)
    try:
        with path.open("rb") as tar:
            for sample in read_samples(path):
                offsets.append(sample.offset)
                if record := _checked(tar, sample, place := f"{path}, key {sample.key}", findings, depth):
                    step = record.content if depth.whole_episodes and isinstance(record.content, RobotStep) else None
                    if step and (problem := episodes.see(step.episode, step.step, step.steps)):
                        findings.error("broken episode", place, problem)
                    yield record
    except BrokenTar as error:
        findings.error("damaged shard", error.place(path), str(error))
        return
    if problem := episodes.end():
        findings.error("broken episode", place, problem)
    if len(offsets) != shard.samples:
        message = f"holds {len(offsets):,} samples; the manifest says {shard.samples:,}"
        findings.error("damaged shard", str(path), message)
    elif _read_index(path) != offsets:
        findings.error("damaged index", str(index_path(path)), "is missing, or does not match its shard")


def _checked(tar: BinaryIO, sample: TarSample, place: str, findings: Findings, depth: Depth) -> Record | None:
    try:
        record = Record.from_json(sample.key, json.loads(sample.members["json"].read_from(tar).decode()))
        problems = list(record.content.problems())
        if isinstance(record.content, MediaContent):
            problems += _member_problems(record.content, sample, depth)
    except (KeyError, TypeError, ValueError) as error:
        problems = [f"is not a readable record ({type(error).__name__}: {error})"]
    for problem in problems:
        findings.error("bad sample", place, problem)
    return None if problems else record


def _member_problems(content: MediaContent, sample: TarSample, depth: Depth) -> Iterator[str]:
    media, plain = {medium.member: medium for medium in content.media if not medium.in_source}, plain_members(content)
    for suffix in [*media, *plain]:
        if suffix not in sample.members:
            yield f"lacks its member .{suffix}"
            continue
        payload, medium = sample.members[suffix].read(), media.get(suffix)
        try:
            if medium and (shape := shape_of(content.modality, payload)) != medium.shape:
                raise BadMedium(f"has the shape {shape}, but its record says {medium.shape}")
            if medium and content.modality == "image" and depth.decode_images:
                check_image(payload)
            if not medium and suffix.endswith(".npy"):
                as_numbers(decode_array(payload), most_axes=1)
            if short_digest(payload) != (medium.digest if medium else short_digest(plain[suffix])):
                raise BadMedium("is not what its record describes" if payload else "is empty")
        except BadMedium as error:
            yield f"its member .{suffix} {error}"


def _read_index(shard: Path) -> object:
    try:
        return np.load(index_path(shard)).tolist()
    except (OSError, ValueError, EOFError):
        return None
