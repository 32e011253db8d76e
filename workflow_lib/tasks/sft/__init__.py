"""Registers the `sft` task: supervised fine-tuning on the assistant's replies in conversations.

`encode` builds the samples, and the learner is in `language.chat_learner`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import NonNegativeInt

from workflow_lib.core.content import Example
from workflow_lib.core.conversation import Conversation, PreferencePair
from workflow_lib.tasks.base import TASKS, Head
from workflow_lib.tasks.language import ChatTaskSettings
from workflow_lib.tasks.language.prompts import PromptTemplate

if TYPE_CHECKING:
    from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder
    from workflow_lib.tasks.learner import Learner


@TASKS.register("sft")
class SftSettings(ChatTaskSettings):
    """The settings of supervised fine-tuning."""

    reads = (Conversation, Example, PreferencePair)
    """The types of record that the task accepts. An `Example` is a question with its answer. Of a preference pair, only
    the chosen conversation is trained on.
    """
    encoding_keys = ("prompt",)
    """The settings that change the tokenized samples. Runs that agree on them can share a token cache."""
    prediction_keys = ("shown_replies",)
    """The settings that affect only predictions, so that changing one does not retrain."""

    shown_replies: NonNegativeInt = 4
    """For how many records of each held-out split the model writes a reply, which the report shows."""
    prompt: PromptTemplate | None = None
    """The user's message for a question-and-answer record, such as `{context} {question}`. By default, the record's
    only input field."""

    @property
    def num_generated_examples(self) -> int:
        """For how many of a held-out split's first records `Learner.generate_examples` is called."""
        return self.shown_replies

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        """Returns the encoder that turns conversations into samples."""
        from workflow_lib.tasks.sft.encode import SftEncoder

        return SftEncoder(setup, self.prompt)

    def learner(self, head: Head) -> Learner:
        """Returns the learner that trains a causal language model on the replies."""
        from workflow_lib.tasks.language.chat_learner import ChatLearner

        return ChatLearner()
