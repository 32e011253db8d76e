"""T5's pretraining: spans of a text are replaced by sentinels, and generated back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import LabelledText, PlainText, TokenizedDocument
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.tagged_text import TaggedText
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.shards.cache import INPUT_IDS, Sample
from workflow_lib.tasks.base import TASKS, Head
from workflow_lib.tasks.language import SEQ2SEQ_LM_SUFFIXES, LanguageTaskSettings

if TYPE_CHECKING:
    from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder
    from workflow_lib.tasks.learner import Learner


@TASKS.register("span_corruption")
class SpanCorruptionSettings(LanguageTaskSettings):
    reads = (PlainText, TokenizedDocument, LabelledText, TaggedText)
    architecture_suffixes = SEQ2SEQ_LM_SUFFIXES
    metrics = ("loss", "accuracy")
    encoding_keys = ("noise_share", "mean_span")

    noise_share: float = Field(default=0.15, gt=0, le=0.5)
    """Of a text's tokens."""
    mean_span: float = Field(default=3.0, ge=1)
    """In tokens."""

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        from workflow_lib.tasks.span_corruption.encode import SpanCorruptionEncoder, SpanCorruptor

        return SpanCorruptionEncoder(
            setup, SpanCorruptor(self.noise_share, self.mean_span, **self.tokenizer_details(setup.tokenizer_metadata))
        )

    def trained_tokens(self, sample: Sample) -> Sequence[Array]:
        return [sample.fields[INPUT_IDS]]

    def tokenizer_details(self, tokenizer: TokenizerMetadata) -> dict[str, Any]:
        if not tokenizer.sentinel_ids:
            raise ShardlineError(
                f"{tokenizer.name} has no <extra_id_0>, <extra_id_1>... List them in model.special_tokens."
            )
        return tokenizer.model_dump(include={"sentinel_ids", "eos_id"})

    def learner(self, head: Head) -> Learner:
        from workflow_lib.tasks.span_corruption.encode import SpanCorruptor
        from workflow_lib.tasks.span_corruption.model import SpanCorruptionLearner

        facts = dict(head.details)
        return SpanCorruptionLearner(facts.pop("start_id"), SpanCorruptor(self.noise_share, self.mean_span, **facts))
