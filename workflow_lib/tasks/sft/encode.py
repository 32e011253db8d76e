"""A conversation is one sample, however many replies it has."""

from collections.abc import Iterator, Sequence

from workflow_lib.core.content import Example
from workflow_lib.core.conversation import Conversation, Message, Preference
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import TARGETS, Fields
from workflow_lib.tasks.encoder import EncoderSetup
from workflow_lib.tasks.language.chat import ChatEncoder, as_fields
from workflow_lib.tasks.language.prompts import fill
from workflow_lib.tasks.sft import SftSettings


class SftEncoder(ChatEncoder):
    def __init__(self, setup: EncoderSetup, settings: SftSettings) -> None:
        super().__init__(setup)
        self._settings = settings

    def encode(self, records: Sequence[Record]) -> Iterator[list[Fields]]:
        for record in records:
            whole = self.rendered(self.renderer.render, self._conversation(record), record)
            if (kept := whole.cut(self.setup.cutoff_len)).trained:
                self.note_losses([whole], record)
                yield [{**as_fields([kept]), TARGETS: [sum(end - start for start, end, _ in kept.trained)]}]
            else:
                why = "after the cut at cutoff_len" if whole.trained else "by their weights"
                self.note(f"samples with nothing to train on {why}, left out", record)
                yield []

    def _conversation(self, record: Record) -> Conversation:
        content = record.content
        if isinstance(content, Example):
            asked = "".join(part.text for part in fill(self._settings.prompt, content, self.place(record)))
            content = Conversation([Message("user", asked), Message("assistant", content.targets[0], weight=1.0)])
        conversation: Conversation = content.chosen if isinstance(content, Preference) else content
        return conversation
