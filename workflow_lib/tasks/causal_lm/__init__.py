"""Next-token prediction on documents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import LabelledText, PlainText, TokenRun
from workflow_lib.core.tagged import TaggedText
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.base import TASKS, Head, Scorer
from workflow_lib.tasks.language import LanguageSettings

if TYPE_CHECKING:
    from workflow_lib.tasks.encoder import Encoder, EncoderSetup
    from workflow_lib.tasks.learner import Learner


@TASKS.register("causal_lm")
class CausalSettings(LanguageSettings):
    reads = (PlainText, TokenRun, LabelledText, TaggedText)
    metrics = ("loss", "accuracy")

    def encoder(self, setup: EncoderSetup) -> Encoder:
        from workflow_lib.tasks.causal_lm.encode import CausalEncoder

        return CausalEncoder(setup)

    def trained_tokens(self, sample: Sample) -> Sequence[Array]:
        from workflow_lib.tasks.causal_lm.encode import segments_of

        return [ids for ids, _ in segments_of(sample)]

    def learner(self, head: Head) -> Learner:
        from workflow_lib.tasks.causal_lm.model import CausalLearner

        return CausalLearner()

    def scorer(self) -> Scorer:
        from workflow_lib.tasks.language.score import LossScorer

        return LossScorer("perplexity", "loss")
