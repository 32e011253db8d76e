"""The schemas for rows that pair images, a time series or a graph with text, and for the steps of robot episodes.

A schema turns each row of a file into one kind of record.
"""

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
from workflow_lib.formats.rows import RowSettings, schema
from workflow_lib.formats.rows.messages import parse_messages, require_reply
from workflow_lib.formats.rows.schema import FieldFinder, Row, RowError, as_list, as_text, is_blank, lowercase_keys
from workflow_lib.media import InvalidMediaError
from workflow_lib.media.arrays import decode_array, encode_array, to_float32_array
from workflow_lib.media.decoding import read_media_shape
from workflow_lib.media.graphs import build_graph, encode_graph, smiles_to_graph
from workflow_lib.media.images import read_image_header
from workflow_lib.shards.tar_reader import TarMember

_PLACEHOLDER = re.compile(r"(<image>|<ts><ts/>|<graph>)\n?")
"""Other tools mark where the media go in the text. Shardline always puts them first, and removes these markers."""


class MediaSchema(schema.RowSchema):
    """The base class for rows of media with text, which is a conversation, a question with its answer, or a caption.

    `document_field` is the field that holds the id of a row's document, or None if the rows have none.
    """

    content_class: ClassVar[type[MediaChat]]
    """The type of record that `parse_row` builds."""

    def __init__(self, fields: FieldFinder, settings: RowSettings, class_labels: Mapping[str, list[str]]) -> None:
        self._speaker_roles, self.document_field = settings.roles, fields.find("document")
        self._messages_field = fields.find("messages")
        self._prompt_fields = [name for role in ("prompt", "input") if (name := fields.find(role))]
        roles = ["response", "target", "caption"] if self._prompt_fields else ["caption", "response", "target"]
        # A role that the config names comes first.
        roles = sorted([*roles, "text", "label"], key=lambda role: not getattr(fields.configured, role))
        self._answer_field = next(filter(None, map(fields.find, roles)), None)
        if not self._answer_field and not self._messages_field:
            fields.require("caption")
        self._label_names = settings.tag_names or lowercase_keys(class_labels).get(self._answer_field or "")
        self.media_fields = self._find_media_fields(fields)
        """The field that holds the media, or for a graph the two fields of nodes and edges."""
        self._text_fields = list(filter(None, [self._messages_field, *self._prompt_fields, self._answer_field]))
        self._unused_note = fields.describe_unused(*self.media_fields, *self._text_fields, self.document_field, "meta")

    def __str__(self) -> str:
        media, text = (", ".join(f"`{name}`" for name in names) for names in (self.media_fields, self._text_fields))
        return f"{self.content_class.display_name} in {media}, text in {text}{self._unused_note}"

    def parse_row(self, row: Row, place: str, findings: Findings) -> MediaChat:
        """Returns the row's loaded media with its conversation. Raises `RowError` if either is missing or invalid."""
        row, field = lowercase_keys(row), self.media_fields[0]
        if is_blank(row.get(field)):
            raise RowError(f"has no {self.content_class.modality}. Add one, or delete the record.")
        with wrap_media_errors(f"`{field}`"):
            media = self._build_media(row[field], row)
        return self.content_class(media, Conversation(self._build_messages(row, place, findings)))

    @abstractmethod
    def _find_media_fields(self, fields: FieldFinder) -> list[str]: ...

    @abstractmethod
    def _build_media(self, value: Any, row: Row) -> list[MediaItem]: ...

    def _build_messages(self, row: Row, place: str, findings: Findings) -> list[Message]:
        raw_messages = row.get(self._messages_field or "")
        if is_blank(raw_messages):
            texts = [as_text(row[name], name) for name in self._prompt_fields if not is_blank(row.get(name))]
            caption = self._read_caption(row, place, findings)
            messages = [Message("user", "\n\n".join(texts)), Message("assistant", caption, weight=1.0)]
        else:
            messages = parse_messages(raw_messages, self._speaker_roles)
            require_reply(messages)
        clean = [replace(message, text=_PLACEHOLDER.sub("", message.text).strip()) for message in messages]
        if any(new.role == "assistant" and old.text and not new.text for old, new in zip(messages, clean, strict=True)):
            raise RowError("has an answer that is only a marker such as <image>. Write one, or delete the record.")
        return clean[1:] if clean[0].role == "user" and not clean[0].text else clean

    def _read_caption(self, row: Row, place: str, findings: Findings) -> str:
        field = self._answer_field or "caption"
        captions = as_list(row.get(field)) or [None]  # `as_text` reports an empty list as a missing caption
        if len(captions) > 1:
            findings.warn("several captions", place, "only the first is used. For all, give each a row.")
        return schema.resolve_label_name(as_text(captions[0], field), self._label_names)


class ImageSchema(MediaSchema):
    """Reads rows with one or more images, each given as a path, as bytes or as a tar member."""

    content_class = ImageChat
    root = Path()
    """The folder that image paths are relative to: the `image_root` setting, or else the table's own folder."""

    def _find_media_fields(self, fields: FieldFinder) -> list[str]:
        return [fields.require("image")]

    def resolve_images(self, row: Row) -> list[Any]:
        """Returns each of the row's images as a `Path`, bytes or a `TarMember`, without reading it."""
        return [_resolve_image(image, self.root) for image in as_list(lowercase_keys(row).get(self.media_fields[0]))]

    def estimate_media_bytes(self, row: Row) -> int:
        """Returns the size of the row's images. Those in a tar count as 0, since they are not copied into a shard."""
        return sum(map(_get_image_size, self.resolve_images(row)))

    def _build_media(self, value: Any, row: Row) -> list[MediaItem]:
        images = self.resolve_images(row)
        return [_load_image(image, str(index) if len(images) > 1 else "") for index, image in enumerate(images)]


class SeriesSchema(MediaSchema):
    """Reads rows with a time series of one or more channels."""

    content_class = SeriesChat
    time_axis: int | None = None
    """The axis of time in a 2-D series. None means 1, but refuses a series with more channels than steps."""

    def _find_media_fields(self, fields: FieldFinder) -> list[str]:
        return [fields.require("series")]

    def estimate_media_bytes(self, row: Row) -> int:
        """Estimates the series' size in a shard, at 4 bytes for each value, without converting it."""
        items = as_list(lowercase_keys(row).get(self.media_fields[0]))
        return sum(len(item) if isinstance(item, list | str) else 1 for item in items) * 4  # as float32

    def _build_media(self, value: Any, row: Row) -> list[MediaItem]:
        payload = value.read() if isinstance(value, TarMember) else encode_array(to_float32_array(value, max_ndim=2))
        shape = read_media_shape("series", payload)
        if self.time_axis is None and shape[0] > shape[-1]:
            hint = "If each is a time step, set `time_axis: 0`; if not, `time_axis: 1`."
            raise RowError(f"has a series of {shape[0]} lists of {shape[1]}, and each is read as a channel. {hint}")
        return [replace(_build_media_item("ts.npy", shape, payload, value), time_axis=0 if self.time_axis == 0 else -1)]


class GraphSchema(MediaSchema):
    """Reads rows with a graph: fields of nodes and edges, a `graph` dict or tar member, or a SMILES string."""

    content_class = GraphChat

    def _find_media_fields(self, fields: FieldFinder) -> list[str]:
        if fields.find("nodes") and not fields.configured.smiles:
            return [fields.require("nodes"), fields.require("edges")]
        return ["graph"] if "graph" in fields.keys and not fields.configured.smiles else [fields.require("smiles")]

    def _build_media(self, value: Any, row: Row) -> list[MediaItem]:
        if isinstance(value, TarMember):
            payload = value.read()
        elif len(self.media_fields) == 2:
            edges_field = self.media_fields[1]
            payload = encode_graph(build_graph(value, row.get(edges_field), prefer_pairs=edges_field != "edge_index"))
        elif isinstance(value, dict):
            nodes, edge_index = value.get("nodes", value.get("x")), value.get("edge_index")
            payload = encode_graph(build_graph(nodes, value.get("edges", edge_index), prefer_pairs=edge_index is None))
        else:
            payload = encode_graph(smiles_to_graph(as_text(value, self.media_fields[0])))
        return [_build_media_item("graph.npz", read_media_shape("graph", payload), payload, value)]


class RobotStepSchema(schema.RowSchema):
    """Reads rows with `cameras` (images by name), `instruction`, `pose`, `action`, `episode` and `step`.

    `step` counts from 0, and an optional `steps` is the episode's number of steps. `rows` are the file's first rows,
    and every row needs each camera that occurs in them. Image paths are relative to `root`.
    """

    def __init__(self, rows: Sequence[Row], root: Path) -> None:
        self._cameras, self._root = sorted({name for row in rows for name in row["cameras"]}), root

    def __str__(self) -> str:
        return f"{RobotStep.display_name}, with the cameras {', '.join(self._cameras)}"

    def estimate_media_bytes(self, row: Row) -> int:
        """Returns the total size of the images of the row's cameras, without decoding them."""
        return sum(_get_image_size(_resolve_image(image, self._root)) for image in row.get("cameras", {}).values())

    def parse_row(self, row: Row, place: str, findings: Findings) -> RobotStep:
        """Returns the row's step with its images loaded. Raises `RowError` if an image or a field is missing or bad."""
        media = []
        for name in self._cameras or ["any"]:
            if is_blank(image := row.get("cameras", {}).get(name)):
                raise RowError(f"has no image from the camera `{name}`. Add one, or delete the episode.")
            with wrap_media_errors(f"`{name}`"):
                media.append(_load_image(_resolve_image(image, self._root), name))
        pose, action = _read_vector(row, "pose"), _read_vector(row, "action")
        instruction = as_text(row.get("instruction"), "instruction").strip()
        return RobotStep(media, instruction, pose, action, row["episode"], row["step"], row.get("steps"))


@contextmanager
def wrap_media_errors(name: str) -> Iterator[None]:
    """Turns an `InvalidMediaError` in the block into a `RowError` about the field or tar member `name`."""
    try:
        yield
    except InvalidMediaError as error:
        raise RowError(f"its {name} {error}. Fix it, or delete the record.") from None


def _read_vector(row: Row, name: str) -> list[float]:
    if is_blank(value := row.get(name)):
        raise RowError(f"has no {name}. Add one, or delete the episode.")
    with wrap_media_errors(f"`{name}`"):
        vector = decode_array(value.read()) if isinstance(value, TarMember) else value
        return list(to_float32_array(vector, max_ndim=1).tolist())


def _resolve_image(value: Any, root: Path) -> Any:
    """Turns a path string into a `Path`, and unwraps the dict of bytes and path that `datasets` stores."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    return root / value.strip().replace("\\", "/") if isinstance(value, str) and "://" not in value else value


def _get_image_size(image: Any) -> int:
    if isinstance(image, Path):
        return image.stat().st_size if os.path.isfile(image) else 0  # Path.is_file raises for a name that is too long
    return len(image) if isinstance(image, bytes) else 0


def _load_image(image: Any, name: str) -> MediaItem:
    if isinstance(image, Path):
        if not os.path.isfile(image):
            raise RowError(f"names the image {str(image)[:300]}, which does not exist. Fix the path, or `image_root`.")
        if image.stat().st_size > limits.MAX_MEDIA_BYTES:
            raise InvalidMediaError(f"has more than {limits.MAX_MEDIA_BYTES:,} bytes")
        payload = image.read_bytes()
    elif isinstance(image, TarMember | bytes):
        payload = image if isinstance(image, bytes) else image.read()
    else:
        raise InvalidMediaError(f"is {str(image)[:60]!r}, not an image or the path of a local one")
    suffix, shape = read_image_header(payload)
    return _build_media_item(f"{name}.{suffix}".lstrip("."), shape, payload, image)


def _build_media_item(member: str, shape: list[int], payload: bytes, origin: Any) -> MediaItem:
    """Returns the item for a payload. One that came from a tar member points into that tar, and is not copied."""
    item = MediaItem(member, shape, short_digest(payload), len(payload), payload=payload)
    if isinstance(origin, TarMember):
        return replace(item, member=origin.suffix, offset=origin.offset, in_source=True)
    return item
