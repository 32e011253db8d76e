"""Next-token prediction on documents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import LabelledText, PlainText, TokenizedDocument
from workflow_lib.core.tagged_text import TaggedText
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.base import TASKS, Head, Scorer
from workflow_lib.tasks.language import LanguageTaskSettings

if TYPE_CHECKING:
    from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder
    from workflow_lib.tasks.learner import Learner


@TASKS.register("causal_lm")
class CausalLmSettings(LanguageTaskSettings):
    reads = (PlainText, TokenizedDocument, LabelledText, TaggedText)
    metrics = ("loss", "accuracy")

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        from workflow_lib.tasks.causal_lm.encode import CausalLmEncoder

        return CausalLmEncoder(setup)

    def trained_tokens(self, sample: Sample) -> Sequence[Array]:
        from workflow_lib.tasks.causal_lm.encode import split_segments

        return [ids for ids, _ in split_segments(sample)]

    def learner(self, head: Head) -> Learner:
        from workflow_lib.tasks.causal_lm.model import CausalLmLearner

        return CausalLmLearner()

    def scorer(self) -> Scorer:
        from workflow_lib.tasks.language.score import LossScorer

        return LossScorer("perplexity", "loss")
