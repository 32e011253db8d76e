"""A tar's samples as rows: media stay members, and text and metadata become fields."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from workflow_lib.core import limits
from workflow_lib.core.content import CONTENTS, Content
from workflow_lib.core.findings import Findings
from workflow_lib.core.limits import parse_json
from workflow_lib.core.media import MediaContent, short_digest
from workflow_lib.formats.base import Entry
from workflow_lib.formats.rows.media import GraphShape, ImageShape, SeriesShape, StepShape, explained
from workflow_lib.formats.rows.shape import BadRow, FieldFinder, Row, RowError, Shape
from workflow_lib.formats.webdataset import WebDatasetSettings
from workflow_lib.media.decoding import shape_of
from workflow_lib.media.images import SUFFIXES
from workflow_lib.shards.episodes import EpisodeWatch
from workflow_lib.shards.members import BrokenTar, Member, read_samples
from workflow_lib.sources.text import UnreadableFile

OURS = "shardline_record"
_TEXTS = ("txt", "text", "caption.txt", "caption", "instruction.txt", "cls")
_METADATA = ("json", "meta.json")
_SERIES, _GRAPHS = ("ts.npy", "npy"), ("graph.npz", "graph.pt")
_UNREAD_MEDIA = ("ppm", "pgm", "pbm", "avif", "heic", "jxl", "svg", "mp4", "webm", "wav", "flac", "mp3")
_VECTORS = {"pose": "pose.npy", "action": "action.npy"}
_KNOWN = {*_TEXTS, *_METADATA, *_SERIES, *_GRAPHS, *_VECTORS.values()}


def sample_rows(path: Path, name: str, settings: WebDatasetSettings, counts: Counter[str]) -> Iterator[Entry[Any]]:
    """A sample's line is its place in the tar."""
    episodes, episode = EpisodeWatch(), ""
    try:
        for line, (key, _, members) in enumerate(read_samples(path), start=1):
            counts.update(f"unread .{suffix} member" for suffix in members.keys() - _KNOWN if not _is_image(suffix))
            row: Any
            try:
                row = _row(members, settings, counts)
                if "cameras" in row:
                    problem = episodes.see(row["episode"], row["step"])
                    if not row["step"] or not episode:
                        episode = short_digest(b"".join(members[suffix].read() for suffix in sorted(members)))
                    if problem:
                        raise RowError(f"{problem}. Write each episode whole, in order, into one shard.")
                    row["episode"] = episode
            except RowError as error:
                row = BadRow(str(error), key)
            continues = isinstance(row, dict) and "cameras" in row and row["step"] > 0
            yield Entry(line, row, item=f"key {key}", continues=continues)
    except BrokenTar as error:
        raise UnreadableFile(error.place(name), f"{error}. Copy or write the shard again.") from None


def shape_of_samples(fields: FieldFinder, settings: WebDatasetSettings) -> Shape | None:
    """None for text alone, whose fields say what it is."""
    if OURS in fields.keys:
        return OurShape()
    if "cameras" in fields.keys:
        return StepShape([row for row in fields.rows if "cameras" in row], Path())
    for name, kind in (("image", ImageShape), ("series", SeriesShape), ("graph", GraphShape)):
        if any(isinstance(value, Member) for row in fields.rows for value in _listed(row.get(name))):
            shape = kind(fields, settings, {})
            shape.media_fields = [name]
            if isinstance(shape, SeriesShape):
                shape.time_axis = settings.time_axis
            return shape
    return None


class OurShape(Shape):
    """Shardline's own shards, from another project."""

    def __str__(self) -> str:
        return "Shardline's records"

    def read(self, row: Row, place: str, findings: Findings) -> Content:
        try:
            content = CONTENTS[row[OURS]["kind"]].from_json(row[OURS])
        except (KeyError, TypeError) as error:
            raise RowError(f"is not a whole record of Shardline's ({error}). Copy the shard again.") from None
        if not isinstance(content, MediaContent):
            return content
        media = []
        for medium in content.media:
            if medium.in_source or not (member := row["members"].get(medium.member)):
                raise RowError(f"lacks its member .{medium.member}. If this is an index, name the tars that it is of.")
            with explained(f".{medium.member}"):
                shape_of(content.modality, payload := member.read())
            if short_digest(payload) != medium.digest:
                raise RowError(f"its .{medium.member} is not what its record describes. Copy the shard again.")
            media.append(replace(medium, offset=member.offset, in_source=True, payload=payload))
        return replace(content, media=media)


def _row(members: dict[str, Member], settings: WebDatasetSettings, counts: Counter[str]) -> dict[str, Any]:
    meta = _metadata(members)
    if meta.get("kind") in list(CONTENTS) and isinstance(meta.get("source"), dict):
        return {OURS: meta, "members": members}
    text = next((_text(members[suffix], settings.encoding) for suffix in _TEXTS if suffix in members), None)
    images = [members[suffix] for suffix in sorted(members) if _is_image(suffix)]
    if any(suffix in members for suffix in _VECTORS.values()):
        if not isinstance(meta.get("step"), int) or not isinstance(meta.get("episode"), int | str):
            raise RowError("has no `episode` and `step` in its meta.json, which keep an episode whole. Add them.")
        cameras = {image.suffix.rpartition(".")[0] or "image": image for image in images}
        vectors = {name: members.get(suffix) for name, suffix in _VECTORS.items()}
        return {"cameras": cameras, "instruction": text, **vectors, "episode": meta["episode"], "step": meta["step"]}

    media = {
        "image": images,
        "series": next((members[suffix] for suffix in _SERIES[: 1 if images else None] if suffix in members), None),
        "graph": next((members[suffix] for suffix in _GRAPHS if suffix in members), None),
    }
    media = {name: value for name, value in media.items() if value}
    if not media and (unknown := [suffix for suffix in members if suffix.rpartition(".")[2] in _UNREAD_MEDIA]):
        raise RowError(f"has a .{unknown[0]}, which is not read. Images must be one of {', '.join(SUFFIXES)}.")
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
            if not members.keys() & {*_TEXTS} - {"cls"}:
                raise RowError("has a class, but no image or text that it is of. Add it, or delete the sample.")
            row["label"] = _text(members["cls"], settings.encoding)
    elif text is not None:
        row |= _parted(text, settings.answer_after, "series" in media, counts)
    return {**row, **media, "meta": meta} if row or media or meta else {"members": ", ".join(members)}


def _parted(text: str, mark: str, is_series: bool, counts: Counter[str]) -> dict[str, str]:
    asked, found, answer = text.partition(mark) if mark else ("", "", "")
    if not found and is_series and "\n" in text.strip():  # PRISM joins a series' input and output so
        asked, _, answer = text.strip().partition("\n")
        counts["one-line prompt"] += 1
    elif not found:
        asked, answer = "", text
    return {"prompt": asked + found, "caption": answer}


def _metadata(members: dict[str, Member]) -> dict[str, Any]:
    meta: dict[str, Any] = {}
    for suffix in filter(members.__contains__, _METADATA):
        try:
            value = parse_json(_read_small(members[suffix]))
        except ValueError as error:
            raise RowError(f"its .{suffix} is not JSON ({error}). Mend it, or delete the sample.") from None
        meta |= value if isinstance(value, dict) else {}
    return meta


def _text(member: Member, encoding: str) -> str:
    try:
        return _read_small(member).decode(encoding).removeprefix("\ufeff")
    except UnicodeError:
        raise RowError(f"its .{member.suffix} is not {encoding} text. Mend it, or set `encoding`.") from None


def _read_small(member: Member) -> bytes:
    if member.size > limits.RECORD_CHARACTERS:
        raise RowError(f"its .{member.suffix} has more than {limits.RECORD_CHARACTERS:,} bytes. Cut it up.")
    return member.read()


def _is_image(suffix: str) -> bool:
    return suffix.rpartition(".")[2] in SUFFIXES


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
