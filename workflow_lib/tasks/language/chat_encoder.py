"""Encodes conversations into samples in which only the assistant's replies are in the loss."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from workflow_lib.chat.renderer import RenderedConversation, Renderer
from workflow_lib.chat.templates import ChatTemplateError
from workflow_lib.core.arrays import Array
from workflow_lib.core.conversation import Conversation, PreferencePair
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import INPUT_IDS, NUM_TARGETS_FIELD, TOKEN_TYPE_IDS, Sample, SampleFields
from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder, SamplePreview
from workflow_lib.tasks.language.reply_spans import REPLY_SPANS, REPLY_WEIGHTS, token_loss_weights


def split_conversations(sample: Sample) -> list[tuple[Array, Array]]:
    """Returns the token ids of each conversation in a sample, with each token's loss weight, 0 outside the replies.

    A sample has one conversation, or a preference pair's chosen one and then its rejected one.
    """
    ids, weights = sample.fields[INPUT_IDS], token_loss_weights(sample)
    if (types := sample.fields.get(TOKEN_TYPE_IDS)) is None:
        return [(ids, weights)]
    return [(ids[types == n], weights[types == n]) for n in (1, 2)]


class ChatEncoder(SampleEncoder):
    """The base class of the encoders that render records through the chat template.

    `dtypes` has the dtype in which each field of a sample is stored.
    """

    truncation_reason: ClassVar[str] = "after the cut at cutoff_len"
    """The `...` in the issue `samples with nothing to train on ..., left out`, if truncation removes every reply."""

    def __init__(self, setup: EncoderSetup) -> None:
        super().__init__(setup)
        self.dtypes |= {REPLY_SPANS: "int32", REPLY_WEIGHTS: "float32"}
        self.renderer = Renderer(setup.tokenizer, self.metadata)

    def preview(self, sample: Sample) -> SamplePreview:
        """Decodes the conversation, or both conversations of a preference pair, with the replies marked as trained."""
        segments, *rejected = (self.decode_segments(ids, weights > 0) for ids, weights in split_conversations(sample))
        if rejected:
            segments = [("(chosen)\n", False), *segments, ("(rejected)\n", False), *rejected[0]]
        return SamplePreview(segments, "\n".join(text for text, is_trained in segments if is_trained))

    def render(self, content: Conversation | PreferencePair, record: Record) -> Sequence[RenderedConversation]:
        """Returns the token ids and reply spans of a conversation, or of a pair's chosen and then its rejected one.

        Nothing is truncated. An error of the chat template is raised with the location of `record`.
        """
        try:
            return self.renderer.render_content(content)
        except ChatTemplateError as error:
            redacted = "the chat template refuses this record. The reason is left out, since the dataset is sensitive."
            raise ShardlineError(f"{self.location(record)}: {redacted if self.setup.sensitive else error}") from None

    def truncate_to_sample(self, rendered: RenderedConversation, record: Record) -> Iterator[SampleFields]:
        """Yields the conversation as one sample of at most `cutoff_len` tokens, or nothing if no reply is left.

        A record that is dropped, or that loses text, is passed to `report_issue`.
        """
        truncated = rendered.truncate(self.setup.cutoff_len)
        if truncated.reply_spans:
            self.report_dropped_text([rendered], record)
            yield build_chat_fields([truncated])
        else:
            reason = self.truncation_reason if rendered.reply_spans else "by their weights"
            self.report_issue(f"samples with nothing to train on {reason}, left out", record)

    def report_dropped_text(self, conversations: Sequence[RenderedConversation], record: Record) -> None:
        """Counts an issue for the record if `cutoff_len` cuts off reply tokens, or if the chat template dropped text.

        `conversations` is the record's rendered conversations before truncation.
        """
        if any(rendered.reply_spans[-1].end > self.setup.cutoff_len for rendered in conversations):
            self.report_issue("samples whose replies are cut at cutoff_len", record)
        if not all(rendered.is_complete for rendered in conversations):
            self.report_issue("samples with reasoning or text that the chat template leaves out", record)


def build_chat_fields(conversations: Sequence[RenderedConversation]) -> SampleFields:
    """Concatenates the conversations into the fields of one sample. Every reply token counts as a target."""
    offsets = np.cumsum([0, *(len(rendered.ids) for rendered in conversations)])
    spans = [(at, span) for at, rendered in zip(offsets, conversations, strict=False) for span in rendered.reply_spans]
    return {
        INPUT_IDS: [token for rendered in conversations for token in rendered.ids],
        REPLY_SPANS: [offset + edge for offset, span in spans for edge in (span.start, span.end)],
        REPLY_WEIGHTS: [span.weight for _, span in spans],
        NUM_TARGETS_FIELD: [sum(span.end - span.start for _, span in spans)],
    }
