"""Defines the content types that have images, a time series or a graph.

Each media item is a separate member of a tar file. The record holds only the item's location, shape and digest.
In each content class, `kind` is the type's name in the stored data, and `display_name` is its name in messages.
"""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

from workflow_lib.core.content import RecordContent
from workflow_lib.core.conversation import Conversation
from workflow_lib.core.digests import canonical_json

Modality = Literal["image", "series", "graph"]


def short_digest(payload: bytes) -> str:
    """Returns the first 16 hex digits of the SHA-256 of `payload`."""
    return hashlib.sha256(payload).hexdigest()[:16]


@dataclass(frozen=True)
class MediaItem:
    """Describes one image, time series or graph, and where its bytes lie in a tar file."""

    member: str
    """The part of the tar member's name after the sample's key, such as `png` or `wrist.jpg`."""
    shape: list[int]
    """An image's height and width, a series' array shape, or a graph's numbers of nodes and features."""
    digest: str
    """The `short_digest` of the item's bytes, with which damage and repeated items are found."""
    size: int
    """The length of the item's encoded bytes in the tar file."""
    offset: int = 0
    """The position of the item's first byte in the tar file."""
    in_source: bool = False
    """Whether `offset` points into the user's raw tar file, and not into a tar (shard) that Shardline wrote."""
    time_axis: int = -1
    """For a series, the axis of `shape` that is time: 0, or -1 for the last. Images and graphs ignore it."""
    payload: bytes = field(default=b"", compare=False, repr=False)
    """The item's bytes. They are held only during conversion, between reading the raw file and writing the shard."""

    def to_json(self) -> dict[str, Any]:
        """Returns every field but `payload`."""
        return {name: value for name, value in vars(self).items() if name != "payload"}


@dataclass(frozen=True)
class MediaContent(RecordContent):
    """Defines the base class for content that has media items of one modality."""

    modality: ClassVar[Modality]
    """The kind of media that every item in `media` is."""

    media: list[MediaItem]

    @property
    @abstractmethod
    def text(self) -> str:
        """Returns the record's text, for people and for tools that know only WebDataset's usual members."""

    @property
    def num_chars(self) -> int:
        """Returns the length of `text`. The media do not count."""
        return len(self.text)

    def count_items(self) -> dict[str, int]:
        """Returns the counts that data validation sums over a dataset."""
        return {"media": len(self.media)}


@dataclass(frozen=True)
class MediaChat(MediaContent):
    """Defines the base class for media items together with a conversation about them."""

    conversation: Conversation
    """A plain caption is stored as a conversation of one assistant message."""

    def to_json(self) -> dict[str, Any]:
        """Returns the descriptions of the media, without their bytes, and the conversation's messages and tools."""
        return {"media": [item.to_json() for item in self.media], **self.conversation.to_json()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Rebuilds the content from what `to_json` returned. The media's bytes are not loaded."""
        return cls([MediaItem(**item) for item in fields["media"]], Conversation.from_json(fields))

    @property
    def text(self) -> str:
        """Returns the texts of all messages, joined by line breaks."""
        return "\n".join(message.text for message in self.conversation.messages)

    @property
    def input_key(self) -> str:
        """Returns only the digests of the media, so that all questions about one image go to the same split."""
        return " ".join(item.digest for item in self.media)

    @property
    def dedup_keys(self) -> tuple[str, str]:
        """Returns the key for leaks, of the media alone, and the key for duplicates, of media and conversation."""
        return self.input_key, self.input_key + canonical_json(self.conversation.to_json())

    def find_problems(self) -> Iterator[str]:
        """Yields a problem if there are no media, and one if no assistant message has a text or a tool call."""
        if not self.media:
            yield f"has no {self.modality}"
        if not any(turn.role == "assistant" and (turn.text or turn.calls) for turn in self.conversation.messages):
            yield "has no caption or answer"


@dataclass(frozen=True)
class ImageChat(MediaChat):
    """Holds images with a caption or a conversation."""

    kind = "images"
    display_name = "images"
    modality = "image"


@dataclass(frozen=True)
class SeriesChat(MediaChat):
    """Holds time series with a caption or a conversation."""

    kind = "series"
    display_name = "time series"
    modality = "series"


@dataclass(frozen=True)
class GraphChat(MediaChat):
    """Holds a graph with a caption or a conversation."""

    kind = "graph"
    display_name = "graphs"
    modality = "graph"

    @property
    def shape_description(self) -> str:
        """Describes the number of node features, which all graphs of a dataset must share."""
        return f"nodes of {self.media[0].shape[1]} features"


@dataclass(frozen=True)
class RobotStep(MediaContent):
    """Holds one frame of a robot episode: its camera images and pose, and the action to predict from them."""

    kind = "robot_step"
    display_name = "robot episodes"
    modality = "image"

    instruction: str
    """The episode's task in words."""
    pose: list[float]
    """The robot's state at this frame, which is an input of the model."""
    action: list[float]
    """The action to predict from this frame. Only the `calvin` format takes it from the raw data's next frame."""
    episode: str
    """The episode's id. It is derived from the content, since two exports would both have an episode 0."""
    step: int
    """The frame's position in its episode, from 0."""
    steps: int | None = None
    """The number of steps in the episode, if that is known."""

    def to_json(self) -> dict[str, Any]:
        """Returns every field, with the images as descriptions without their bytes."""
        return {**vars(self), "media": [item.to_json() for item in self.media]}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Rebuilds the step from what `to_json` returned. The images' bytes are not loaded."""
        names = ("instruction", "pose", "action", "episode", "step", "steps")
        return cls([MediaItem(**item) for item in fields["media"]], *(fields[name] for name in names))

    @property
    def cameras(self) -> list[str]:
        """Returns the camera's name for each image, such as `wrist` for `wrist.jpg`."""
        return [item.member.rpartition(".")[0] or "image" for item in self.media]

    @property
    def text(self) -> str:
        """Returns the instruction."""
        return self.instruction

    @property
    def input_key(self) -> str:
        """Returns the episode's id and the step's number, which together identify the frame."""
        return f"{self.episode} {self.step}"

    @property
    def dedup_keys(self) -> tuple[str, str]:
        """Returns the episode and step as both the key for leaks between splits and the key for duplicates."""
        return self.input_key, self.input_key

    @property
    def split_group(self) -> str:
        """Returns the episode, whose steps must all stay in one split."""
        return self.episode

    @property
    def shape_description(self) -> str:
        """Describes the cameras and vector sizes, which all steps of a dataset must share."""
        cameras = " and ".join(self.cameras)
        return f"the cameras {cameras}, a pose of {len(self.pose)} numbers and an action of {len(self.action)}"

    def find_problems(self) -> Iterator[str]:
        """Yields a problem for each of the images, the instruction, the pose and the action that is empty."""
        for name in ("media", "instruction", "pose", "action"):
            if not getattr(self, name):
                yield f"has no {name}"
