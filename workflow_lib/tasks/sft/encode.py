"""Encodes each conversation as one sample, or as several where the chat template rewrites earlier turns."""

from collections.abc import Iterator, Sequence

from workflow_lib.core.content import Example
from workflow_lib.core.conversation import Conversation, Message, PreferencePair
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import SampleFields
from workflow_lib.tasks.encoder import EncoderSetup
from workflow_lib.tasks.language.chat_encoder import ChatEncoder
from workflow_lib.tasks.language.prompts import fill_template


class SftEncoder(ChatEncoder):
    """Encodes conversations, the chosen side of preference pairs, and input-target examples filled into `prompt`."""

    def __init__(self, setup: EncoderSetup, prompt: str | None) -> None:
        super().__init__(setup)
        self._prompt = prompt

    def encode(self, records: Sequence[Record]) -> Iterator[list[SampleFields]]:
        """Yields the truncated samples of each record, or none if no reply is left to train on."""
        for record in records:
            content = record.content
            if isinstance(content, Example):
                question = "".join(part.text for part in fill_template(self._prompt, content, self.location(record)))
                reply = Message("assistant", content.targets[0], weight=1.0)
                content = Conversation([Message("user", question), reply])
            with self.locate_errors(record):
                sequences = self.renderer.render(content.chosen if isinstance(content, PreferencePair) else content)
            yield self.truncate_to_samples(sequences, record)
