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
from workflow_lib.core.text_batch import RecordStream
from workflow_lib.media import InvalidMediaError
from workflow_lib.media.arrays import decode_array, to_float32_array
from workflow_lib.media.decoding import read_media_shape
from workflow_lib.media.images import verify_image
from workflow_lib.shards.episodes import EpisodeOrderChecker
from workflow_lib.shards.manifest import ShardInfo
from workflow_lib.shards.tar_reader import CorruptTarError, TarSample, read_own_samples, read_tar_samples
from workflow_lib.shards.tars import build_sidecar_members, index_path, iter_text_batches


class InspectionOptions(FrozenModel):
    """Says how strictly `inspect_shard` checks a shard."""

    decode_images: bool = False
    """Whether every image is decoded in full, and not only its header."""
    require_whole_episodes: bool = True
    """Whether a gap in a robot episode is an error. Callers turn it off if `on_error: skip` has left records out."""


def inspect_shard(folder: Path, shard: ShardInfo, findings: Findings, options: InspectionOptions) -> RecordStream:
    """Yields a shard's valid records, and adds an error to `findings` for each fault in the shard or its index."""
    path = folder / shard.name
    if not path.is_file():
        findings.error("missing shard", str(path), "is in the manifest but not on disk")
        return
    if (size := path.stat().st_size) != shard.bytes:
        findings.error("damaged shard", str(path), f"has {size:,} bytes; the manifest says {shard.bytes:,}")
    elif digest_file(path) != shard.sha256:
        findings.error("damaged shard", str(path), "its bytes have changed since the manifest was written")

    num_batched = 0
    for batch in iter_text_batches(folder, shard):
        num_batched += len(batch)
        yield batch
    if num_batched and num_batched == shard.samples == len(np.load(index_path(path))):
        return

    offsets, episodes, location = [], EpisodeOrderChecker(), str(path)
    try:
        with path.open("rb") as tar:
            for sample in read_own_samples(path) or read_tar_samples(path):
                offsets.append(sample.offset)
                location = f"{path}, key {sample.key}"
                if len(offsets) > num_batched and (
                    record := _read_valid_record(tar, sample, location, findings, options)
                ):
                    step = record.content if isinstance(record.content, RobotStep) else None
                    problem = episodes.check_step(step.episode, step.step, step.steps) if step else None
                    if problem and options.require_whole_episodes:
                        findings.error("broken episode", location, problem)
                    yield shard.offsets.apply(record)
    except CorruptTarError as error:
        findings.error("damaged shard", error.location(path), str(error))
        return
    if options.require_whole_episodes and (problem := episodes.check_complete()):
        findings.error("broken episode", location, problem)
    if len(offsets) != shard.samples:
        message = f"holds {len(offsets):,} samples; the manifest says {shard.samples:,}"
        findings.error("damaged shard", str(path), message)
    elif _read_index(path) != offsets:
        findings.error("damaged index", str(index_path(path)), "is missing, or does not match its shard")


def _read_valid_record(
    tar: BinaryIO, sample: TarSample, location: str, findings: Findings, options: InspectionOptions
) -> Record | None:
    try:
        record = Record.from_json(sample.key, json.loads(sample.members["json"].read_from(tar).decode()))
        problems = list(record.content.find_problems())
        if isinstance(record.content, MediaContent):
            problems += _member_problems(record.content, sample, options)
    except (KeyError, TypeError, ValueError) as error:
        problems = [f"is not a readable record ({type(error).__name__}: {error})"]
    for problem in problems:
        findings.error("bad sample", location, problem)
    return None if problems else record


def _member_problems(content: MediaContent, sample: TarSample, options: InspectionOptions) -> Iterator[str]:
    """Yields a message for each tar member of a sample that is missing or differs from what the record says."""
    media = {item.member: item for item in content.media if not item.in_source}
    sidecars = build_sidecar_members(content)
    for suffix in [*media, *sidecars]:
        if suffix not in sample.members:
            yield f"lacks its member .{suffix}"
            continue
        payload, item = sample.members[suffix].read(), media.get(suffix)
        try:
            if item and (shape := read_media_shape(content.modality, payload)) != item.shape:
                raise InvalidMediaError(f"has the shape {shape}, but its record says {item.shape}")
            if item and content.modality == "image" and options.decode_images:
                verify_image(payload)
            if not item and suffix.endswith(".npy"):
                to_float32_array(decode_array(payload), max_ndim=1)
            if short_digest(payload) != (item.digest if item else short_digest(sidecars[suffix])):
                raise InvalidMediaError("is not what its record describes" if payload else "is empty")
        except InvalidMediaError as error:
            yield f"its member .{suffix} {error}"


def _read_index(shard: Path) -> object:
    try:
        return np.load(index_path(shard)).tolist()
    except (OSError, ValueError, EOFError):
        return None
