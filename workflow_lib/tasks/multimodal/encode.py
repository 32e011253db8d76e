"""The media's tokens, and then the conversation, of which only the answers are trained."""

import math
from collections.abc import Iterator, Sequence

from workflow_lib.chat.renderer import RenderedConversation, ReplySpan
from workflow_lib.core.content import PlainText
from workflow_lib.core.conversation import Conversation, Message
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.media import MediaChat, MediaItem
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import INPUT_IDS, NUM_TARGETS_FIELD, Sample, SampleFields
from workflow_lib.shards.chunks import get_media
from workflow_lib.tasks.encoder import EncoderSetup, SamplePreview
from workflow_lib.tasks.language.chat_encoder import ChatEncoder, build_chat_fields
from workflow_lib.tasks.language.reply_spans import token_loss_weights
from workflow_lib.tasks.media import get_modality
from workflow_lib.tasks.media.encode import (
    MEDIA_FIELD_DTYPES,
    build_media_slot_fields,
    format_media_placeholders,
    get_media_slots,
)
from workflow_lib.tasks.multimodal import MultimodalSettings


class MultimodalEncoder(ChatEncoder):
    def __init__(self, setup: EncoderSetup, settings: MultimodalSettings) -> None:
        super().__init__(setup)
        self.dtypes |= MEDIA_FIELD_DTYPES
        self._settings = settings

    def encode(self, records: Sequence[Record]) -> Iterator[list[SampleFields]]:
        for record in records:
            yield list(
                self._encode_document(record) if isinstance(record.content, PlainText) else self._encode_chat(record)
            )

    def preview(self, sample: Sample) -> SamplePreview:
        after = max((start + tokens for start, tokens, _ in get_media_slots(sample)), default=0)
        pieces = self.decode_segments(sample.fields[INPUT_IDS][after:], token_loss_weights(sample)[after:] > 0)
        trained = "\n".join(text for text, is_trained in pieces if is_trained)
        return SamplePreview([(format_media_placeholders(sample, get_modality(sample.cache)), False), *pieces], trained)

    def _encode_document(self, record: Record[PlainText]) -> Iterator[SampleFields]:
        """Windows overlap by a token, so that every token but the first is a target."""
        (tokens,), cutoff = self.tokenize([record.content.text], [record]), self.setup.cutoff_len
        ids = [
            *self.plain_tokenizer.prefix_ids,
            *tokens.ids,
            self.setup.tokenizer_metadata.eos_id or self.setup.tokenizer_metadata.pad_id,
        ]
        for start in range(0, len(ids) - 1, cutoff - 1):
            window = ids[start : start + cutoff]
            yield self._build_sample(
                RenderedConversation(window, [ReplySpan(1, len(window), 1.0)]), build_media_slot_fields(record, 0, [])
            )

    def _encode_chat(self, record: Record[MediaChat | Conversation]) -> Iterator[SampleFields]:
        content = record.content
        conversation = content.conversation if isinstance(content, MediaChat) else content
        if isinstance(content, MediaChat) and conversation.messages[0].role == "assistant":
            conversation = Conversation([Message("user", self._settings.caption_prompt), *conversation.messages])
        ids, trained, is_whole = self.render_record(self.renderer.render, conversation, record)
        tokens = [self._count_media_tokens(medium, record) for medium in get_media(content)]
        start, shift = (
            len(self.plain_tokenizer.prefix_ids)
            * (ids[: len(self.plain_tokenizer.prefix_ids)] == self.plain_tokenizer.prefix_ids),
            sum(tokens),
        )
        whole = RenderedConversation(
            [*ids[:start], *[self.setup.tokenizer_metadata.pad_id] * shift, *ids[start:]],
            [ReplySpan(each.start + shift, each.end + shift, each.weight) for each in trained],
            is_whole,
        )
        if (kept := whole.truncate(self.setup.cutoff_len)).reply_spans:
            self.report_dropped_text([whole], record)
            yield self._build_sample(kept, build_media_slot_fields(record, start, tokens))
        else:
            why = "after the cut at cutoff_len, in which the media count" if trained else "by their weights"
            self.report_issue(f"samples with nothing to train on {why}, left out", record)

    def _build_sample(self, rendered: RenderedConversation, slots: SampleFields) -> SampleFields:
        return {
            **build_chat_fields([rendered]),
            **slots,
            NUM_TARGETS_FIELD: [sum(end - start for start, end, _ in rendered.reply_spans)],
        }

    def _count_media_tokens(self, medium: MediaItem, record: Record) -> int:
        modality, shape = record.content.modality, medium.shape
        if not (tower := getattr(self._settings, modality)):
            block = "{model: ...}" if modality == "image" else "{}"
            raise ShardlineError(
                f"{self.source_location(record)} has the modality `{modality}`, but the model takes only "
                f"{' and '.join(self._settings.modalities)}. Add `{modality}: {block}` to the task, or use other data."
            )
        if modality == "image":
            return int(tower.tokens)
        if modality == "graph" and shape[1] > tower.features:
            raise ShardlineError(
                f"{self.source_location(record)} has {shape[1]} features a node. Raise task.graph.features."
            )
        steps = shape[medium.time_axis]
        natural = shape[0] if modality == "graph" else math.prod(shape) // steps * math.ceil(steps / tower.patch)
        if natural > tower.max_tokens:
            self.report_issue(f"{record.content.display_name} pooled to task.{modality}.max_tokens", record)
        return int(min(natural, tower.max_tokens))
