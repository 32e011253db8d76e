"""Registers the `seq2seq` task: an encoder-decoder turns text into text, such as summaries, answers or choices.

`encode` fills the prompt template, `model` trains and generates, and `score` computes ROUGE.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field, PositiveInt

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import Example
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.base import TASKS, Head, Scorer
from workflow_lib.tasks.language import SEQ2SEQ_LM_SUFFIXES, LanguageTaskSettings
from workflow_lib.tasks.language.prompts import PromptTemplate

if TYPE_CHECKING:
    from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder
    from workflow_lib.tasks.learner import Learner

LABELS = "labels"
"""The sample field with the token ids that the decoder learns to produce: the record's first target, truncated."""


@TASKS.register("seq2seq")
class Seq2SeqSettings(LanguageTaskSettings):
    """The settings of text-to-text training."""

    reads = (Example,)
    """The types of record that the task accepts. An `Example` has named input fields and one or more target texts."""
    architecture_suffixes = SEQ2SEQ_LM_SUFFIXES
    """The endings of the transformers class names that already have this task's head, which is then kept."""
    encoding_keys = ("prompt", "choices", "max_target_len")
    """The settings that change the tokenized samples. Runs that agree on them can share a token cache."""
    prediction_keys = ("beams",)
    """The settings that affect only predictions, so that changing one does not retrain."""

    prompt: PromptTemplate | None = None
    """The template of the encoder's input, such as `summarize: {text}`. `{choice:, }` joins a list with commas. By
    default, the record's only input field.
    """
    choices: str | None = None
    """The name of a field that lists a record's possible targets. Each prediction is then one of those targets."""
    max_target_len: int = Field(default=128, ge=2)
    """The most target tokens that are trained on, or generated, for one record."""
    beams: PositiveInt = 1
    """The number of beams with which predictions are generated. 1 is greedy decoding."""

    def takes_json(self, row: dict[str, Any]) -> bool:
        """Returns True, since any JSON object is read as the prompt's fields."""
        return True

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        """Returns the object that tokenizes each example into a prompt and a target. It is no part of the network."""
        from workflow_lib.tasks.seq2seq.encode import Seq2SeqEncoder

        return Seq2SeqEncoder(setup, self)

    def trained_tokens(self, sample: Sample) -> Sequence[Array]:
        """Returns a list that holds the target's token ids, for the diagnostics of the data.

        With `choices` the list is empty, although the model is still trained on the target.
        """
        return [] if self.choices else [sample.fields[LABELS]]

    def learner(self, head: Head) -> Learner:
        """Returns the object that builds the model, collates its batches, and predicts by generating.

        `head` is no layer, but a record that is stored with the run. It gives the token that the decoder starts with.
        """
        from workflow_lib.tasks.seq2seq.model import Seq2SeqLearner

        return Seq2SeqLearner(head.details["start_id"], self)

    def scorer(self) -> Scorer:
        """Returns the scorer of ROUGE and exact match."""
        from workflow_lib.tasks.seq2seq.score import Seq2SeqScorer

        return Seq2SeqScorer()
