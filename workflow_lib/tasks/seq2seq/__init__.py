"""Text to text: summaries, answers, choices and replies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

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


@TASKS.register("seq2seq")
class Seq2SeqSettings(LanguageTaskSettings):
    reads = (Example,)
    architecture_suffixes = SEQ2SEQ_LM_SUFFIXES
    metrics = ("loss", "accuracy")
    encoding_keys = ("prompt", "choices", "max_target_len")
    prediction_keys = ("beams",)

    prompt: PromptTemplate | None = None
    """The encoder's text, such as `summarize: {text}`. `{choice:, }` joins a list. By default the one input."""
    choices: str | None = None
    """A field that lists the possible targets. The prediction is then one of them."""
    max_target_len: int = Field(default=128, ge=2)
    """The most tokens that are trained on, or generated, for one record."""
    beams: PositiveInt = 1
    """For predictions. 1 is greedy."""

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        from workflow_lib.tasks.seq2seq.encode import Seq2SeqEncoder

        return Seq2SeqEncoder(setup, self)

    def trained_tokens(self, sample: Sample) -> Sequence[Array]:
        return [] if self.choices else [sample.fields[LABELS]]

    def learner(self, head: Head) -> Learner:
        from workflow_lib.tasks.seq2seq.model import Seq2SeqLearner

        return Seq2SeqLearner(head.details["start_id"], self)

    def scorer(self) -> Scorer:
        from workflow_lib.tasks.seq2seq.score import Seq2SeqScorer

        return Seq2SeqScorer()
