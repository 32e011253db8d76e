"""Records with images, a series or a graph. Those are members of their own in a tar, and the record says where."""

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
    return hashlib.sha256(payload).hexdigest()[:16]


@dataclass(frozen=True)
class MediaItem:
    member: str
    """What follows the key in its name, such as `png` or `wrist.jpg`."""
    shape: list[int]
    """An image's height and width, a series' own shape, or a graph's nodes and features."""
    digest: str
    size: int
    offset: int = 0
    in_source: bool = False
    """Whether `offset` is in the raw file, which is someone else's tar, and not in our shard."""
    time_axis: int = -1
    payload: bytes = field(default=b"", compare=False, repr=False)
    """Only on the way from a raw file."""

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "payload"}


@dataclass(frozen=True)
class MediaContent(RecordContent):
    modality: ClassVar[Modality]

    media: list[MediaItem]

    @property
    @abstractmethod
    def text(self) -> str:
        """For people, and for tools that know only WebDataset's usual members."""

    @property
    def num_chars(self) -> int:
        return len(self.text)

    def count_items(self) -> dict[str, int]:
        return {"media": len(self.media)}


@dataclass(frozen=True)
class MediaChat(MediaContent):
    conversation: Conversation
    """A bare caption is the assistant's one message."""

    def to_json(self) -> dict[str, Any]:
        return {"media": [medium.to_json() for medium in self.media], **self.conversation.to_json()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls([MediaItem(**medium) for medium in fields["media"]], Conversation.from_json(fields))

    @property
    def text(self) -> str:
        return "\n".join(message.text for message in self.conversation.messages)

    @property
    def input_key(self) -> str:
        """The media alone, so that all questions about one image share a split."""
        return " ".join(medium.digest for medium in self.media)

    @property
    def dedup_keys(self) -> tuple[str, str]:
        return self.input_key, self.input_key + canonical_json(self.conversation.to_json())

    def find_problems(self) -> Iterator[str]:
        if not self.media:
            yield f"has no {self.modality}"
        if not any(each.role == "assistant" and (each.text or each.calls) for each in self.conversation.messages):
            yield "has no caption or answer"


@dataclass(frozen=True)
class ImageChat(MediaChat):
    kind = "images"
    display_name = "images"
    modality = "image"


@dataclass(frozen=True)
class SeriesChat(MediaChat):
    kind = "series"
    display_name = "time series"
    modality = "series"


@dataclass(frozen=True)
class GraphChat(MediaChat):
    kind = "graph"
    display_name = "graphs"
    modality = "graph"

    @property
    def shape_description(self) -> str:
        return f"nodes of {self.media[0].shape[1]} features"


@dataclass(frozen=True)
class RobotStep(MediaContent):
    """What the cameras and the pose showed at one frame, and the action stored at the next."""

    kind = "robot_step"
    display_name = "robot episodes"
    modality = "image"

    instruction: str
    pose: list[float]
    action: list[float]
    episode: str
    """Made from its content, since two exports both have an episode 0."""
    step: int
    steps: int | None = None
    """In the episode, where that is known."""

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "media": [medium.to_json() for medium in self.media]}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        names = ("instruction", "pose", "action", "episode", "step", "steps")
        return cls([MediaItem(**medium) for medium in fields["media"]], *(fields[name] for name in names))

    @property
    def cameras(self) -> list[str]:
        return [medium.member.rpartition(".")[0] or "image" for medium in self.media]

    @property
    def text(self) -> str:
        return self.instruction

    @property
    def input_key(self) -> str:
        return f"{self.episode} {self.step}"

    @property
    def dedup_keys(self) -> tuple[str, str]:
        return self.input_key, self.input_key

    @property
    def split_group(self) -> str:
        return self.episode

    @property
    def shape_description(self) -> str:
        cameras = " and ".join(self.cameras)
        return f"the cameras {cameras}, a pose of {len(self.pose)} numbers and an action of {len(self.action)}"

    def find_problems(self) -> Iterator[str]:
        for name in ("media", "instruction", "pose", "action"):
            if not getattr(self, name):
                yield f"has no {name}"
