"""The `training`, `checkpoint` and `watchdog` blocks."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from workflow_lib.core.module_patterns import ModulePatterns
from workflow_lib.core.settings import Settings, raise_validation_errors
from workflow_lib.models.settings import LoraSettings

Ratio = Annotated[float, Field(ge=0, le=1)]
AdamBeta = Annotated[float, Field(ge=0, lt=1)]
Precision = Literal["fp32", "bf16", "fp16"]
LrSchedule = Literal[
    "constant",
    "constant_with_warmup",
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "inverse_sqrt",
    "warmup_stable_decay",
]

DEFAULT_EPOCHS = 3
DEFAULT_WARMUP_RATIO = 0.1


class TrainingSettings(Settings):
    """Everything here decides the result, and so is part of a run's identity."""

    epochs: PositiveInt | None = None
    """Passes over the data. 3, unless `max_steps` is given."""
    max_steps: NonNegativeInt | None = None
    """Optimizer steps, in place of `epochs`. With 0 the model is scored as it is."""
    learning_rate: PositiveFloat = 5e-5
    """The peak rate."""
    head_learning_rate: PositiveFloat | None = None
    """The peak rate of the parameters outside the pretrained backbone. They follow the same schedule."""
    schedule: LrSchedule = "linear"
    """How the rate moves after the warmup."""
    warmup_ratio: Ratio = DEFAULT_WARMUP_RATIO
    """The share of all steps over which the rate rises."""
    warmup_steps: NonNegativeInt | None = None
    """In place of `warmup_ratio`."""
    decay_ratio: Annotated[float, Field(gt=0)] = 1.0
    """Where the decay ends, as a share of all steps, warmup included."""
    decay_steps: PositiveInt | None = None
    """In place of `decay_ratio`."""
    min_learning_rate: NonNegativeFloat = 0.0
    """The floor that every decay ends on."""
    power: PositiveFloat = 1.0
    """Of the `polynomial` schedule."""
    cycles: PositiveInt = 1
    """Of `cosine_with_restarts`."""
    cooldown_ratio: Annotated[float, Field(gt=0, le=1)] = 0.1
    """For `warmup_stable_decay`: the last share of the decay's span, in which the rate falls."""
    betas: tuple[AdamBeta, AdamBeta] = (0.9, 0.999)
    """AdamW's."""
    epsilon: PositiveFloat = 1e-8
    """AdamW's."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled. Biases and norms are spared."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradients are clipped to this norm. `null` turns it off."""
    precision: Literal["auto", Precision] = "auto"
    """`auto` is bf16 on a GPU that has it, else fp32. Checkpoints are fp32 in any case."""
    freeze: ModulePatterns = Field(default_factory=list)
    """Patterns of modules that are not trained."""
    lora: LoraSettings | None = None
    resume_from: str | None = None
    """Another identity's `step-N` folder, to go on from with its optimizer state and the samples it had not seen."""
    skip_steps: NonNegativeInt = 0
    """With `resume_from`: how many of that run's next steps to leave out, as after a loss spike."""
    seed: NonNegativeInt = 0
    """Decides the order of the data, the new head and dropout."""
    replica: NonNegativeInt = 0
    """Change it to train again with all else the same."""

    @model_validator(mode="before")
    @classmethod
    def _fill_default_epochs(cls, block: object) -> object:
        """Spelled out, so that `epochs: 3` and no `epochs` at all are one identity."""
        block = {} if block is None else block
        if isinstance(block, dict) and block.get("epochs") is None and block.get("max_steps") is None:
            return {**block, "epochs": DEFAULT_EPOCHS}
        return block

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.epochs is not None and self.max_steps is not None:
            raise_validation_errors({("max_steps",): "give `epochs` or `max_steps`, not both."})
        for steps, ratio in (("warmup_steps", "warmup_ratio"), ("decay_steps", "decay_ratio")):
            if getattr(self, steps) is not None and getattr(self, ratio) != type(self).model_fields[ratio].default:
                raise_validation_errors({(steps,): f"give `{steps}` or `{ratio}`, not both."})
        if self.schedule == "constant" and (self.warmup_steps or self.warmup_ratio not in (0, DEFAULT_WARMUP_RATIO)):
            raise_validation_errors({("schedule",): "`constant` has no warmup. Use `constant_with_warmup`."})
        if self.skip_steps and not self.resume_from:
            raise_validation_errors({("skip_steps",): "counts from a checkpoint. Name one with `resume_from`."})
        if self.resume_from and not self.has_training_steps:
            raise_validation_errors({("max_steps",): "is 0, which leaves `resume_from` nothing to train."})
        if self.min_learning_rate > self.learning_rate:
            raise_validation_errors({("min_learning_rate",): "is above `learning_rate`. Lower it."})
        return self

    @property
    def has_training_steps(self) -> bool:
        return self.max_steps != 0


class ValidationSettings(Settings):
    """Without this block, held-out data is scored only after training."""

    split: str = "validation"
    """Of the training datasets that have it."""
    every_steps: PositiveInt | None = None
    """By default, at the end of each epoch. The last step is always validated."""
    metric: str | None = None
    """`loss`, or one of the task's, such as `f1`, `accuracy` or `reward_accuracy`. By default the task's main one."""
    patience: PositiveInt | None = None
    """Stops early after this many validations with no new best."""
    final: Literal["last", "best"] = "last"
    """Which step becomes the model."""

    @property
    def affects_final_model(self) -> bool:
        return self.patience is not None or self.final == "best"


class CheckpointSettings(Settings):
    every_steps: PositiveInt | None = None
    """Saves at every multiple of this step."""
    every_epochs: PositiveInt | None = None
    """Saves at the end of every such epoch."""
    every_minutes: PositiveFloat | None = 30
    """Saves when the last save is this old."""
    keep_last: PositiveInt = 2
    """How many of the newest checkpoints stay. With 2 full ones, a damaged one has one to fall back to."""
    keep_best: NonNegativeInt = 0
    """How many of the best-validated steps are saved and stay, beside those."""
    weights_only: bool = False
    """Leaves the optimizer's state out, except when saving by the clock or for an interruption."""


class WatchdogSettings(Settings):
    step_minutes: PositiveFloat = 10
    """A rank that stays in one phase of a step for this long has stalled."""
    io_minutes: PositiveFloat = 60
    """The same for starting, staging one block, loading and saving."""
