"""Defines the `training`, `validation`, `checkpoint` and `watchdog` blocks of a run's config."""

import re
from decimal import Decimal
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from workflow_lib.batching.settings import PlanLength
from workflow_lib.core.module_patterns import ModulePatterns
from workflow_lib.core.settings import Settings, raise_validation_errors
from workflow_lib.models.settings import LoraSettings

Ratio = Annotated[float, Field(ge=0, le=1)]
"""A number from 0 to 1, both included."""
AdamBeta = Annotated[float, Field(ge=0, lt=1)]


def _parse_token_count(value: object) -> object:
    if not isinstance(value, str | bool):
        return value
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?(?:E\+?\d\d?)?) ?([KMBT]?)", str(value).upper())):
        raise ValueError("give a number of tokens, such as 2000000000, 2e9 or 2B")
    return float(Decimal(match[1]) * 1000 ** ["", "K", "M", "B", "T"].index(match[2]))


def _check_compile_choice(value: object) -> object:
    if value != "auto" and not isinstance(value, bool):
        raise ValueError("should be auto, true or false")
    return value


TokenCount = Annotated[PositiveInt, BeforeValidator(_parse_token_count)]
"""A number of tokens, which may be written as `2e9` or `2B`."""
CompileChoice = Annotated[Literal["auto"] | bool, BeforeValidator(_check_compile_choice)]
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
"""The schedules of the learning rate, named as in transformers. All but `constant` begin with the warmup."""

DEFAULT_EPOCHS = 3
"""The number of epochs if no setting of `PlanLength` is given."""
DEFAULT_WARMUP_RATIO = 0.1


class TrainingSettings(Settings):
    """Sets the length, optimizer and schedule of a training. Changing any field but `compile` starts a new one."""

    epochs: PositiveInt | None = None
    """The number of passes over the data, with any before `resume_from`. By default 3, if no length is set."""
    max_steps: NonNegativeInt | None = None
    """The total of optimizer steps, with any before `resume_from`, in place of `epochs`. 0 scores the base model."""
    max_tokens: TokenCount | None = None
    """In place of `epochs`: ends with the step that reaches this many tokens, with any before `resume_from`."""
    learning_rate: PositiveFloat = 5e-5
    """The peak learning rate."""
    head_learning_rate: PositiveFloat | None = None
    """The peak learning rate outside the pretrained backbone, on the same schedule. The default is `learning_rate`."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each layer's learning rate, as a fraction of the next layer's. The last layer has `learning_rate`, and the
    embeddings count as a layer before the first."""
    schedule: LrSchedule = "linear"
    """How the learning rate changes after the warmup."""
    warmup_ratio: Ratio = DEFAULT_WARMUP_RATIO
    """The fraction of all steps over which the learning rate rises from zero."""
    warmup_steps: NonNegativeInt | None = None
    """The length of the warmup in steps, in place of `warmup_ratio`."""
    decay_ratio: Annotated[float, Field(gt=0)] = 1.0
    """Where the decay ends, as a fraction of all steps, warmup included."""
    decay_steps: PositiveInt | None = None
    """The step at which the decay ends, in place of `decay_ratio`."""
    min_learning_rate: NonNegativeFloat = 0.0
    """The learning rate at which every decay ends."""
    power: PositiveFloat = 1.0
    """The exponent of the `polynomial` schedule."""
    cycles: PositiveInt = 1
    """The number of cycles of the `cosine_with_restarts` schedule."""
    cooldown_ratio: Annotated[float, Field(gt=0, le=1)] = 0.1
    """For `warmup_stable_decay`: the last fraction of the decay's span, in which the learning rate falls."""
    betas: tuple[AdamBeta, AdamBeta] = (0.9, 0.999)
    """AdamW's two betas."""
    epsilon: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decoupled weight decay. It is not applied to biases and norms."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradients are clipped to this norm. `null` turns clipping off."""
    precision: Literal["auto", Precision] = "auto"
    """The precision to compute in. `auto` is bf16 on a GPU that has it, else fp32. Checkpoints are always fp32."""
    compile: CompileChoice = "auto"
    """Whether each layer goes through torch.compile. `auto` compiles a packed GPU run that is long enough to gain."""
    freeze: ModulePatterns = Field(default_factory=list)
    """Patterns of modules that are not trained."""
    lora: LoraSettings | None = None
    resume_from: str | None = None
    """Another training's `step-N` folder. This run continues from its weights, optimizer state and unseen samples."""
    skip_steps: NonNegativeInt = 0
    """With `resume_from`: how many of that training's next steps to leave out, as after a loss spike."""
    seed: NonNegativeInt = 0
    """Seeds the order of the data, the new head's weights and dropout."""
    replica: NonNegativeInt = 0
    """Change this number to train again with all other settings the same."""

    @model_validator(mode="before")
    @classmethod
    def _fill_default_epochs(cls, block: object) -> object:
        """Writes the default out, so that `epochs: 3` and no `epochs` at all give the same identity."""
        block = {} if block is None else block
        if isinstance(block, dict) and all(block.get(key) is None for key in PlanLength.model_fields):
            return {**block, "epochs": DEFAULT_EPOCHS}
        return block

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if len(given := [key for key in PlanLength.model_fields if getattr(self, key) is not None]) > 1:
            raise_validation_errors({(given[1],): f"give `{given[0]}` or `{given[1]}`, not both."})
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

    def for_plan(self) -> Self:
        """Returns the settings without `compile`, which may differ between the attempts at one training."""
        return self.model_copy(update={"compile": "auto"})

    @property
    def length(self) -> PlanLength:
        """Returns the settings that end the plan."""
        return PlanLength(epochs=self.epochs, max_steps=self.max_steps, max_tokens=self.max_tokens)

    @property
    def has_training_steps(self) -> bool:
        """Returns False under `max_steps: 0`, which only scores the base model."""
        return self.max_steps != 0


class ValidationSettings(Settings):
    """Sets the validation during training. Without this block, held-out data is scored only after training."""

    split: str = "validation"
    """The split to validate on, from each training dataset that has it. `dev`, `valid` or `val` stands in for a missing
    `validation`."""
    every_steps: PositiveInt | None = None
    """Validates at every multiple of this step, or by default after each epoch. The last step is always validated."""
    metric: str | None = None
    """`loss`, or a metric of the task, such as `f1`, `accuracy` or `reward_accuracy`. The default is its main one."""
    patience: PositiveInt | None = None
    """Stops early after this many validations with no new best."""
    final: Literal["last", "best"] = "last"
    """Which step becomes the model."""

    @property
    def affects_final_model(self) -> bool:
        """Returns whether the scores can change which weights are exported."""
        return self.patience is not None or self.final == "best"


class CheckpointSettings(Settings):
    """Sets when checkpoints are saved, and how many are kept."""

    every_steps: PositiveInt | None = None
    """Saves at every multiple of this step."""
    every_epochs: PositiveInt | None = None
    """Saves at the end of every multiple of this epoch."""
    every_minutes: PositiveFloat | None = 30
    """Saves when this many minutes have passed since the last resumable save."""
    keep_last: PositiveInt = 2
    """How many of the newest checkpoints are kept. With 2, training can fall back if the newest is damaged."""
    keep_best: NonNegativeInt = 0
    """How many of the steps with the best validation scores are saved and kept, besides the newest."""
    weights_only: bool = False
    """Leaves the optimizer's state out, except in a save for `every_minutes` or for an interruption."""


class WatchdogSettings(Settings):
    """Sets how long training may make no progress before the job is ended."""

    step_minutes: PositiveFloat = 10
    """A rank that stays in one phase of a step for this long has stalled."""
    io_minutes: PositiveFloat = 60
    """The limit for starting up, for copying one block of data to a node's disk, and for loading or saving weights."""
