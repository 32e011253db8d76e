"""Encodes conversations about media: placeholder tokens for the media, and then the conversation's tokens."""

import math
from collections.abc import Iterator, Sequence

from workflow_lib.chat.renderer import RenderedSequence, ReplySpan
from workflow_lib.core.content import PlainText
from workflow_lib.core.conversation import Conversation, Message
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.media import MediaChat, MediaItem
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import INPUT_IDS, Sample, SampleFields
from workflow_lib.shards.chunks import get_media
from workflow_lib.tasks.encoder import EncoderSetup, SamplePreview
from workflow_lib.tasks.language.chat_encoder import ChatEncoder, build_chat_fields
from workflow_lib.tasks.language.reply_spans import token_loss_weights
from workflow_lib.tasks.media import get_modality
from workflow_lib.tasks.media.encode import MEDIA_FIELD_DTYPES, build_media_fields, describe_media, find_media_end
from workflow_lib.tasks.multimodal import MultimodalSettings


class MultimodalEncoder(ChatEncoder):
    """Encodes conversations with or without media, of which only the replies are trained, and plain documents.

    `dtypes` has the dtype in which each field of a sample is stored. `end_id` is the EOS token, or the padding token if
    the tokenizer has no EOS.
    """

    truncation_reason = "after the cut at cutoff_len, in which the media count"
    """The `...` in the issue `samples with nothing to train on ..., left out`, if truncation removes every reply."""

    def __init__(self, setup: EncoderSetup, settings: MultimodalSettings) -> None:
        super().__init__(setup)
        self.dtypes |= MEDIA_FIELD_DTYPES
        self._settings = settings

    def encode(self, records: Sequence[Record]) -> Iterator[list[SampleFields]]:
        """Yields a list of samples for each record. Each sample of a conversation has all its media.

        A document is split into windows of up to `cutoff_len` tokens, whereas a conversation is truncated.
        """
        for record in records:
            encode = self._encode_document if isinstance(record.content, PlainText) else self._encode_chat
            yield list(encode(record))

    def preview(self, sample: Sample) -> SamplePreview:
        """Decodes the text after a summary of the media, such as `[image, 64 tokens]`."""
        start = find_media_end(sample)
        segments = self.decode_segments(sample.fields[INPUT_IDS][start:], token_loss_weights(sample)[start:] > 0)
        trained_text = "\n".join(text for text, is_trained in segments if is_trained)
        return SamplePreview([(describe_media(sample, get_modality(sample.cache)), False), *segments], trained_text)

    def _encode_document(self, record: Record) -> Iterator[SampleFields]:
        """Yields windows that overlap by one token, so that every token but the document's first is a target."""
        (tokens,), cutoff = self.tokenize([record.content.text], [record]), self.setup.cutoff_len
        ids = [*self.prefix_ids, *tokens.ids, self.end_id]
        for start in range(0, len(ids) - 1, cutoff - 1):
            window = ids[start : start + cutoff]
            rendered = RenderedSequence(window, [ReplySpan(1, len(window), 1.0)])
            yield {**build_chat_fields([rendered]), **build_media_fields(record, 0, [])}

    def _encode_chat(self, record: Record) -> Iterator[SampleFields]:
        """Renders the conversation, and inserts the media's placeholders at its start, after any BOS token."""
        content: MediaChat | Conversation = record.content
        conversation = content.conversation if isinstance(content, MediaChat) else content
        if isinstance(content, MediaChat) and conversation.messages[0].role == "assistant":
            conversation = Conversation([Message("user", self._settings.caption_prompt), *conversation.messages])
        with self.locate_errors(record):
            rendered = self.renderer.render(conversation)
        counts = [self._count_media_tokens(item, record) for item in get_media(content)]
        has_prefix = rendered[0].ids[: len(self.prefix_ids)] == self.prefix_ids
        start, shift, sequences = len(self.prefix_ids) if has_prefix else 0, sum(counts), []
        for ids, spans, is_complete in rendered:
            shifted = [ReplySpan(span.start + shift, span.end + shift, span.weight) for span in spans]
            with_media = ids[:start] + [self.metadata.pad_id] * shift + ids[start:]
            sequences.append(RenderedSequence(with_media, shifted, is_complete))
            if shifted and shifted[-1].start >= self.setup.cutoff_len:
                break  # scoring finds the generated reply's gold by counting the replies, so none may be skipped
        for fields in self.truncate_to_samples(sequences, record):
            yield {**fields, **build_media_fields(record, start, counts)}

    def _count_media_tokens(self, item: MediaItem, record: Record) -> int:
        modality, shape = record.content.modality, item.shape
        if not (tower := getattr(self._settings, modality)):
            block = "{model: ...}" if modality == "image" else "{}"
            raise ShardlineError(
                f"{self.location(record)} has the modality `{modality}`, but the model takes only "
                f"{' and '.join(self._settings.modalities)}. Add `{modality}: {block}` to the task, or use other data."
            )
        if modality == "image":
            return int(tower.tokens)
        if modality == "graph" and shape[1] > tower.features:
            raise ShardlineError(f"{self.location(record)} has {shape[1]} features a node. Raise task.graph.features.")
        steps = shape[item.time_axis]
        unpooled = shape[0] if modality == "graph" else math.prod(shape) // steps * math.ceil(steps / tower.patch)
        if unpooled > tower.max_tokens:
            self.report_issue(f"{record.content.display_name} pooled to task.{modality}.max_tokens", record)
        return int(min(unpooled, tower.max_tokens))
