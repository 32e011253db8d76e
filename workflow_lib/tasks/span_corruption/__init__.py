"""T5's pretraining: spans of a text are replaced by sentinels, and generated back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import LabelledText, PlainText, TokenRun
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.tagged import TaggedText
from workflow_lib.models.settings import TokenizerReceipt
from workflow_lib.shards.cache import INPUT_IDS, Sample
from workflow_lib.tasks.base import TASKS, Head
from workflow_lib.tasks.language import ENCODER_DECODERS, LanguageSettings

if TYPE_CHECKING:
    from workflow_lib.tasks.encoder import Encoder, EncoderSetup
    from workflow_lib.tasks.learner import Learner


@TASKS.register("span_corruption")
class SpanCorruptionSettings(LanguageSettings):
    reads = (PlainText, TokenRun, LabelledText, TaggedText)
    architectures = ENCODER_DECODERS
    metrics = ("loss", "accuracy")
    encoding_keys = ("noise_share", "mean_span")

    noise_share: float = Field(default=0.15, gt=0, le=0.5)
    """Of a text's tokens."""
    mean_span: float = Field(default=3.0, ge=1)
    """In tokens."""

    def encoder(self, setup: EncoderSetup) -> Encoder:
        from workflow_lib.tasks.span_corruption.encode import Noise, SpanEncoder

        return SpanEncoder(setup, Noise(self.noise_share, self.mean_span, **self.token_facts(setup.receipt)))

    def trained_tokens(self, sample: Sample) -> Sequence[Array]:
        return [sample.fields[INPUT_IDS]]

    def token_facts(self, tokenizer: TokenizerReceipt) -> dict[str, Any]:
        if not tokenizer.sentinel_ids:
            raise ShardlineError(
                f"{tokenizer.name} has no <extra_id_0>, <extra_id_1>... List them in model.special_tokens."
            )
        return tokenizer.model_dump(include={"sentinel_ids", "eos_id"})

    def learner(self, head: Head) -> Learner:
        from workflow_lib.tasks.span_corruption.encode import Noise
        from workflow_lib.tasks.span_corruption.model import SpanLearner

        facts = dict(head.details)
        return SpanLearner(facts.pop("start_id"), Noise(self.noise_share, self.mean_span, **facts))
