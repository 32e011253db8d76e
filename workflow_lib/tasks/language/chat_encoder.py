"""What SFT and DPO share: their samples are conversations, some stretches of which are trained."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from workflow_lib.chat.renderer import RenderedConversation, Renderer
from workflow_lib.chat.templates import ChatTemplateError
from workflow_lib.core.arrays import Array
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import INPUT_IDS, TOKEN_TYPE_IDS, Sample, SampleFields
from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder, SamplePreview
from workflow_lib.tasks.language.reply_spans import REPLY_SPANS, REPLY_WEIGHTS, token_loss_weights

RenderInput = TypeVar("RenderInput")
RenderOutput = TypeVar("RenderOutput")


class WeightedSequence(NamedTuple):
    ids: Array
    weights: Array


def split_conversations(sample: Sample) -> list[WeightedSequence]:
    ids, weights, types = sample.fields[INPUT_IDS], token_loss_weights(sample), sample.fields.get(TOKEN_TYPE_IDS)
    return (
        [WeightedSequence(ids, weights)]
        if types is None
        else [WeightedSequence(ids[types == n], weights[types == n]) for n in (1, 2)]
    )


class ChatEncoder(SampleEncoder):
    def __init__(self, setup: EncoderSetup) -> None:
        super().__init__(setup)
        self.dtypes |= {REPLY_SPANS: "int32", REPLY_WEIGHTS: "float32"}
        self.renderer = Renderer(setup.tokenizer, setup.tokenizer_metadata)

    def preview(self, sample: Sample) -> SamplePreview:
        pieces, *rejected = (self.decode_segments(ids, weights > 0) for ids, weights in split_conversations(sample))
        if rejected:
            pieces = [("(chosen)\n", False), *pieces, ("(rejected)\n", False), *rejected[0]]
        return SamplePreview(pieces, "\n".join(text for text, is_trained in pieces if is_trained))

    def render_record(
        self, render: Callable[[RenderInput], RenderOutput], content: RenderInput, record: Record
    ) -> RenderOutput:
        try:
            return render(content)
        except ChatTemplateError as error:
            hidden = "the chat template refuses it. Its reason is left out, since the dataset is sensitive."
            raise ShardlineError(
                f"{self.source_location(record)}: {hidden if self.setup.sensitive else error}"
            ) from None

    def report_dropped_text(self, conversations: Sequence[RenderedConversation], record: Record) -> None:
        if any(side.reply_spans[-1].end > self.setup.cutoff_len for side in conversations):
            self.report_issue("samples whose replies are cut at cutoff_len", record)
        if not all(side.is_complete for side in conversations):
            self.report_issue("samples with reasoning or text that the chat template leaves out", record)


def build_chat_fields(conversations: Sequence[RenderedConversation]) -> SampleFields:
    shifts = np.cumsum([0, *(len(side.ids) for side in conversations)])
    trained = [(shift, each) for shift, side in zip(shifts, conversations, strict=False) for each in side.reply_spans]
    return {
        INPUT_IDS: [token for side in conversations for token in side.ids],
        REPLY_SPANS: [shift + edge for shift, each in trained for edge in (each.start, each.end)],
        REPLY_WEIGHTS: [each.weight for _, each in trained],
    }
