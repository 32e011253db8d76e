"""Registers the `dpo` task: direct preference optimisation on pairs of a chosen and a rejected reply.

`encode` builds one sample for each pair, `model` has the loss, and `score` has the metrics.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field, PositiveFloat

from workflow_lib.core.conversation import PreferencePair
from workflow_lib.tasks.base import TASKS, Head, Scorer
from workflow_lib.tasks.language import ChatTaskSettings

if TYPE_CHECKING:
    from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder
    from workflow_lib.tasks.learner import Learner


@TASKS.register("dpo")
class DpoSettings(ChatTaskSettings):
    """The settings of direct preference optimisation. The reference model is the model that the run starts from."""

    reads = (PreferencePair,)
    """The types of record that the task accepts. A dataset of any other type is refused."""
    metrics = ("loss", "reward_accuracy")
    """The validation metrics that can select a checkpoint, the default first. The scorer reports more than these.

    `reward_accuracy` is the share of pairs whose chosen reply has the higher reward.
    """
    needs_baseline = True
    """The loss needs each pair's log-probabilities under the starting model, so they are computed beforehand."""

    beta: PositiveFloat = 0.1
    """The strength of the KL penalty. A higher value keeps the model nearer to the model that it started from."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    """The share of pairs that are assumed to be labelled the wrong way round."""

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        """Returns the object that tokenizes each preference pair into one sample."""
        from workflow_lib.tasks.dpo.encode import DpoEncoder

        return DpoEncoder(setup)

    def learner(self, head: Head) -> Learner:
        """Returns the object that builds the model with the DPO loss, and collates its batches. `head` is not used."""
        from workflow_lib.tasks.dpo.model import DpoLearner

        return DpoLearner(self)

    def scorer(self) -> Scorer:
        """Returns the scorer of the DPO loss, the reward accuracy and the reward margin."""
        from workflow_lib.tasks.dpo.score import DpoScorer

        return DpoScorer()
