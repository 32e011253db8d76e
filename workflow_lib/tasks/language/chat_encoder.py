"""Encodes conversations into samples in which only the assistant's replies are in the loss."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

import numpy as np

from workflow_lib.chat.renderer import RenderedSequence, Renderer
from workflow_lib.chat.templates import ChatTemplateError
from workflow_lib.core.arrays import Array
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import INPUT_IDS, NUM_TARGETS_FIELD, TOKEN_TYPE_IDS, Sample, SampleFields
from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder, SamplePreview
from workflow_lib.tasks.language.reply_spans import REPLY_SPANS, REPLY_WEIGHTS, token_loss_weights


def build_pair_types(chosen: Sequence[RenderedSequence], rejected: Sequence[RenderedSequence]) -> list[int]:
    """Returns a preference pair's token types: odd for the chosen side, and even for the rejected one.

    The type changes wherever a sequence ends, so a side of several alternates between 1 and 3, or between 2 and 4.
    """
    sides = enumerate((chosen, rejected), start=1)
    return [first + 2 * (n % 2) for first, side in sides for n, sequence in enumerate(side) for _ in sequence.ids]


def split_conversations(sample: Sample) -> list[list[tuple[Array, Array]]]:
    """Returns the sequences of each conversation in a sample: their token ids, and each token's weight in the loss.

    A sample has one conversation, or a preference pair's chosen one and then its rejected one.
    """
    ids, weights = sample.fields[INPUT_IDS], token_loss_weights(sample)
    if (types := sample.fields.get(TOKEN_TYPE_IDS)) is None:
        return [[(ids, weights)]]
    sequences = np.split(np.arange(len(ids)), np.flatnonzero(np.diff(types)) + 1)
    return [[(ids[at], weights[at]) for at in sequences if types[at[0]] % 2 == parity] for parity in (1, 0)]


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
        conversations, segments = split_conversations(sample), list[tuple[str, bool]]()
        for side, sequences in zip(("chosen", "rejected"), conversations, strict=False):
            for ids, weights in sequences:
                segments += [(f"({side})\n", False)] if len(conversations) > 1 else []
                segments += self.decode_segments(ids, weights > 0)
        return SamplePreview(segments, "\n".join(text for text, is_trained in segments if is_trained))

    @contextmanager
    def locate_errors(self, record: Record) -> Iterator[None]:
        """Returns a context in which an error of the chat template is raised with the location of `record`."""
        try:
            yield
        except ChatTemplateError as error:
            redacted = "the chat template refuses this record. The reason is left out, since the dataset is sensitive."
            raise ShardlineError(f"{self.location(record)}: {redacted if self.setup.sensitive else error}") from None

    def truncate_to_samples(self, sequences: Sequence[RenderedSequence], record: Record) -> list[SampleFields]:
        """Returns a sample of at most `cutoff_len` tokens for each of a conversation's sequences that keeps a reply.

        A record that is dropped or split, or that loses text, is passed to `report_issue`.
        """
        truncated = (sequence.truncate(self.setup.cutoff_len) for sequence in sequences)
        kept = [sequence for sequence in truncated if sequence.reply_spans]
        if kept:
            self.report_dropped_text(sequences, kept, record)
        else:
            reason = self.truncation_reason if sequences[0].reply_spans else "by their weights"
            self.report_issue(f"samples with nothing to train on {reason}, left out", record)
        if len(kept) > 1:
            self.report_issue("conversations split into several samples, to give each reply its own prompt", record)
        return [build_chat_fields([sequence]) for sequence in kept]

    def report_dropped_text(
        self, sequences: Sequence[RenderedSequence], kept: Sequence[RenderedSequence], record: Record
    ) -> None:
        """Counts an issue for the record if `cutoff_len` cuts off reply tokens, or if the chat template dropped text.

        `sequences` is the record's sequences before truncation, and `kept` is what truncation left of them.
        """
        if _count_reply_tokens(kept) < _count_reply_tokens(sequences):
            self.report_issue("samples whose replies are cut at cutoff_len", record)
        if not all(sequence.is_complete for sequence in sequences):
            self.report_issue("samples with reasoning, text or tool calls that the chat template leaves out", record)


def build_chat_fields(sequences: Sequence[RenderedSequence]) -> SampleFields:
    """Concatenates the sequences into the fields of one sample. Every reply token counts as a target."""
    offsets = np.cumsum([0, *(len(sequence.ids) for sequence in sequences)])
    spans = [(at, span) for at, sequence in zip(offsets, sequences, strict=False) for span in sequence.reply_spans]
    return {
        INPUT_IDS: [token for sequence in sequences for token in sequence.ids],
        REPLY_SPANS: [offset + edge for offset, span in spans for edge in (span.start, span.end)],
        REPLY_WEIGHTS: [span.weight for _, span in spans],
        NUM_TARGETS_FIELD: [_count_reply_tokens(sequences)],
    }


def _count_reply_tokens(sequences: Sequence[RenderedSequence]) -> int:
    return sum(span.end - span.start for sequence in sequences for span in sequence.reply_spans)
