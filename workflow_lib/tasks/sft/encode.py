"""A conversation is one sample, however many replies it has."""

from collections.abc import Iterator, Sequence

from workflow_lib.core.content import Example
from workflow_lib.core.conversation import Conversation, Message, PreferencePair
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import NUM_TARGETS_FIELD, SampleFields
from workflow_lib.tasks.encoder import EncoderSetup
from workflow_lib.tasks.language.chat_encoder import ChatEncoder, build_chat_fields
from workflow_lib.tasks.language.prompts import fill_template
from workflow_lib.tasks.sft import SftSettings


class SftEncoder(ChatEncoder):
    def __init__(self, setup: EncoderSetup, settings: SftSettings) -> None:
        super().__init__(setup)
        self._settings = settings

    def encode(self, records: Sequence[Record]) -> Iterator[list[SampleFields]]:
        for record in records:
            whole = self.render_record(self.renderer.render, self._to_conversation(record), record)
            if (kept := whole.truncate(self.setup.cutoff_len)).reply_spans:
                self.report_dropped_text([whole], record)
                yield [
                    {
                        **build_chat_fields([kept]),
                        NUM_TARGETS_FIELD: [sum(end - start for start, end, _ in kept.reply_spans)],
                    }
                ]
            else:
                why = "after the cut at cutoff_len" if whole.reply_spans else "by their weights"
                self.report_issue(f"samples with nothing to train on {why}, left out", record)
                yield []

    def _to_conversation(self, record: Record) -> Conversation:
        content = record.content
        if isinstance(content, Example):
            asked = "".join(
                part.text for part in fill_template(self._settings.prompt, content, self.source_location(record))
            )
            content = Conversation([Message("user", asked), Message("assistant", content.targets[0], weight=1.0)])
        conversation: Conversation = content.chosen if isinstance(content, PreferencePair) else content
        return conversation
