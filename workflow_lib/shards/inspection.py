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
from workflow_lib.core.settings import FrozenModel
from workflow_lib.media import InvalidMediaError
from workflow_lib.media.arrays import decode_array, to_float32_array
from workflow_lib.media.decoding import read_media_shape
from workflow_lib.media.images import verify_image
from workflow_lib.shards.episodes import EpisodeOrderChecker
from workflow_lib.shards.manifest import ShardInfo
from workflow_lib.shards.tar_reader import CorruptTarError, TarSample, read_tar_samples
from workflow_lib.shards.tars import build_sidecar_members, index_path


class InspectionOptions(FrozenModel):
    """How closely shards are looked at."""

    decode_images: bool = False
    require_whole_episodes: bool = True
    """False where `on_error: skip` has left steps out."""


def inspect_shard(folder: Path, shard: ShardInfo, findings: Findings, options: InspectionOptions) -> Iterator[Record]:
    """The shard's sound records. Everything else becomes a finding."""
    path = folder / shard.name
    if not path.is_file():
        findings.error("missing shard", str(path), "is in the manifest but not on disk")
        return
    if (size := path.stat().st_size) != shard.bytes:
        findings.error("damaged shard", str(path), f"has {size:,} bytes; the manifest says {shard.bytes:,}")
    elif digest_file(path) != shard.sha256:
        findings.error("damaged shard", str(path), "its bytes have changed since the manifest was written")

    offsets, episodes, place = [], EpisodeOrderChecker(), str(path)
    try:
        with path.open("rb") as tar:
            for sample in read_tar_samples(path):
                offsets.append(sample.offset)
                if record := _read_valid_record(tar, sample, place := f"{path}, key {sample.key}", findings, options):
                    step = (
                        record.content
                        if options.require_whole_episodes and isinstance(record.content, RobotStep)
                        else None
                    )
                    if step and (problem := episodes.check_step(step.episode, step.step, step.steps)):
                        findings.error("broken episode", place, problem)
                    yield record
    except CorruptTarError as error:
        findings.error("damaged shard", error.location(path), str(error))
        return
    if problem := episodes.check_complete():
        findings.error("broken episode", place, problem)
    if len(offsets) != shard.samples:
        message = f"holds {len(offsets):,} samples; the manifest says {shard.samples:,}"
        findings.error("damaged shard", str(path), message)
    elif _read_index(path) != offsets:
        findings.error("damaged index", str(index_path(path)), "is missing, or does not match its shard")


def _read_valid_record(
    tar: BinaryIO, sample: TarSample, place: str, findings: Findings, depth: InspectionOptions
) -> Record | None:
    try:
        record = Record.from_json(sample.key, json.loads(sample.members["json"].read_from(tar).decode()))
        problems = list(record.content.find_problems())
        if isinstance(record.content, MediaContent):
            problems += _member_problems(record.content, sample, depth)
    except (KeyError, TypeError, ValueError) as error:
        problems = [f"is not a readable record ({type(error).__name__}: {error})"]
    for problem in problems:
        findings.error("bad sample", place, problem)
    return None if problems else record


def _member_problems(content: MediaContent, sample: TarSample, depth: InspectionOptions) -> Iterator[str]:
    media, plain = (
        {medium.member: medium for medium in content.media if not medium.in_source},
        build_sidecar_members(content),
    )
    for suffix in [*media, *plain]:
        if suffix not in sample.members:
            yield f"lacks its member .{suffix}"
            continue
        payload, medium = sample.members[suffix].read(), media.get(suffix)
        try:
            if medium and (shape := read_media_shape(content.modality, payload)) != medium.shape:
                raise InvalidMediaError(f"has the shape {shape}, but its record says {medium.shape}")
            if medium and content.modality == "image" and depth.decode_images:
                verify_image(payload)
            if not medium and suffix.endswith(".npy"):
                to_float32_array(decode_array(payload), max_ndim=1)
            if short_digest(payload) != (medium.digest if medium else short_digest(plain[suffix])):
                raise InvalidMediaError("is not what its record describes" if payload else "is empty")
        except InvalidMediaError as error:
            yield f"its member .{suffix} {error}"


def _read_index(shard: Path) -> object:
    try:
        return np.load(index_path(shard)).tolist()
    except (OSError, ValueError, EOFError):
        return None
