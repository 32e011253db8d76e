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
from workflow_lib.core.media import GraphChat, ImageChat, MediaChat, Medium, RobotStep, SeriesChat, short_digest
from workflow_lib.formats.rows import RowSettings
from workflow_lib.formats.rows.messages import read_messages
from workflow_lib.formats.rows.shape import FieldFinder, Row, RowError, Shape, as_text, is_blank, label_name, lowered
from workflow_lib.media import BadMedium
from workflow_lib.media.arrays import as_numbers, decode_array, encode_array
from workflow_lib.media.decoding import shape_of
from workflow_lib.media.graphs import encode_graph, make_graph, molecule_graph
from workflow_lib.media.images import inspect_image
from workflow_lib.shards.members import Member

_PLACEHOLDER = re.compile(r"(<image>|<ts><ts/>|<graph>)\n?")
"""Other tools mark where the media go. Here they always come first."""


class MediaShape(Shape):
    """What the three modalities share: a conversation, a question with its answer, or a caption."""

    content: ClassVar[type[MediaChat]]

    def __init__(self, fields: FieldFinder, settings: RowSettings, class_labels: Mapping[str, list[str]]) -> None:
        self._roles, self.document = settings.roles, fields.find("document")
        self._messages = fields.find("messages")
        self._asked = [name for role in ("prompt", "input") if (name := fields.find(role))]
        roles = ["response", "target", "caption"] if self._asked else ["caption", "response", "target"]
        roles = sorted([*roles, "text", "label"], key=lambda role: not getattr(fields.given, role))
        self._answer = next(filter(None, map(fields.find, roles)), None)
        if not self._answer and not self._messages:
            fields.require("caption")
        self._label_names = settings.tag_names or lowered(class_labels).get(self._answer or "")
        self.media_fields = self._find_media(fields)
        self._text_fields = list(filter(None, [self._messages, *self._asked, self._answer]))
        self._unread = fields.unread(*self.media_fields, *self._text_fields, self.document, "meta")

    def __str__(self) -> str:
        media, text = (", ".join(f"`{name}`" for name in names) for names in (self.media_fields, self._text_fields))
        return f"{self.content.noun} in {media}, text in {text}{self._unread}"

    def read(self, row: Row, place: str, findings: Findings) -> MediaChat:
        row = lowered(row)
        return self.content(self.media(row), Conversation(self._conversation(row, place, findings)))

    def media(self, row: Row) -> list[Medium]:
        if is_blank(value := row.get(name := self.media_fields[0])):
            raise RowError(f"has no {self.content.modality}. Add it, or delete the record.")
        with explained(f"`{name}`"):
            return self._media(value, row)

    @abstractmethod
    def _find_media(self, fields: FieldFinder) -> list[str]: ...

    @abstractmethod
    def _media(self, value: Any, row: Row) -> list[Medium]: ...

    def _conversation(self, row: Row, place: str, findings: Findings) -> list[Message]:
        if not is_blank(listed := row.get(self._messages or "")):
            messages = read_messages(listed, self._roles)
            if not any(message.role == "assistant" for message in messages):
                raise RowError("has no assistant message, and so nothing to learn from. Add one, or delete the record.")
        else:
            asked = "\n\n".join(as_text(row[name], name) for name in self._asked if not is_blank(row.get(name)))
            messages = [Message("user", asked), Message("assistant", self._caption(row, place, findings), weight=1.0)]
        plain = [replace(each, text=_PLACEHOLDER.sub("", each.text).strip()) for each in messages]
        if any(new.role == "assistant" and old.text and not new.text for old, new in zip(messages, plain, strict=True)):
            raise RowError("has an answer that is only a marker such as <image>. Write one, or delete the record.")
        return [each for number, each in enumerate(plain) if number or each.text or each.role != "user"]

    def _caption(self, row: Row, place: str, findings: Findings) -> str:
        answer = row.get(name := self._answer or "caption")
        if isinstance(answer, list) and answer:
            if len(answer) > 1:
                findings.warn("several captions", place, "only the first is used. For all, give each a row.")
            answer = answer[0]
        return label_name(as_text(answer, name), self._label_names)


class ImageShape(MediaShape):
    content = ImageChat
    root = Path()
    """What paths are relative to."""

    def _find_media(self, fields: FieldFinder) -> list[str]:
        return [fields.require("image")]

    def images(self, row: Row) -> list[Any]:
        value = lowered(row).get(self.media_fields[0])
        return [locate_image(each, self.root) for each in (value if isinstance(value, list) else [value])]

    def media_bytes(self, row: Row) -> int:
        return sum(map(image_size, self.images(row)))

    def _media(self, value: Any, row: Row) -> list[Medium]:
        images = self.images(row)
        return [image_medium(image, str(number) * (len(images) > 1)) for number, image in enumerate(images)]


class SeriesShape(MediaShape):
    content = SeriesChat
    time_axis: int | None = None

    def _find_media(self, fields: FieldFinder) -> list[str]:
        return [fields.require("series")]

    def media_bytes(self, row: Row) -> int:
        rows = value if isinstance(value := lowered(row).get(self.media_fields[0]), list) else [value]
        return sum(len(each) if isinstance(each, list | str) else 1 for each in rows) * 4

    def _media(self, value: Any, row: Row) -> list[Medium]:
        payload = value.read() if isinstance(value, Member) else encode_array(as_numbers(value, most_axes=2))
        shape = shape_of("series", payload)
        if self.time_axis is None and shape[0] > shape[-1]:
            raise RowError(
                f"has a series of {shape[0]} lists of {shape[1]}, and each list is read as a channel. "
                "If each is a time step, set `time_axis: 0`; if not, `time_axis: 1`."
            )
        return [replace(_medium("ts.npy", shape, payload, value), time_axis=0 if self.time_axis == 0 else -1)]


class GraphShape(MediaShape):
    content = GraphChat

    def _find_media(self, fields: FieldFinder) -> list[str]:
        if fields.find("nodes") and not fields.given.smiles:
            return [fields.require("nodes"), fields.require("edges")]
        return ["graph"] if "graph" in fields.keys and not fields.given.smiles else [fields.require("smiles")]

    def _media(self, value: Any, row: Row) -> list[Medium]:
        name, *edges = self.media_fields
        if isinstance(value, Member):
            payload = value.read()
        elif edges:
            payload = encode_graph(make_graph(value, row.get(edges[0]), as_pairs=edges[0] != "edge_index"))
        elif isinstance(value, dict):
            index = value.get("edge_index")
            payload = encode_graph(
                make_graph(value.get("nodes", value.get("x")), value.get("edges", index), as_pairs=index is None)
            )
        else:
            payload = encode_graph(molecule_graph(as_text(value, name)))
        return [_medium("graph.npz", shape_of("graph", payload), payload, value)]


class StepShape(Shape):
    """Of rows that a reader has made: `cameras` by name, `instruction`, `pose`, `action`, `episode` and `step`."""

    def __init__(self, rows: Sequence[Row], root: Path) -> None:
        self._cameras, self._root = sorted({name for row in rows for name in row["cameras"]}), root

    def __str__(self) -> str:
        return f"{RobotStep.noun}, with the cameras {', '.join(self._cameras)}"

    def media_bytes(self, row: Row) -> int:
        return sum(image_size(locate_image(image, self._root)) for image in row["cameras"].values())

    def read(self, row: Row, place: str, findings: Findings) -> RobotStep:
        media, vectors = [], []
        for name in self._cameras or ["any"]:
            if is_blank(image := row["cameras"].get(name)):
                raise RowError(f"has no image from the camera `{name}`. Add it, or delete the episode.")
            with explained(f"`{name}`"):
                media.append(image_medium(locate_image(image, self._root), name))
        for name in ("pose", "action"):
            if is_blank(value := row.get(name)):
                raise RowError(f"has no {name}. Add it, or delete the episode.")
            with explained(f"`{name}`"):
                vector = decode_array(value.read()) if isinstance(value, Member) else value
                vectors.append(as_numbers(vector, most_axes=1).tolist())
        instruction = as_text(row.get("instruction"), "instruction").strip()
        return RobotStep(media, instruction, vectors[0], vectors[1], row["episode"], row["step"], row.get("steps"))


def locate_image(value: Any, root: Path) -> Any:
    """Bytes, a file or a tar's member, from what a row has. `datasets` gives a dict of bytes and path."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str) and "://" not in value:
        return root / Path(value.strip().replace("\\", "/"))
    return value


def image_size(image: Any) -> int:
    if isinstance(image, Path):
        return image.stat().st_size if os.path.isfile(image) else 0  # which also takes a name that is too long
    return len(image) if isinstance(image, bytes) else 0


def image_medium(image: Any, name: str) -> Medium:
    if isinstance(image, Path):
        if not os.path.isfile(image):
            raise RowError(
                f"names the image {str(image)[:300]}, which does not exist. Correct the path, or `image_root`."
            )
        if image.stat().st_size > limits.MEDIUM_BYTES:
            raise BadMedium(f"has more than {limits.MEDIUM_BYTES:,} bytes")
        payload = image.read_bytes()
    elif isinstance(image, Member | bytes):
        payload = image if isinstance(image, bytes) else image.read()
    else:
        raise BadMedium(f"is {str(image)[:60]!r}, not an image or the path of one on this machine")
    suffix, shape = inspect_image(payload)
    return _medium(f"{name}.{suffix}".lstrip("."), shape, payload, image)


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except BadMedium as error:
        raise RowError(f"its {name} {error}. Mend it, or delete the record.") from None


def _medium(member: str, shape: list[int], payload: bytes, origin: Any) -> Medium:
    medium = Medium(member, shape, short_digest(payload), len(payload), payload=payload)
    if isinstance(origin, Member):
        return replace(medium, member=origin.suffix, offset=origin.offset, in_source=True)
    return medium
