"""Rows with images, a series or a graph, and text about them; and rows that are a step of a robot's episode."""

import os
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from workflow_lib.core import limits
from workflow_lib.core.conversation import Conversation, Message
from workflow_lib.core.findings import Findings
from workflow_lib.core.media import GraphChat, ImageChat, MediaChat, MediaItem, RobotStep, SeriesChat, short_digest
from workflow_lib.formats.rows import RowSettings
from workflow_lib.formats.rows.messages import parse_messages
from workflow_lib.formats.rows.schema import (
    FieldFinder,
    Row,
    RowError,
    RowSchema,
    as_text,
    is_blank,
    lowercase_keys,
    resolve_label_name,
)
from workflow_lib.media import InvalidMediaError
from workflow_lib.media.arrays import decode_array, encode_array, to_float32_array
from workflow_lib.media.decoding import read_media_shape
from workflow_lib.media.graphs import build_graph, encode_graph, smiles_to_graph
from workflow_lib.media.images import read_image_header
from workflow_lib.shards.tar_reader import TarMember

_PLACEHOLDER = re.compile(r"(<image>|<ts><ts/>|<graph>)\n?")
"""Other tools mark where the media go. Here they always come first."""


class MediaSchema(RowSchema):
    """What the three modalities share: a conversation, a question with its answer, or a caption."""

    content_class: ClassVar[type[MediaChat]]

    def __init__(self, fields: FieldFinder, settings: RowSettings, class_labels: Mapping[str, list[str]]) -> None:
        self._roles, self.document_field = settings.roles, fields.find("document")
        self._messages_field = fields.find("messages")
        self._prompt_fields = [name for role in ("prompt", "input") if (name := fields.find(role))]
        roles = ["response", "target", "caption"] if self._prompt_fields else ["caption", "response", "target"]
        roles = sorted([*roles, "text", "label"], key=lambda role: not getattr(fields.configured, role))
        self._answer_field = next(filter(None, map(fields.find, roles)), None)
        if not self._answer_field and not self._messages_field:
            fields.require("caption")
        self._label_names = settings.tag_names or lowercase_keys(class_labels).get(self._answer_field or "")
        self.media_fields = self._find_media_fields(fields)
        self._text_fields = list(filter(None, [self._messages_field, *self._prompt_fields, self._answer_field]))
        self._unused_note = fields.describe_unused(*self.media_fields, *self._text_fields, self.document_field, "meta")

    def __str__(self) -> str:
        media, text = (", ".join(f"`{name}`" for name in names) for names in (self.media_fields, self._text_fields))
        return f"{self.content_class.display_name} in {media}, text in {text}{self._unused_note}"

    def parse_row(self, row: Row, place: str, findings: Findings) -> MediaChat:
        row = lowercase_keys(row)
        return self.content_class(self.load_media(row), Conversation(self._build_messages(row, place, findings)))

    def load_media(self, row: Row) -> list[MediaItem]:
        if is_blank(value := row.get(name := self.media_fields[0])):
            raise RowError(f"has no {self.content_class.modality}. Add it, or delete the record.")
        with media_errors_as_row_errors(f"`{name}`"):
            return self._build_media(value, row)

    @abstractmethod
    def _find_media_fields(self, fields: FieldFinder) -> list[str]: ...

    @abstractmethod
    def _build_media(self, value: Any, row: Row) -> list[MediaItem]: ...

    def _build_messages(self, row: Row, place: str, findings: Findings) -> list[Message]:
        if not is_blank(listed := row.get(self._messages_field or "")):
            messages = parse_messages(listed, self._roles)
            if not any(message.role == "assistant" for message in messages):
                raise RowError("has no assistant message, and so nothing to learn from. Add one, or delete the record.")
        else:
            asked = "\n\n".join(as_text(row[name], name) for name in self._prompt_fields if not is_blank(row.get(name)))
            messages = [
                Message("user", asked),
                Message("assistant", self._read_caption(row, place, findings), weight=1.0),
            ]
        plain = [replace(each, text=_PLACEHOLDER.sub("", each.text).strip()) for each in messages]
        if any(new.role == "assistant" and old.text and not new.text for old, new in zip(messages, plain, strict=True)):
            raise RowError("has an answer that is only a marker such as <image>. Write one, or delete the record.")
        return [each for number, each in enumerate(plain) if number or each.text or each.role != "user"]

    def _read_caption(self, row: Row, place: str, findings: Findings) -> str:
        answer = row.get(name := self._answer_field or "caption")
        if isinstance(answer, list) and answer:
            if len(answer) > 1:
                findings.warn("several captions", place, "only the first is used. For all, give each a row.")
            answer = answer[0]
        return resolve_label_name(as_text(answer, name), self._label_names)


class ImageSchema(MediaSchema):
    content_class = ImageChat
    root = Path()
    """What paths are relative to."""

    def _find_media_fields(self, fields: FieldFinder) -> list[str]:
        return [fields.require("image")]

    def resolve_images(self, row: Row) -> list[Any]:
        value = lowercase_keys(row).get(self.media_fields[0])
        return [resolve_image(each, self.root) for each in (value if isinstance(value, list) else [value])]

    def estimate_media_bytes(self, row: Row) -> int:
        return sum(map(image_num_bytes, self.resolve_images(row)))

    def _build_media(self, value: Any, row: Row) -> list[MediaItem]:
        images = self.resolve_images(row)
        return [load_image_item(image, str(number) * (len(images) > 1)) for number, image in enumerate(images)]


class SeriesSchema(MediaSchema):
    content_class = SeriesChat
    time_axis: int | None = None

    def _find_media_fields(self, fields: FieldFinder) -> list[str]:
        return [fields.require("series")]

    def estimate_media_bytes(self, row: Row) -> int:
        rows = value if isinstance(value := lowercase_keys(row).get(self.media_fields[0]), list) else [value]
        return sum(len(each) if isinstance(each, list | str) else 1 for each in rows) * 4

    def _build_media(self, value: Any, row: Row) -> list[MediaItem]:
        payload = value.read() if isinstance(value, TarMember) else encode_array(to_float32_array(value, max_ndim=2))
        shape = read_media_shape("series", payload)
        if self.time_axis is None and shape[0] > shape[-1]:
            raise RowError(
                f"has a series of {shape[0]} lists of {shape[1]}, and each list is read as a channel. "
                "If each is a time step, set `time_axis: 0`; if not, `time_axis: 1`."
            )
        return [replace(_build_media_item("ts.npy", shape, payload, value), time_axis=0 if self.time_axis == 0 else -1)]


class GraphSchema(MediaSchema):
    content_class = GraphChat

    def _find_media_fields(self, fields: FieldFinder) -> list[str]:
        if fields.find("nodes") and not fields.configured.smiles:
            return [fields.require("nodes"), fields.require("edges")]
        return ["graph"] if "graph" in fields.keys and not fields.configured.smiles else [fields.require("smiles")]

    def _build_media(self, value: Any, row: Row) -> list[MediaItem]:
        name, *edges = self.media_fields
        if isinstance(value, TarMember):
            payload = value.read()
        elif edges:
            payload = encode_graph(build_graph(value, row.get(edges[0]), prefer_pairs=edges[0] != "edge_index"))
        elif isinstance(value, dict):
            index = value.get("edge_index")
            payload = encode_graph(
                build_graph(value.get("nodes", value.get("x")), value.get("edges", index), prefer_pairs=index is None)
            )
        else:
            payload = encode_graph(smiles_to_graph(as_text(value, name)))
        return [_build_media_item("graph.npz", read_media_shape("graph", payload), payload, value)]


class RobotStepSchema(RowSchema):
    """Of rows that a reader has made: `cameras` by name, `instruction`, `pose`, `action`, `episode` and `step`."""

    def __init__(self, rows: Sequence[Row], root: Path) -> None:
        self._cameras, self._root = sorted({name for row in rows for name in row["cameras"]}), root

    def __str__(self) -> str:
        return f"{RobotStep.display_name}, with the cameras {', '.join(self._cameras)}"

    def estimate_media_bytes(self, row: Row) -> int:
        return sum(image_num_bytes(resolve_image(image, self._root)) for image in row["cameras"].values())

    def parse_row(self, row: Row, place: str, findings: Findings) -> RobotStep:
        media, vectors = [], []
        for name in self._cameras or ["any"]:
            if is_blank(image := row["cameras"].get(name)):
                raise RowError(f"has no image from the camera `{name}`. Add it, or delete the episode.")
            with media_errors_as_row_errors(f"`{name}`"):
                media.append(load_image_item(resolve_image(image, self._root), name))
        for name in ("pose", "action"):
            if is_blank(value := row.get(name)):
                raise RowError(f"has no {name}. Add it, or delete the episode.")
            with media_errors_as_row_errors(f"`{name}`"):
                vector = decode_array(value.read()) if isinstance(value, TarMember) else value
                vectors.append(to_float32_array(vector, max_ndim=1).tolist())
        instruction = as_text(row.get("instruction"), "instruction").strip()
        return RobotStep(media, instruction, vectors[0], vectors[1], row["episode"], row["step"], row.get("steps"))


def resolve_image(value: Any, root: Path) -> Any:
    """Bytes, a file or a tar's member, from what a row has. `datasets` gives a dict of bytes and path."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str) and "://" not in value:
        return root / Path(value.strip().replace("\\", "/"))
    return value


def image_num_bytes(image: Any) -> int:
    if isinstance(image, Path):
        return image.stat().st_size if os.path.isfile(image) else 0  # which also takes a name that is too long
    return len(image) if isinstance(image, bytes) else 0


def load_image_item(image: Any, name: str) -> MediaItem:
    if isinstance(image, Path):
        if not os.path.isfile(image):
            raise RowError(
                f"names the image {str(image)[:300]}, which does not exist. Correct the path, or `image_root`."
            )
        if image.stat().st_size > limits.MAX_MEDIA_BYTES:
            raise InvalidMediaError(f"has more than {limits.MAX_MEDIA_BYTES:,} bytes")
        payload = image.read_bytes()
    elif isinstance(image, TarMember | bytes):
        payload = image if isinstance(image, bytes) else image.read()
    else:
        raise InvalidMediaError(f"is {str(image)[:60]!r}, not an image or the path of one on this machine")
    suffix, shape = read_image_header(payload)
    return _build_media_item(f"{name}.{suffix}".lstrip("."), shape, payload, image)


@contextmanager
def media_errors_as_row_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidMediaError as error:
        raise RowError(f"its {name} {error}. Mend it, or delete the record.") from None


def _build_media_item(member: str, shape: list[int], payload: bytes, origin: Any) -> MediaItem:
    medium = MediaItem(member, shape, short_digest(payload), len(payload), payload=payload)
    if isinstance(origin, TarMember):
        return replace(medium, member=origin.suffix, offset=origin.offset, in_source=True)
    return medium
