"""Trains a decoder with media towers on a conversation's replies, and predicts by generating the last reply.

A tower is the module that turns images, time series or graphs into token embeddings. A sample's loss sums are its
summed loss, its number of target tokens, and how many of those were predicted rightly.
"""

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
from workflow_lib.tasks.language.chat_learner import ChatLearner
from workflow_lib.tasks.language.model import CausalLanguageModel
from workflow_lib.tasks.language.reply_spans import REPLY_SPANS
from workflow_lib.tasks.learner import InferenceContext, TaskModel
from workflow_lib.tasks.media.learner import MediaLearner
from workflow_lib.tasks.multimodal import MultimodalSettings

_SCHEMA_BY_FIELD = {"image": ImageSchema, "series": SeriesSchema, "smiles": GraphSchema, "nodes": GraphSchema}


class MultimodalLanguageModel(CausalLanguageModel):
    """A causal language model whose input embeddings include the towers' outputs.

    `net` is the wrapped transformers model, which also holds the towers.
    """

    def prepare_inputs(self, batch: Batch) -> dict[str, Any]:
        """Returns the model's inputs, with the embedded media in place of the placeholder tokens."""
        return build_multimodal_inputs(self.net, batch)


class MultimodalLearner(MediaLearner, ChatLearner):
    """The learner of the `multimodal` task. `head` is no layer, but the run's record of which towers to build."""

    def __init__(self, settings: MultimodalSettings, head: Head) -> None:
        super().__init__(settings, head)
        self._max_answer_len = settings.max_answer_len

    def wrap_model(self, net: PreTrainedModel) -> TaskModel:
        """Wraps the model and its towers with the language-modelling loss."""
        return MultimodalLanguageModel(net)

    def collate(self, samples: Sequence[Sample], rows: SequenceCollator) -> Batch:
        """Builds a micro-batch of the conversations, with their media as the towers' inputs."""
        _, starts = rows.collate([sample.fields[INPUT_IDS] for sample in samples])
        return super().collate(samples, rows) | self.collate_media(samples, starts)

    def predict(self, model: TaskModel, samples: Sequence[Sample], batch: Batch, tokenizer: Tokenizer) -> list[Any]:
        """Returns, per sample, the loss sums and a dict with the generated last reply as `prediction`.

        The dict's `reply` says which of the sample's trained replies that is, counting from 1. The dict is empty
        for plain documents, and if `max_answer_len` is 0.
        """
        sums = super().predict(model, samples, batch, tokenizer)
        if not self._max_answer_len or samples[0].cache.holds == PlainText.kind:
            return [(row, {}) for row in sums]
        answers = tokenizer.decode_batch(self._generate(model.net, samples, batch))
        replies = [len(sample.fields[REPLY_SPANS]) // 2 for sample in samples]
        results = zip(sums, answers, replies, strict=True)
        return [(row, {"prediction": answer.strip(), "reply": reply}) for row, answer, reply in results]

    def prediction(self, record: Record, results: list[Any]) -> dict[str, Any]:
        """Returns a record's line of the predictions file: the generated last reply, if any, and the loss sums."""
        answer: dict[str, Any] = results[-1][1] if results else {}
        if answer:
            answer = answer | {"reply": sum(generated["reply"] for _, generated in results)}
        return answer | super().prediction(record, [sums for sums, _ in results])

    def answer_records(self, model: InferenceContext, contents: Sequence[RecordContent]) -> Iterator[dict[str, Any]]:
        """Raises, since a record of a file has its answer where the model's would go."""
        raise ShardlineError("This model takes an image's path or a JSON record on each line, and no other format.")

    def answer(self, model: InferenceContext, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Yields the generated reply to each text as `output`.

        It also replaces this learner's `max_answer_len` by `model.max_new_tokens`, for all later predictions.
        """
        self._max_answer_len = model.max_new_tokens  # `predict_contents` calls this learner's `predict`
        for text, results in zip(texts, model.predict_contents(list(map(_parse_prompt, texts))), strict=True):
            if not results:
                raise ShardlineError(f"{text[:60]} and its media leave no room for an answer. Shorten the text.")
            yield {"output": results[0][1]["prediction"]}

    def _generate(self, net: Any, samples: Sequence[Sample], batch: Batch) -> list[list[int]]:
        """Generates each sample's last reply. The padded rows are shifted right, so that all prompts end together."""
        embeddings = build_multimodal_inputs(net, batch)["inputs_embeds"]
        ends = np.array([int(sample.fields[REPLY_SPANS][-2]) for sample in samples])
        columns = torch.as_tensor(np.arange(ends.max()) - (ends.max() - ends)[:, None], device=embeddings.device)
        budget = (getattr(net.config.get_text_config(), "max_position_embeddings", None) or 10**9) - int(ends.max())
        generated = net.generate(
            inputs_embeds=torch.take_along_dim(embeddings, columns.clamp(min=0)[..., None], dim=1),
            attention_mask=(columns >= 0).long(),
            max_new_tokens=min(self._max_answer_len, budget),
            **self.decoding,
        )
        return list(generated.tolist())


def _parse_prompt(text: str) -> RecordContent:
    """Reads a text as an image's path, as a JSON record that lacks its answer, or else as a user's message."""
    try:
        row = parse_json(text)
    except ValueError:
        row = {"image": text} if Path(text).suffix.lower()[1:] in IMAGE_SUFFIXES else None
    placeholder = Message("assistant", "?", weight=1.0)
    if not isinstance(row, dict):
        return Conversation([Message("user", text), placeholder])
    if isinstance(turns := row.get("messages"), list):
        context = [turn | {"loss_weight": 0} if isinstance(turn, dict) else turn for turn in turns]
        row["messages"] = [*context, {"role": "assistant", "content": placeholder.text}]
    settings = FORMATS.parse({"format": "time_series", "splits": {"given": "-"}, "fields": {"caption": "unanswered"}})
    row["unanswered"] = placeholder.text
    fields = FieldFinder([row], settings.fields)
    try:
        if not (schema_class := next((cls for name, cls in _SCHEMA_BY_FIELD.items() if fields.find(name)), None)):
            raise RowError(f"has none of the fields {', '.join(_SCHEMA_BY_FIELD)}. Add one, or give plain text.")
        schema = schema_class(fields, settings, {})  # type: ignore[abstract]
        if isinstance(schema, SeriesSchema):
            schema.time_axis = row.get("time_axis")
        return schema.parse_row(row, "", Findings())
    except RowError as error:
        raise ShardlineError(f"{text[:60]}: {error}") from None
