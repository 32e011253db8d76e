"""Trains a causal language model on the replies in conversations, and generates replies to new text."""

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array
from workflow_lib.core.content import RecordContent
from workflow_lib.core.conversation import Conversation, Message, PreferencePair
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.limits import parse_json
from workflow_lib.core.records import Record
from workflow_lib.formats.rows.messages import parse_messages, parse_tools
from workflow_lib.formats.rows.schema import RowError
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.shards.cache import INPUT_IDS, Sample
from workflow_lib.tasks.language.chat_encoder import ChatEncoder, split_conversations
from workflow_lib.tasks.language.model import GREEDY, LabelledSequence, LanguageLearner, generate
from workflow_lib.tasks.language.reply_spans import REPLY_SPANS
from workflow_lib.tasks.learner import InferenceContext
from workflow_lib.tasks.predictions import EXAMPLE_KEY


def _label_sequence(ids: Array, weights: Array) -> LabelledSequence:
    """Returns the sequence with a next-token label wherever the next token is in a trained reply."""
    positions = np.flatnonzero(weights[1:])
    return LabelledSequence(ids, positions, ids[positions + 1], weights[positions + 1])


class ChatLearner(LanguageLearner):
    """The learner of `sft`, and the base of the other chat tasks' learners. A reply's loss is scaled by its weight."""

    decoding = GREEDY
    _examples: Mapping[int, dict[str, Any]] = MappingProxyType({})

    def collate(self, samples: Sequence[Sample], rows: SequenceCollator) -> Batch:
        """Builds a micro-batch whose labels are the tokens of the replies. `rows` packs or pads the token ids."""
        conversations = (sequences for sample in samples for sequences in split_conversations(sample))
        return self.collate_labelled([[_label_sequence(*seq) for seq in group] for group in conversations], rows)

    def generate_examples(self, model: InferenceContext, samples: Sequence[Sample]) -> None:
        """Generates each sample's first reply, and keeps it with its prompt and the data's own reply."""
        spans = [(sample.fields[INPUT_IDS].tolist(), *sample.fields[REPLY_SPANS][:2].tolist()) for sample in samples]
        replies, decode = generate(model, [ids[:start] for ids, start, _ in spans], **GREEDY), model.encoder.decode
        self._examples = {
            sample.origin.record: {
                EXAMPLE_KEY: {
                    "prompt": decode(ids[:start]),
                    "reference": decode(ids[start:end]),
                    "reply": decode(reply),
                }
            }
            for sample, (ids, start, end), reply in zip(samples, spans, replies, strict=True)
        }

    def prediction(self, record: Record, results: list[Array]) -> dict[str, Any]:
        """Returns a record's line of the predictions file: its sums, and any reply that was generated for it."""
        return super().prediction(record, results) | self._examples.get(record.index, {})

    def answer(self, model: InferenceContext, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Generates a reply to each text. Yields it raw as `output`, with the parsed `message` or else an `error`."""
        return self._reply(model, list(map(_parse_conversation, texts)))

    def answer_records(self, model: InferenceContext, contents: Sequence[RecordContent]) -> Iterator[dict[str, Any]]:
        """Yields each record's last message before its reply as `text`, and the model's own reply."""
        prompts = list(map(self._extract_prompt, contents))
        replies = zip(prompts, self._reply(model, prompts), strict=True)
        return ({"text": prompt.messages[-1].text, **reply} for prompt, reply in replies)

    def _extract_prompt(self, content: RecordContent) -> Conversation:
        if isinstance(content, PreferencePair):
            return Conversation(content.prompt, content.chosen.tools)
        if isinstance(content, Conversation):
            return _drop_last_reply(content)
        return Conversation([Message("user", self.format_input(content))])

    def _reply(self, model: InferenceContext, conversations: Sequence[Conversation]) -> Iterator[dict[str, Any]]:
        assert isinstance(model.encoder, ChatEncoder)
        renderer = model.encoder.renderer
        prompts = list(map(renderer.render_prompt, conversations))
        for reply in generate(model, prompts, **self.decoding):
            answer: dict[str, Any] = {"output": model.encoder.decode(reply)}
            try:
                answer["message"] = renderer.parse_message(reply)
            except ShardlineError as error:
                answer["error"] = str(error)
            yield answer


def _drop_last_reply(conversation: Conversation) -> Conversation:
    """Returns the conversation without the assistant's message that ends it, if one does and is not the only one."""
    *earlier, last = conversation.messages
    return Conversation(earlier, conversation.tools) if earlier and last.role == "assistant" else conversation


def _parse_conversation(text: str) -> Conversation:
    """Reads a JSON object that has `messages` as a conversation, and any other text as one user message."""
    try:
        row = parse_json(text)
    except ValueError:
        row = None
    if not isinstance(row, dict) or "messages" not in row:
        return Conversation([Message("user", text)])
    try:
        return _drop_last_reply(Conversation(parse_messages(row["messages"], {}), parse_tools(row.get("tools"))))
    except RowError as error:
        raise ShardlineError(f"The conversation {text[:60]} {error}") from None
