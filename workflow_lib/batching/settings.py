"""Defines the config's `batching` block."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from workflow_lib.core.settings import FrozenModel, Settings, raise_validation_errors

BatchingStrategy = Literal["packed", "padded", "bucketed"]
"""`packed` joins a micro-batch's samples into one sequence, and `padded` pads them to the longest. `bucketed` also
pads, but first sorts samples of similar length into the same step."""
DEFAULT_GLOBAL_BATCH_SIZE = 32
FALLBACK_MICRO_BATCH_PADDING = 0.2
"""The `micro_batch_padding` of a run that is padded because its model cannot pack."""


class GlobalBatchSpec(FrozenModel):
    """Holds the settings that decide which samples share a step. Changing one makes a different training."""

    size: int = DEFAULT_GLOBAL_BATCH_SIZE
    """The number of samples in a step, over all ranks."""
    tokens: int | None = None
    """The most tokens in a step. If given, it replaces `size`."""
    drop_last: bool = False
    """Whether each epoch's last step is left out if it is not full."""
    lanes: int = 1
    """The number of fixed partitions of the data, which every step draws from evenly and which nodes can hold apart."""
    bucketed: bool = False
    """Whether samples of similar length are put into the same step."""


class PlanLength(FrozenModel):
    """Says where a plan ends. `epochs` counts only if neither of the others is given."""

    epochs: int | None = 1
    max_steps: int | None = None
    max_tokens: int | None = None
    """The plan ends with the step that reaches this many tokens."""

    def is_reached(self, epochs: int, steps: int, tokens: int) -> bool:
        """Returns whether a plan that has come this far is long enough."""
        if self.max_tokens is not None:
            return tokens >= self.max_tokens
        return epochs >= (self.epochs or 0) if self.max_steps is None else steps >= self.max_steps


class BatchingSettings(Settings):
    """The config's `batching` block, which says how samples form optimizer steps and micro-batches."""

    strategy: BatchingStrategy = "packed"
    """`packed` has no padding. A model that cannot pack gets the same steps in padded micro-batches of similar length.
    `bucketed` pads, and gives each step samples of similar length."""
    global_batch_size: PositiveInt = DEFAULT_GLOBAL_BATCH_SIZE
    """The number of samples in an optimizer step, over all ranks."""
    global_batch_tokens: PositiveInt | None = None
    """In place of `global_batch_size`: a step takes as many samples as fit in this many tokens, without padding."""
    drop_last: bool = False
    """Leaves out each epoch's last step if that step is not full."""
    cutoff_len: int = Field(default=512, ge=8)
    """The most tokens in a sample. Longer text is split into windows if possible, and else truncated and counted."""
    micro_batch_size: PositiveInt | None = None
    """The most samples in one forward pass on one rank. By default, only `micro_batch_tokens` limits them."""
    micro_batch_tokens: PositiveInt = 16_384
    """The most tokens, padding included, in one forward pass on one rank. Lower it to save memory."""
    micro_batch_padding: float | None = Field(default=None, ge=0, le=1)
    """The greatest share of a padded micro-batch that may be padding. A lower share gives more and smaller forward
    passes. By default 0.2 for a model that cannot pack, and no limit under `padded` and `bucketed`."""
    lanes: PositiveInt = 1
    """The number of fixed partitions of the data, which every step draws from evenly. `staging.partition_by: local`
    gives each node its own partitions, so it works on up to this many nodes. Changing it changes the data's order."""
    workers: NonNegativeInt = 1
    """The number of processes per rank that load steps ahead. With 0, the rank loads each step itself."""

    @model_validator(mode="after")
    def _check_global_batch(self) -> Self:
        key, tokens = ("global_batch_tokens",), self.global_batch_tokens
        if tokens and self.global_batch_size != DEFAULT_GLOBAL_BATCH_SIZE:
            raise_validation_errors({key: "give `global_batch_size` or `global_batch_tokens`, not both."})
        if tokens and tokens < self.cutoff_len:
            raise_validation_errors({key: f"is less than one sample may have (`cutoff_len: {self.cutoff_len}`)."})
        return self

    @property
    def packed(self) -> bool:
        """Whether the strategy is `packed`."""
        return self.strategy == "packed"

    def without_packing(self) -> Self:
        """Returns the settings for a model that cannot pack: the same steps, in micro-batches of similar length."""
        if not self.packed:
            return self
        padding = FALLBACK_MICRO_BATCH_PADDING if self.micro_batch_padding is None else self.micro_batch_padding
        return self.model_copy(update={"strategy": "padded", "micro_batch_padding": padding})

    @property
    def global_batch_spec(self) -> GlobalBatchSpec:
        """The part of these settings that decides which samples share a step."""
        size, tokens, bucketed = self.global_batch_size, self.global_batch_tokens, self.strategy == "bucketed"
        return GlobalBatchSpec(size=size, tokens=tokens, drop_last=self.drop_last, lanes=self.lanes, bucketed=bucketed)
