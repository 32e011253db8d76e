"""Registers the `causal_lm` task: next-token prediction on documents.

`encode` packs documents into samples, and `model` collates those samples.
"""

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
    """The settings of causal language modelling, which has no options."""

    reads = (PlainText, TokenizedDocument, LabelledText, TaggedText)
    """The types of record that the task accepts. Of a labelled or tagged text, only the text is used."""

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        """Returns the encoder that packs documents into samples of `cutoff_len` tokens."""
        from workflow_lib.tasks.causal_lm.encode import CausalLmEncoder

        return CausalLmEncoder(setup)

    def trained_tokens(self, sample: Sample) -> Sequence[Array]:
        """Returns the sample's token ids as one array for each document that lies in it, wholly or in part."""
        from workflow_lib.tasks.causal_lm.encode import split_segments

        return [ids for ids, _ in split_segments(sample)]

    def learner(self, head: Head) -> Learner:
        """Returns the learner that trains next-token prediction."""
        from workflow_lib.tasks.causal_lm.model import CausalLmLearner

        return CausalLmLearner()

    def scorer(self) -> Scorer:
        """Returns the scorer whose primary metric is perplexity."""
        from workflow_lib.tasks.language.score import LossScorer

        return LossScorer("perplexity", "loss")
