"""Supervised fine-tuning on conversations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import Example
from workflow_lib.core.conversation import Conversation, PreferencePair
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.base import TASKS, Head
from workflow_lib.tasks.language import LanguageTaskSettings
from workflow_lib.tasks.language.prompts import PromptTemplate
from workflow_lib.tasks.language.reply_spans import reply_token_ids

if TYPE_CHECKING:
    from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder
    from workflow_lib.tasks.learner import Learner


class ChatTaskSettings(LanguageTaskSettings):
    chats = True

    def trained_tokens(self, sample: Sample) -> Sequence[Array]:
        return reply_token_ids(sample)


@TASKS.register("sft")
class SftSettings(ChatTaskSettings):
    reads = (Conversation, Example, PreferencePair)
    metrics = ("loss", "accuracy")
    encoding_keys = ("prompt",)

    prompt: PromptTemplate | None = None
    """For question-and-answer records: the user's message, such as `{context} {question}`. By default the one input."""

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        from workflow_lib.tasks.sft.encode import SftEncoder

        return SftEncoder(setup, self)

    def learner(self, head: Head) -> Learner:
        from workflow_lib.tasks.sft.model import SftLearner

        return SftLearner()
