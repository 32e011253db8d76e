"""Registers the `span_corruption` task: T5's pretraining, in which the model generates a text's removed spans.

`encode` splits documents into samples and corrupts them, and `model` builds the batches.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pydantic import Field

from workflow_lib.core.content import LabelledText, PlainText, TokenizedDocument
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.tagged_text import TaggedText
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.tasks.base import TASKS, Head
from workflow_lib.tasks.language import SEQ2SEQ_LM_SUFFIXES, LanguageTaskSettings

if TYPE_CHECKING:
    from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder
    from workflow_lib.tasks.learner import Learner


@TASKS.register("span_corruption")
class SpanCorruptionSettings(LanguageTaskSettings):
    """The settings of span corruption."""

    reads = (PlainText, TokenizedDocument, LabelledText, TaggedText)
    """The types of record that the task accepts. Of a labelled or tagged text, only the text is used."""
    architecture_suffixes = SEQ2SEQ_LM_SUFFIXES
    """The endings of the transformers class names that already have this task's head, which is then kept."""
    encoding_keys = ("noise_share", "mean_span")
    """The settings that change the tokenized samples. Runs that agree on them can share a token cache."""

    noise_share: float = Field(default=0.15, gt=0, le=0.5)
    """The share of a text's tokens that are replaced by sentinel tokens. T5 calls this the noise density."""
    mean_span: float = Field(default=3.0, ge=1)
    """The mean length of a replaced span, in tokens."""

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        """Returns the object that tokenizes documents into samples that fit `cutoff_len` after corruption."""
        from workflow_lib.tasks.span_corruption.encode import SpanCorruptionEncoder, SpanCorruptor

        details = self.tokenizer_details(setup.tokenizer_metadata)
        return SpanCorruptionEncoder(setup, SpanCorruptor(self.noise_share, self.mean_span, **details))

    def tokenizer_details(self, tokenizer: TokenizerMetadata) -> dict[str, Any]:
        """Returns the tokenizer's `sentinel_ids` and `eos_id`, to be stored with the run. Raises if it lacks either."""
        if not tokenizer.sentinel_ids:
            raise ShardlineError(f"{tokenizer.name} has no <extra_id_N> tokens. Add some to model.special_tokens.")
        if tokenizer.eos_id is None:
            raise ShardlineError(f"{tokenizer.name} has no token to end a text with. Choose a tokenizer such as T5's.")
        return tokenizer.model_dump(include={"sentinel_ids", "eos_id"})

    def learner(self, head: Head) -> Learner:
        """Returns the learner that corrupts each sample and trains on the removed spans.

        `head` is no layer, but a record that is stored with the run. It gives the token that the decoder starts with,
        and the result of `tokenizer_details`.
        """
        from workflow_lib.tasks.span_corruption.encode import SpanCorruptor
        from workflow_lib.tasks.span_corruption.model import SpanCorruptionLearner

        details = dict(head.details)
        return SpanCorruptionLearner(
            details.pop("start_id"), SpanCorruptor(self.noise_share, self.mean_span, **details)
        )
