"""Registers the `dpo` task: direct preference optimisation on pairs of a chosen and a rejected reply.

`encode` builds one sample for each pair, `losses` has the formulas, `model` applies them, and `score` has the metrics.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, ValidationInfo, field_validator, model_validator

from workflow_lib.core.conversation import PreferencePair
from workflow_lib.tasks.base import TASKS, Head, Scorer
from workflow_lib.tasks.language import ChatTaskSettings

if TYPE_CHECKING:
    from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder
    from workflow_lib.tasks.learner import Learner

SIMPO_BETA, SIMPO_GAMMA_BETA_RATIO = 2.0, 0.5
"""The starting values that SimPO's authors give. Its rewards are means over tokens, and so need a large `beta`."""


@TASKS.register("dpo")
class DpoSettings(ChatTaskSettings):
    """The settings of direct preference optimisation and its variants. Any reference model is the starting model."""

    reads = (PreferencePair,)
    """The types of record that the task accepts. A dataset of any other type is refused."""
    metrics = ("loss", "reward_accuracy")
    """The validation metrics that can select a checkpoint, the default first. The scorer reports more than these.

    `reward_accuracy` is the share of pairs whose chosen reply has the higher reward.
    """

    loss: Literal["sigmoid", "ipo", "simpo", "orpo"] = "sigmoid"
    """`sigmoid` is DPO's own loss. It and `ipo` compare with the starting model, and `simpo` and `orpo` do not."""
    beta: PositiveFloat = 0.1
    """With `sigmoid` and `ipo`, a higher value keeps the model nearer to the starting model. With `simpo` it scales the
    rewards, and is 2.0 by default. With `orpo` it is the weight of the odds-ratio term."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    """The share of pairs that are assumed to be labelled the wrong way round. Only for `sigmoid` and `simpo`."""
    simpo_gamma: NonNegativeFloat | None = Field(default=None, validate_default=True)
    """The margin by which `simpo` wants the chosen reply's reward to exceed the other's. By default half of `beta`."""

    @model_validator(mode="before")
    @classmethod
    def _default_simpo_beta(cls, block: Any) -> Any:
        # The field's own default must stay 0.1, since a training's identity leaves out the values at their default.
        return {"beta": SIMPO_BETA} | block if isinstance(block, dict) and block.get("loss") == "simpo" else block

    @field_validator("label_smoothing")
    @classmethod
    def _refuse_unused_smoothing(cls, smoothing: float, info: ValidationInfo) -> float:
        if smoothing and (loss := info.data.get("loss")) in ("ipo", "orpo"):
            raise ValueError(f"`loss: {loss}` has no label smoothing. Remove the key, or use `sigmoid` or `simpo`")
        return smoothing

    @field_validator("simpo_gamma")
    @classmethod
    def _resolve_simpo_gamma(cls, gamma: float | None, info: ValidationInfo) -> float | None:
        loss = info.data.get("loss")  # a field that is invalid is missing here, and has its own error
        if gamma is not None and loss not in ("simpo", None):
            raise ValueError(f"`loss: {loss}` has no target margin. Remove the key, or set `loss: simpo`")
        if gamma is None and loss == "simpo":
            return float(SIMPO_GAMMA_BETA_RATIO * info.data.get("beta", SIMPO_BETA))
        return gamma

    @property
    def needs_baseline(self) -> bool:  # type: ignore[override]
        """Whether the loss needs each pair's log-probabilities under the starting model, which are computed first."""
        return self.loss in ("sigmoid", "ipo")

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        """Returns the object that tokenizes each preference pair into one sample."""
        from workflow_lib.tasks.dpo.encode import DpoEncoder

        return DpoEncoder(setup)

    def learner(self, head: Head) -> Learner:
        """Returns the object that builds the model with the loss, and collates its batches. `head` is not used."""
        from workflow_lib.tasks.dpo.model import DpoLearner

        return DpoLearner(self)

    def scorer(self) -> Scorer:
        """Returns the scorer of the loss, the reward accuracy and the reward margin."""
        from workflow_lib.tasks.dpo.score import DpoScorer

        return DpoScorer(self.loss)
