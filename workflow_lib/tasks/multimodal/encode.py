"""The media's tokens, and then the conversation, of which only the answers are trained."""

import math
from collections.abc import Iterator, Sequence

from workflow_lib.chat.renderer import Rendered, Stretch
from workflow_lib.core.content import PlainText
from workflow_lib.core.conversation import Conversation, Message
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.media import MediaChat, Medium
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import INPUT_IDS, TARGETS, Fields, Sample
from workflow_lib.shards.chunks import media_of
from workflow_lib.tasks.encoder import EncoderSetup, Shown
from workflow_lib.tasks.language.chat import ChatEncoder, as_fields
from workflow_lib.tasks.language.stretches import token_weights
from workflow_lib.tasks.media import modality_of
from workflow_lib.tasks.media.encode import DTYPES, shown_media, slot_fields, slots_of
from workflow_lib.tasks.multimodal import MultimodalSettings


class MultimodalEncoder(ChatEncoder):
    def __init__(self, setup: EncoderSetup, settings: MultimodalSettings) -> None:
        super().__init__(setup)
        self.dtypes |= DTYPES
        self._settings = settings

    def encode(self, records: Sequence[Record]) -> Iterator[list[Fields]]:
        for record in records:
            yield list(self._document(record) if isinstance(record.content, PlainText) else self._chat(record))

    def show(self, sample: Sample) -> Shown:
        after = max((start + tokens for start, tokens, _ in slots_of(sample)), default=0)
        pieces = self.pieces(sample.fields[INPUT_IDS][after:], token_weights(sample)[after:] > 0)
        trained = "\n".join(text for text, is_trained in pieces if is_trained)
        return Shown([(shown_media(sample, modality_of(sample.cache)), False), *pieces], trained)

    def _document(self, record: Record[PlainText]) -> Iterator[Fields]:
        """Windows overlap by a token, so that every token but the first is a target."""
        (tokens,), cutoff = self.tokenize([record.content.text], [record]), self.setup.cutoff_len
        ids = [*self.plain.opening, *tokens.ids, self.setup.receipt.eos_id or self.setup.receipt.pad_id]
        for start in range(0, len(ids) - 1, cutoff - 1):
            window = ids[start : start + cutoff]
            yield self._fields(Rendered(window, [Stretch(1, len(window), 1.0)]), slot_fields(record, 0, []))

    def _chat(self, record: Record[MediaChat | Conversation]) -> Iterator[Fields]:
        content = record.content
        conversation = content.conversation if isinstance(content, MediaChat) else content
        if isinstance(content, MediaChat) and conversation.messages[0].role == "assistant":
            conversation = Conversation([Message("user", self._settings.caption_prompt), *conversation.messages])
        ids, trained, is_whole = self.rendered(self.renderer.render, conversation, record)
        tokens = [self._tokens(medium, record) for medium in media_of(content)]
        start, shift = len(self.plain.opening) * (ids[: len(self.plain.opening)] == self.plain.opening), sum(tokens)
        whole = Rendered(
            [*ids[:start], *[self.setup.receipt.pad_id] * shift, *ids[start:]],
            [Stretch(each.start + shift, each.end + shift, each.weight) for each in trained],
            is_whole,
        )
        if (kept := whole.cut(self.setup.cutoff_len)).trained:
            self.note_losses([whole], record)
            yield self._fields(kept, slot_fields(record, start, tokens))
        else:
            why = "after the cut at cutoff_len, in which the media count" if trained else "by their weights"
            self.note(f"samples with nothing to train on {why}, left out", record)

    def _fields(self, rendered: Rendered, slots: Fields) -> Fields:
        return {**as_fields([rendered]), **slots, TARGETS: [sum(end - start for start, end, _ in rendered.trained)]}

    def _tokens(self, medium: Medium, record: Record) -> int:
        modality, shape = record.content.modality, medium.shape
        if not (tower := getattr(self._settings, modality)):
            block = "{model: ...}" if modality == "image" else "{}"
            raise ShardlineError(
                f"{self.place(record)} has the modality `{modality}`, but the model takes only "
                f"{' and '.join(self._settings.modalities)}. Add `{modality}: {block}` to the task, or use other data."
            )
        if modality == "image":
            return int(tower.tokens)
        if modality == "graph" and shape[1] > tower.features:
            raise ShardlineError(f"{self.place(record)} has {shape[1]} features a node. Raise task.graph.features.")
        steps = shape[medium.time_axis]
        natural = shape[0] if modality == "graph" else math.prod(shape) // steps * math.ceil(steps / tower.patch)
        if natural > tower.max_tokens:
            self.note(f"{record.content.noun} pooled to task.{modality}.max_tokens", record)
        return int(min(natural, tower.max_tokens))
