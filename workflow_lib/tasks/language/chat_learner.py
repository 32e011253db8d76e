"""The learner of the chat tasks, which answers a text with a generated reply."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workflow_lib.core.conversation import Conversation, Message
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.limits import parse_json
from workflow_lib.formats.rows.messages import parse_messages, parse_tools
from workflow_lib.formats.rows.schema import RowError
from workflow_lib.tasks.language.chat_encoder import ChatEncoder, WeightedSequence
from workflow_lib.tasks.language.model import LabelledSequence, LanguageLearner, generate_greedy
from workflow_lib.tasks.learner import InferenceContext


def to_labelled_sequence(sequence: WeightedSequence) -> LabelledSequence:
    trained = np.flatnonzero(sequence.weights[1:])
    return LabelledSequence(sequence.ids, trained, sequence.ids[trained + 1], sequence.weights[trained + 1])


class ChatLearner(LanguageLearner):
    def answer(self, model: InferenceContext, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        assert isinstance(model.encoder, ChatEncoder)
        renderer = model.encoder.renderer
        for reply in generate_greedy(model, [renderer.render_prompt(_parse_conversation(text)) for text in texts]):
            answer: dict[str, Any] = {"output": model.encoder.decode(reply)}
            try:
                answer["message"] = renderer.parse_message(reply)
            except ShardlineError as error:
                answer["error"] = str(error)
            yield answer


def _parse_conversation(text: str) -> Conversation:
    """A user's message, unless it is a JSON object with `messages`."""
    try:
        given = parse_json(text)
    except ValueError:
        given = None
    if not isinstance(given, dict) or "messages" not in given:
        return Conversation([Message("user", text)])
    try:
        return Conversation(parse_messages(given["messages"], {}), parse_tools(given.get("tools")))
    except RowError as error:
        raise ShardlineError(f"The conversation {text[:60]} {error}") from None
