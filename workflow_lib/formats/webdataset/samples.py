"""Turns a tar's samples into rows. Text and JSON members become fields, and media stay references into the tar."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from workflow_lib.core import limits
from workflow_lib.core.content import CONTENT_TYPES, RecordContent
from workflow_lib.core.findings import Findings
from workflow_lib.core.media import MediaContent, short_digest
from workflow_lib.formats.base import Entry
from workflow_lib.formats.rows.media import GraphSchema, ImageSchema, RobotStepSchema, SeriesSchema, wrap_media_errors
from workflow_lib.formats.rows.schema import BadRow, FieldFinder, Row, RowError, RowSchema, as_list
from workflow_lib.formats.webdataset import WebDatasetSettings
from workflow_lib.media.decoding import read_media_shape
from workflow_lib.media.images import IMAGE_SUFFIXES
from workflow_lib.shards.episodes import EpisodeOrderChecker
from workflow_lib.shards.tar_reader import CorruptTarError, TarMember, read_tar_samples
from workflow_lib.sources.text import UnreadableFileError

NATIVE_RECORD_KEY = "shardline_record"
"""The field of a row that holds the JSON record of a sample that Shardline wrote."""
_TEXT_SUFFIXES = ("txt", "text", "caption.txt", "caption", "instruction.txt", "cls")
_ROLE_BY_MEMBER = {"input": "prompt", "inputs": "prompt", "outputs": "response"}
"""The fields that texts such as `KEY.inputs.txt` become. Any other name is its own field's."""
_JSON_SUFFIXES = ("json", "meta.json")
_SERIES_SUFFIXES, _GRAPH_SUFFIXES = ("ts.npy", "npy"), ("graph.npz", "graph.pt")
_UNSUPPORTED_SUFFIXES = ("ppm", "pgm", "pbm", "avif", "heic", "jxl", "svg", "mp4", "webm", "wav", "flac", "mp3")
_KNOWN_SUFFIXES = {*_TEXT_SUFFIXES, *_JSON_SUFFIXES, *_SERIES_SUFFIXES, *_GRAPH_SUFFIXES, "pose.npy", "action.npy"}


class _StepRow(dict[str, Any]):
    """The row of a robot step. Its type marks it, since any sample's JSON member may have a `cameras` key."""


def read_tar_rows(path: Path, name: str, settings: WebDatasetSettings, counts: Counter[str]) -> Iterator[Entry[Any]]:
    """Yields a row or a `BadRow` for each sample of a tar. An entry's `line` is the sample's position, from 1.

    A `BadRow` holds the error of an invalid sample. Unread members and other oddities are counted in `counts`.
    """
    order_checker, episode_id = EpisodeOrderChecker(), ""
    try:
        for line, (key, _, members) in enumerate(read_tar_samples(path), start=1):
            unread = [
                suffix
                for suffix in members.keys() - _KNOWN_SUFFIXES
                if not (_is_image(suffix) or _is_named_text(suffix))
            ]
            counts.update(f"unread .{suffix} member" for suffix in unread)
            row: Any
            try:
                row = _sample_to_row(members, settings, counts)
                if isinstance(row, _StepRow):
                    if not row["step"] or not episode_id:
                        episode_id = short_digest(b"".join(members[suffix].read() for suffix in sorted(members)))
                    if problem := order_checker.check_step(row["episode"], row["step"]):
                        raise RowError(f"{problem}. Write each episode whole, in order, into one shard.")
                    row["episode"] = episode_id
            except RowError as error:
                row = BadRow(str(error), key)
            continues_episode = isinstance(row, _StepRow) and row["step"] > 0
            yield Entry(line, row, item=f"key {key}", same_shard_as_previous=continues_episode)
    except CorruptTarError as error:
        raise UnreadableFileError(error.location(name), f"{error}. Copy or write the shard again.") from None


def detect_sample_schema(fields: FieldFinder, settings: WebDatasetSettings) -> RowSchema | None:
    """Returns the schema that a tar's first rows call for, or None for text alone, which its fields must identify."""
    if NATIVE_RECORD_KEY in fields.keys:
        return NativeRecordSchema()
    if steps := [row for row in fields.rows if isinstance(row, _StepRow)]:
        return RobotStepSchema(steps, Path())
    for name, schema_class in (("image", ImageSchema), ("series", SeriesSchema), ("graph", GraphSchema)):
        if any(isinstance(value, TarMember) for row in fields.rows for value in as_list(row.get(name))):
            schema = schema_class(fields, settings, {})
            schema.media_fields = [name]
            if isinstance(schema, SeriesSchema):
                schema.time_axis = settings.time_axis
            return schema
    return None


class NativeRecordSchema(RowSchema):
    """Parses the samples of shards that Shardline wrote in another project, and checks their media's digests."""

    def __str__(self) -> str:
        return "Shardline's records"

    def parse_row(self, row: Row, place: str, findings: Findings) -> RecordContent:
        """Returns the stored record, with its media loaded from the tar. Raises `RowError` if either is damaged."""
        try:
            content = CONTENT_TYPES[row[NATIVE_RECORD_KEY]["kind"]].from_json(row[NATIVE_RECORD_KEY])
        except (KeyError, TypeError) as error:
            raise RowError(f"is not a whole record of Shardline's ({error}). Copy the shard again.") from None
        if not isinstance(content, MediaContent):
            return content
        media = []
        for item in content.media:
            if item.in_source or not (member := row["members"].get(item.member)):
                raise RowError(f"lacks its member .{item.member}. If this shard only indexes other tars, name those.")
            payload = member.read()
            with wrap_media_errors(f".{item.member}"):
                read_media_shape(content.modality, payload)
            if short_digest(payload) != item.digest:
                raise RowError(f"its .{item.member} is not what its record describes. Copy the shard again.")
            media.append(replace(item, offset=member.offset, in_source=True, payload=payload))
        return replace(content, media=media)


def _sample_to_row(members: dict[str, TarMember], settings: WebDatasetSettings, counts: Counter[str]) -> dict[str, Any]:
    meta = _read_metadata(members)
    if meta.get("kind") in list(CONTENT_TYPES) and isinstance(meta.get("source"), dict):
        return {NATIVE_RECORD_KEY: meta, "members": members}
    named = {suffix.removesuffix(".txt"): member for suffix, member in members.items() if _is_named_text(suffix)}
    text_member = _find_member(members, _TEXT_SUFFIXES)
    if not any(name for _, name in settings.fields):
        if text_member:
            counts.update(f"unread .{name}.txt member" for name in named)
        elif len(named) == 1 and not meta.get("conversations"):
            text_member = named.popitem()[1]
    text = _read_text(text_member, settings.encoding) if text_member else None
    images = [members[suffix] for suffix in sorted(members) if _is_image(suffix)]
    pose, action = members.get("pose.npy"), members.get("action.npy")
    if pose or action:
        episode, step = meta.get("episode"), meta.get("step")
        if not isinstance(step, int) or not isinstance(episode, int | str):
            raise RowError("has no `episode` and `step` in its meta.json, which keep an episode whole. Add them.")
        cameras = {image.suffix.rpartition(".")[0] or "image": image for image in images}
        return _StepRow(cameras=cameras, instruction=text, pose=pose, action=action, episode=episode, step=step)

    series = members.get("ts.npy") if images else _find_member(members, _SERIES_SUFFIXES)
    media = {"image": images, "series": series, "graph": _find_member(members, _GRAPH_SUFFIXES)}
    media = {name: value for name, value in media.items() if value}
    unsupported = [suffix for suffix in members if suffix.rpartition(".")[2] in _UNSUPPORTED_SUFFIXES]
    if unsupported and not media:
        raise RowError(f"has a .{unsupported[0]}, which is not read. Save images as {', '.join(IMAGE_SUFFIXES)}.")
    if images and "npy" in members:  # next to an image, a plain .npy is an embedding and not a series
        counts["unread .npy member"] += 1
    if len(images) > 1:
        counts[f"many-image ({', '.join(image.suffix for image in images)}) sample"] += 1
    if len(media) > 1:
        raise RowError(f"has both {' and '.join(media)}, but a sample takes one modality. Write it as two samples.")
    # If there is a text member, the JSON's keys become fields only when the config sets `fields`.
    row = dict(meta) if text is None or any(name for _, name in settings.fields) else {}
    if text is None or any(name for _, name in settings.fields):
        for name, member in named.items():  # `fields` may name such a member with or without its `.txt`
            aliases = (name, member.suffix, _ROLE_BY_MEMBER.get(name, name))
            given = next((alias for alias in aliases if alias in dict(settings.fields).values()), aliases[-1])
            row[given] = _read_text(member, settings.encoding)
    if isinstance(turns := meta.get("conversations"), list) and len(turns) > 1:
        row["conversations"] = turns
    elif media and isinstance(meta.get("points"), list) and meta.get("label"):
        row |= {"prompt": f"Point to: {meta['label']}", "caption": json.dumps(meta["points"])}
    elif text is not None and not media:
        row["text"] = text
        if "cls" in members:
            if text_member is members["cls"]:
                raise RowError("has a class, but no image or text to classify. Add one, or delete the sample.")
            row["label"] = _read_text(members["cls"], settings.encoding)
    elif text is not None:
        row["prompt"], row["caption"] = _split_prompt_and_answer(text, settings.answer_after, "series" in media, counts)
    return {**row, **media, "meta": meta} if row or media or meta else {"members": ", ".join(members)}


def _split_prompt_and_answer(text: str, marker: str, is_series: bool, counts: Counter[str]) -> tuple[str, str]:
    if marker and marker in text:
        prompt, _, answer = text.partition(marker)
        return prompt + marker, answer
    if is_series and "\n" in text.strip():  # PRISM joins a series' input and output with a line break
        counts["one-line prompt"] += 1
        prompt, _, answer = text.strip().partition("\n")
        return prompt, answer
    return "", text


def _find_member(members: dict[str, TarMember], suffixes: Sequence[str]) -> TarMember | None:
    return next((members[suffix] for suffix in suffixes if suffix in members), None)


def _read_metadata(members: dict[str, TarMember]) -> dict[str, Any]:
    meta: dict[str, Any] = {}
    for member in filter(None, map(members.get, _JSON_SUFFIXES)):
        try:
            value = limits.parse_json(_read_limited(member))
        except ValueError as error:
            raise RowError(f"its .{member.suffix} is not JSON ({error}). Fix it, or delete the sample.") from None
        meta |= value if isinstance(value, dict) else {}
    return meta


def _read_text(member: TarMember, encoding: str) -> str:
    try:
        return _read_limited(member).decode(encoding).removeprefix("\ufeff")
    except UnicodeError:
        raise RowError(f"its .{member.suffix} is not {encoding} text. Fix it, or set `encoding`.") from None


def _read_limited(member: TarMember) -> bytes:
    if member.size > limits.MAX_RECORD_CHARS:
        raise RowError(f"its .{member.suffix} has more than {limits.MAX_RECORD_CHARS:,} bytes. Split the sample.")
    return member.read()


def _is_named_text(suffix: str) -> bool:
    """Returns whether a member is a text with a name of its own, such as `KEY.outputs.txt`."""
    return suffix.endswith(".txt") and suffix not in _TEXT_SUFFIXES


def _is_image(suffix: str) -> bool:
    return suffix.rpartition(".")[2] in IMAGE_SUFFIXES
