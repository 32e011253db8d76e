"""Direct preference optimisation."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field, PositiveFloat

from workflow_lib.core.conversation import PreferencePair
from workflow_lib.tasks.base import TASKS, Head, Scorer
from workflow_lib.tasks.sft import ChatTaskSettings

if TYPE_CHECKING:
    from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder
    from workflow_lib.tasks.learner import Learner


@TASKS.register("dpo")
class DpoSettings(ChatTaskSettings):
    reads = (PreferencePair,)
    metrics = ("loss", "reward_accuracy")
    needs_baseline = True

    beta: PositiveFloat = 0.1
    """The higher, the nearer the model stays to the one that it started from."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    """The share of pairs that are taken to be the wrong way round."""

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        from workflow_lib.tasks.dpo.encode import DpoEncoder

        return DpoEncoder(setup)

    def learner(self, head: Head) -> Learner:
        from workflow_lib.tasks.dpo.model import DpoLearner

        return DpoLearner(self)

    def scorer(self) -> Scorer:
        from workflow_lib.tasks.dpo.score import DpoScorer

        return DpoScorer()
