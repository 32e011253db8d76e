"""A tar's samples as rows: media stay members, and text and metadata become fields."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from workflow_lib.core import limits
from workflow_lib.core.content import CONTENT_TYPES, RecordContent
from workflow_lib.core.findings import Findings
from workflow_lib.core.limits import parse_json
from workflow_lib.core.media import MediaContent, short_digest
from workflow_lib.formats.base import Entry
from workflow_lib.formats.rows.media import (
    GraphSchema,
    ImageSchema,
    RobotStepSchema,
    SeriesSchema,
    media_errors_as_row_errors,
)
from workflow_lib.formats.rows.schema import BadRow, FieldFinder, Row, RowError, RowSchema
from workflow_lib.formats.webdataset import WebDatasetSettings
from workflow_lib.media.decoding import read_media_shape
from workflow_lib.media.images import IMAGE_SUFFIXES
from workflow_lib.shards.episodes import EpisodeOrderChecker
from workflow_lib.shards.tar_reader import CorruptTarError, TarMember, read_tar_samples
from workflow_lib.sources.text import UnreadableFileError

NATIVE_RECORD_KEY = "shardline_record"
_TEXT_SUFFIXES = ("txt", "text", "caption.txt", "caption", "instruction.txt", "cls")
_METADATA_SUFFIXES = ("json", "meta.json")
_SERIES_SUFFIXES, _GRAPH_SUFFIXES = ("ts.npy", "npy"), ("graph.npz", "graph.pt")
_UNSUPPORTED_SUFFIXES = ("ppm", "pgm", "pbm", "avif", "heic", "jxl", "svg", "mp4", "webm", "wav", "flac", "mp3")
_VECTOR_SUFFIXES = {"pose": "pose.npy", "action": "action.npy"}
_KNOWN_SUFFIXES = {
    *_TEXT_SUFFIXES,
    *_METADATA_SUFFIXES,
    *_SERIES_SUFFIXES,
    *_GRAPH_SUFFIXES,
    *_VECTOR_SUFFIXES.values(),
}


def read_tar_rows(path: Path, name: str, settings: WebDatasetSettings, counts: Counter[str]) -> Iterator[Entry[Any]]:
    """A sample's line is its place in the tar."""
    episodes, episode = EpisodeOrderChecker(), ""
    try:
        for line, (key, _, members) in enumerate(read_tar_samples(path), start=1):
            counts.update(
                f"unread .{suffix} member" for suffix in members.keys() - _KNOWN_SUFFIXES if not _is_image(suffix)
            )
            row: Any
            try:
                row = _sample_to_row(members, settings, counts)
                if "cameras" in row:
                    problem = episodes.check_step(row["episode"], row["step"])
                    if not row["step"] or not episode:
                        episode = short_digest(b"".join(members[suffix].read() for suffix in sorted(members)))
                    if problem:
                        raise RowError(f"{problem}. Write each episode whole, in order, into one shard.")
                    row["episode"] = episode
            except RowError as error:
                row = BadRow(str(error), key)
            continues = isinstance(row, dict) and "cameras" in row and row["step"] > 0
            yield Entry(line, row, item=f"key {key}", same_shard_as_previous=continues)
    except CorruptTarError as error:
        raise UnreadableFileError(error.location(name), f"{error}. Copy or write the shard again.") from None


def detect_sample_schema(fields: FieldFinder, settings: WebDatasetSettings) -> RowSchema | None:
    """None for text alone, whose fields say what it is."""
    if NATIVE_RECORD_KEY in fields.keys:
        return NativeRecordSchema()
    if "cameras" in fields.keys:
        return RobotStepSchema([row for row in fields.rows if "cameras" in row], Path())
    for name, kind in (("image", ImageSchema), ("series", SeriesSchema), ("graph", GraphSchema)):
        if any(isinstance(value, TarMember) for row in fields.rows for value in _as_list(row.get(name))):
            shape = kind(fields, settings, {})
            shape.media_fields = [name]
            if isinstance(shape, SeriesSchema):
                shape.time_axis = settings.time_axis
            return shape
    return None


class NativeRecordSchema(RowSchema):
    """Shardline's own shards, from another project."""

    def __str__(self) -> str:
        return "Shardline's records"

    def parse_row(self, row: Row, place: str, findings: Findings) -> RecordContent:
        try:
            content = CONTENT_TYPES[row[NATIVE_RECORD_KEY]["kind"]].from_json(row[NATIVE_RECORD_KEY])
        except (KeyError, TypeError) as error:
            raise RowError(f"is not a whole record of Shardline's ({error}). Copy the shard again.") from None
        if not isinstance(content, MediaContent):
            return content
        media = []
        for medium in content.media:
            if medium.in_source or not (member := row["members"].get(medium.member)):
                raise RowError(f"lacks its member .{medium.member}. If this is an index, name the tars that it is of.")
            with media_errors_as_row_errors(f".{medium.member}"):
                read_media_shape(content.modality, payload := member.read())
            if short_digest(payload) != medium.digest:
                raise RowError(f"its .{medium.member} is not what its record describes. Copy the shard again.")
            media.append(replace(medium, offset=member.offset, in_source=True, payload=payload))
        return replace(content, media=media)


def _sample_to_row(members: dict[str, TarMember], settings: WebDatasetSettings, counts: Counter[str]) -> dict[str, Any]:
    meta = _read_metadata(members)
    if meta.get("kind") in list(CONTENT_TYPES) and isinstance(meta.get("source"), dict):
        return {NATIVE_RECORD_KEY: meta, "members": members}
    text = next(
        (_read_text(members[suffix], settings.encoding) for suffix in _TEXT_SUFFIXES if suffix in members), None
    )
    images = [members[suffix] for suffix in sorted(members) if _is_image(suffix)]
    if any(suffix in members for suffix in _VECTOR_SUFFIXES.values()):
        if not isinstance(meta.get("step"), int) or not isinstance(meta.get("episode"), int | str):
            raise RowError("has no `episode` and `step` in its meta.json, which keep an episode whole. Add them.")
        cameras = {image.suffix.rpartition(".")[0] or "image": image for image in images}
        vectors = {name: members.get(suffix) for name, suffix in _VECTOR_SUFFIXES.items()}
        return {"cameras": cameras, "instruction": text, **vectors, "episode": meta["episode"], "step": meta["step"]}

    media = {
        "image": images,
        "series": next(
            (members[suffix] for suffix in _SERIES_SUFFIXES[: 1 if images else None] if suffix in members), None
        ),
        "graph": next((members[suffix] for suffix in _GRAPH_SUFFIXES if suffix in members), None),
    }
    media = {name: value for name, value in media.items() if value}
    if not media and (unknown := [suffix for suffix in members if suffix.rpartition(".")[2] in _UNSUPPORTED_SUFFIXES]):
        raise RowError(f"has a .{unknown[0]}, which is not read. Images must be one of {', '.join(IMAGE_SUFFIXES)}.")
    if images and "npy" in members:  # beside an image it is an embedding
        counts["unread .npy member"] += 1
    if len(images) > 1:
        counts[f"many-image ({', '.join(image.suffix for image in images)}) sample"] += 1
    if len(media) > 1:
        raise RowError(f"has both {' and '.join(media)}, but a sample takes one modality. Write it as two.")
    # Beside a text member, metadata is read only where the config names it.
    row = dict(meta) if text is None or any(name for _, name in settings.fields) else {}
    if isinstance(turns := meta.get("conversations"), list) and len(turns) > 1:
        row["conversations"] = turns
    elif media and isinstance(meta.get("points"), list) and meta.get("label"):
        row |= {"prompt": f"Point to: {meta['label']}", "caption": json.dumps(meta["points"])}
    elif text is not None and not media:
        row["text"] = text
        if "cls" in members:
            if not members.keys() & {*_TEXT_SUFFIXES} - {"cls"}:
                raise RowError("has a class, but no image or text that it is of. Add it, or delete the sample.")
            row["label"] = _read_text(members["cls"], settings.encoding)
    elif text is not None:
        row |= _split_prompt_and_answer(text, settings.answer_after, "series" in media, counts)
    return {**row, **media, "meta": meta} if row or media or meta else {"members": ", ".join(members)}


def _split_prompt_and_answer(text: str, mark: str, is_series: bool, counts: Counter[str]) -> dict[str, str]:
    asked, found, answer = text.partition(mark) if mark else ("", "", "")
    if not found and is_series and "\n" in text.strip():  # PRISM joins a series' input and output so
        asked, _, answer = text.strip().partition("\n")
        counts["one-line prompt"] += 1
    elif not found:
        asked, answer = "", text
    return {"prompt": asked + found, "caption": answer}


def _read_metadata(members: dict[str, TarMember]) -> dict[str, Any]:
    meta: dict[str, Any] = {}
    for suffix in filter(members.__contains__, _METADATA_SUFFIXES):
        try:
            value = parse_json(_read_limited(members[suffix]))
        except ValueError as error:
            raise RowError(f"its .{suffix} is not JSON ({error}). Mend it, or delete the sample.") from None
        meta |= value if isinstance(value, dict) else {}
    return meta


def _read_text(member: TarMember, encoding: str) -> str:
    try:
        return _read_limited(member).decode(encoding).removeprefix("\ufeff")
    except UnicodeError:
        raise RowError(f"its .{member.suffix} is not {encoding} text. Mend it, or set `encoding`.") from None


def _read_limited(member: TarMember) -> bytes:
    if member.size > limits.MAX_RECORD_CHARS:
        raise RowError(f"its .{member.suffix} has more than {limits.MAX_RECORD_CHARS:,} bytes. Cut it up.")
    return member.read()


def _is_image(suffix: str) -> bool:
    return suffix.rpartition(".")[2] in IMAGE_SUFFIXES


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
