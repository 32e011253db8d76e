"""Named-entity recognition."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from workflow_lib.tasks.base import TASKS, Encoder, Head, Scorer, TaskSettings

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from workflow_lib.models.settings import TokenizerReceipt
    from workflow_lib.tasks.learner import Learner


@TASKS.register("ner")
class NerSettings(TaskSettings):
    metrics = ("f1", "precision", "recall")
    encoding_keys = ("window_context",)
    prediction_keys = ("constrained",)

    decode_type: Literal["linear"] = "linear"
    """The head. `linear` tags each word on its own."""
    constrained: bool = False
    """Predicts the likeliest well-formed tags of a sentence, in place of each word's likeliest tag."""
    window_context: float = Field(default=0.125, ge=0, le=0.4)
    """For text longer than `cutoff_len`: the share of a window, on each side, that is only context."""

    def encoder(self, tokenizer: Tokenizer, receipt: TokenizerReceipt, labels: list[str], cutoff_len: int) -> Encoder:
        from workflow_lib.tasks.ner.encode import NerEncoder

        return NerEncoder(tokenizer, receipt, labels, cutoff_len, self.window_context)

    def head(self, base_config: dict[str, Any], labels: list[str] | None) -> Head:
        from workflow_lib.tasks.ner.head import choose_head

        return choose_head(base_config, labels)

    def learner(self, head: Head) -> Learner:
        from workflow_lib.tasks.ner.model import NerLearner

        return NerLearner(head, self.constrained)

    def scorer(self) -> Scorer:
        from workflow_lib.tasks.ner.score import NerScorer

        return NerScorer()
