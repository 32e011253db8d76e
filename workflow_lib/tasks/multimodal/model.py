"""A decoder with towers. It is trained on the answers, and predicts by generating the last one."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import PreTrainedModel

from workflow_lib.batching.generator import Batch
from workflow_lib.core.content import PlainText, RecordContent
from workflow_lib.core.conversation import Conversation, Message
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.findings import Findings
from workflow_lib.core.limits import parse_json
from workflow_lib.core.records import Record
from workflow_lib.formats.base import FORMATS
from workflow_lib.formats.rows.media import GraphSchema, ImageSchema, SeriesSchema
from workflow_lib.formats.rows.schema import FieldFinder, RowError
from workflow_lib.media.images import IMAGE_SUFFIXES
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.towers.modules import build_multimodal_inputs
from workflow_lib.shards.cache import INPUT_IDS, Sample
from workflow_lib.tasks.base import Head
from workflow_lib.tasks.language.chat_encoder import split_conversations
from workflow_lib.tasks.language.chat_learner import to_labelled_sequence
from workflow_lib.tasks.language.model import CausalLanguageModel, LanguageLearner, collate_labelled_sequences
from workflow_lib.tasks.language.reply_spans import REPLY_SPANS
from workflow_lib.tasks.learner import InferenceContext, TaskModel
from workflow_lib.tasks.media.learner import MediaLearner
from workflow_lib.tasks.multimodal import MultimodalSettings

_SCHEMA_BY_FIELD = {"image": ImageSchema, "series": SeriesSchema, "smiles": GraphSchema, "nodes": GraphSchema}


class MultimodalLanguageModel(CausalLanguageModel):
    def prepare_inputs(self, batch: Batch) -> dict[str, Any]:
        return build_multimodal_inputs(self.net, batch)


class MultimodalLearner(MediaLearner, LanguageLearner):
    def __init__(self, settings: MultimodalSettings, head: Head) -> None:
        super().__init__(settings, head)
        self._max_answer_len = settings.max_answer_len

    def wrap_model(self, net: PreTrainedModel) -> TaskModel:
        return MultimodalLanguageModel(net)

    def collate(self, samples: Sequence[Sample], rows: SequenceCollator) -> Batch:
        _, starts = rows.collate([sample.fields[INPUT_IDS] for sample in samples])
        lessons = [list(map(to_labelled_sequence, split_conversations(sample))) for sample in samples]
        return collate_labelled_sequences(lessons, rows) | self.collate_media(samples, starts)

    def predict(self, model: TaskModel, samples: Sequence[Sample], batch: Batch, tokenizer: Tokenizer) -> list[Any]:
        """Each sample's sums, and for a conversation the number and text of its last reply."""
        sums = super().predict(model, samples, batch, tokenizer)
        if not self._max_answer_len or samples[0].cache.holds == PlainText.kind:
            return [(own, {}) for own in sums]
        answers = tokenizer.decode_batch(self._generate(model.net, samples, batch))
        return [
            (own, {"prediction": answer.strip(), "reply": len(sample.fields[REPLY_SPANS]) // 2})
            for own, answer, sample in zip(sums, answers, samples, strict=True)
        ]

    def prediction(self, record: Record, results: list[Any]) -> dict[str, Any]:
        answer: dict[str, Any] = results[0][1] if results else {}
        return answer | super().prediction(record, [sums for sums, _ in results])

    def answer(self, model: InferenceContext, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        self._max_answer_len = model.max_new_tokens
        for text, results in zip(texts, model.predict_contents(list(map(_parse_prompt, texts))), strict=True):
            if not results:
                raise ShardlineError(f"{text[:60]} and its media leave no room for an answer. Shorten it.")
            yield {"output": results[0][1]["prediction"]}

    def _generate(self, net: Any, samples: Sequence[Sample], batch: Batch) -> list[list[int]]:
        """From the padded rows, each moved right so that its prompt ends where the others' do."""
        embeddings = build_multimodal_inputs(net, batch)["inputs_embeds"]
        ends = np.array([int(sample.fields[REPLY_SPANS][-2]) for sample in samples])
        columns = torch.as_tensor(np.arange(ends.max()) - (ends.max() - ends)[:, None], device=embeddings.device)
        room = (getattr(net.config, "max_position_embeddings", None) or 10**9) - int(ends.max())
        generated = net.generate(
            inputs_embeds=torch.take_along_dim(embeddings, columns.clamp(min=0)[..., None], dim=1),
            attention_mask=(columns >= 0).long(),
            max_new_tokens=min(self._max_answer_len, room),
            do_sample=False,
        )
        return list(generated.tolist())


def _parse_prompt(text: str) -> RecordContent:
    """An image's path, a JSON object with a record's fields but for its answer, or else a user's message."""
    try:
        row = parse_json(text)
    except ValueError:
        row = {"image": text} if Path(text).suffix.lower()[1:] in IMAGE_SUFFIXES else None
    placeholder = Message("assistant", "?", weight=1.0)
    if not isinstance(row, dict):
        return Conversation([Message("user", text), placeholder])
    if isinstance(turns := row.get("messages"), list):
        row["messages"] = [*turns, {"role": "assistant", "content": placeholder.text}]
    settings = FORMATS.parse({"format": "time_series", "splits": {"given": "-"}, "fields": {"caption": "unanswered"}})
    fields = FieldFinder([row := row | {"unanswered": placeholder.text}], settings.fields)
    try:
        if not (kind := next((kind for role, kind in _SCHEMA_BY_FIELD.items() if fields.find(role)), None)):
            raise RowError(f"has none of the fields {', '.join(_SCHEMA_BY_FIELD)}. Add one, or give plain text.")
        shape = kind(fields, settings, {})  # type: ignore[abstract]
        if isinstance(shape, SeriesSchema):
            shape.time_axis = row.get("time_axis")
        return shape.parse_row(row, "", Findings())
    except RowError as error:
        raise ShardlineError(f"{text[:60]}: {error}") from None
