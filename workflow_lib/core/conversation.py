"""Defines conversations and preference pairs, in one form for all chat formats.

In each content class, `kind` is the type's name in the stored data, and `display_name` is its name in messages.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import takewhile
from typing import Any, Literal, Self

from workflow_lib.core.content import RecordContent
from workflow_lib.core.digests import canonical_json

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Message:
    """Holds one turn of a conversation."""

    role: Role
    text: str = ""
    reasoning: str = ""
    """The thinking that precedes an assistant's reply, if the data has any."""
    calls: list[str] = field(default_factory=list)
    """The tool calls, each as JSON text with `name`, `arguments` and an optional `id`. Text keeps the key order."""
    call_id: str = ""
    """In a tool's result, the id of the call that the result answers."""
    weight: float = 0.0
    """The weight of this message's tokens in the loss. With 0 the message is not trained on."""


@dataclass(frozen=True)
class Conversation(RecordContent):
    """Holds the messages of one chat, and the tools that the assistant may call."""

    kind = "conversation"
    display_name = "conversations"

    messages: list[Message]
    tools: list[str] = field(default_factory=list)
    """The tool definitions, each as JSON text in OpenAI's form."""

    def to_json(self) -> dict[str, Any]:
        """Returns the messages and tools as dicts and lists, without the message fields that are empty or 0."""
        messages = [{key: value for key, value in asdict(message).items() if value} for message in self.messages]
        return {"messages": messages, "tools": self.tools}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Rebuilds the conversation from the `messages` and `tools` that `to_json` returned."""
        return cls([Message(**message) for message in fields["messages"]], fields["tools"])

    @property
    def input_key(self) -> str:
        """Returns the texts of all but the assistant's messages. Leaks are found by this key. Tools do not count."""
        return canonical_json([message.text for message in self.messages if message.role != "assistant"])

    @property
    def comparable_texts(self) -> tuple[str, str]:
        """Returns the user's messages, and all but the system's, which unrelated conversations often share."""
        asked = "\n".join(message.text for message in self.messages if message.role == "user")
        spoken = (message for message in self.messages if message.role != "system")
        return asked, "\n".join(
            text for message in spoken for text in (message.reasoning, message.text, *message.calls)
        )

    @property
    def num_chars(self) -> int:
        """Returns the total length of the messages' texts, reasoning and tool calls, and of the tools' definitions."""
        parts = (part for message in self.messages for part in (message.text, message.reasoning, *message.calls))
        return sum(map(len, parts)) + sum(map(len, self.tools))

    def count_items(self) -> dict[str, int]:
        """Returns the counts that data validation sums over a dataset."""
        return {"messages": len(self.messages)}

    def find_problems(self) -> Iterator[str]:
        """Yields a problem if no message is the assistant's."""
        if not any(message.role == "assistant" for message in self.messages):
            yield "has no assistant message"


@dataclass(frozen=True)
class PreferencePair(RecordContent):
    """Holds a chosen and a rejected conversation, which both begin with the same prompt."""

    kind = "preference"
    display_name = "preference pairs"

    chosen: Conversation
    rejected: Conversation

    def to_json(self) -> dict[str, Any]:
        """Returns both conversations in full, under `chosen` and `rejected`."""
        return {"chosen": self.chosen.to_json(), "rejected": self.rejected.to_json()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Rebuilds the pair from the `chosen` and `rejected` conversations that `to_json` returned."""
        return cls(Conversation.from_json(fields["chosen"]), Conversation.from_json(fields["rejected"]))

    @property
    def prompt(self) -> list[Message]:
        """Returns the leading messages that both conversations share, never including the last message of either."""
        pairs = zip(self.chosen.messages[:-1], self.rejected.messages[:-1], strict=False)
        return [message for message, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]

    @property
    def input_key(self) -> str:
        """Returns the `input_key` of the shared prompt."""
        return Conversation(self.prompt).input_key

    @property
    def comparable_texts(self) -> tuple[str, str]:
        """Returns the user's messages in the shared prompt, and both conversations."""
        both = "\n".join(side.comparable_texts[1] for side in (self.chosen, self.rejected))
        return Conversation(self.prompt).comparable_texts[0], both

    @property
    def num_chars(self) -> int:
        """Returns the characters of the longer conversation, since each side is tokenized separately."""
        return max(self.chosen.num_chars, self.rejected.num_chars)

    def find_problems(self) -> Iterator[str]:
        """Yields a problem unless the two sides share a prompt, and each goes on with an assistant's message."""
        shared, sides = len(self.prompt), (self.chosen, self.rejected)
        if not shared or any(side.messages[shared].role != "assistant" for side in sides):
            yield "has sides that do not share a prompt, and then go on with an assistant's reply"
