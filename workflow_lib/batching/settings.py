"""The `batching` block."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from workflow_lib.core.settings import FrozenModel, Settings, raise_validation_errors

BatchingStrategy = Literal["packed", "padded", "bucketed"]
DEFAULT_GLOBAL_BATCH_SIZE = 32


class GlobalBatchSpec(FrozenModel):
    """The part of the settings that decides which samples share a step."""

    size: int = DEFAULT_GLOBAL_BATCH_SIZE
    tokens: int | None = None
    """In place of `size`."""
    drop_last: bool = False
    lanes: int = 1
    bucketed: bool = False


class BatchingSettings(Settings):
    strategy: BatchingStrategy = "packed"
    """`packed` has no padding, and is `padded` where the model cannot pack. `bucketed` gives a step similar lengths."""
    global_batch_size: PositiveInt = DEFAULT_GLOBAL_BATCH_SIZE
    """Samples in an optimizer step, over all ranks."""
    global_batch_tokens: PositiveInt | None = None
    """In place of that: a step takes samples for as long as their tokens, without padding, fit in this."""
    drop_last: bool = False
    """Leaves out each epoch's last step where it is short."""
    cutoff_len: int = Field(default=512, ge=8)
    """The most tokens in a sample. Longer text is split into windows, or where it cannot be, cut and counted."""
    micro_batch_size: PositiveInt | None = None
    """The most samples in one forward pass on one rank."""
    micro_batch_tokens: PositiveInt = 16_384
    """The most tokens, padding included, in one forward pass on one rank. Lower it to save memory."""
    lanes: PositiveInt = 1
    """Fixed shares of the data. `partition_by: local` works on up to this many nodes."""
    workers: NonNegativeInt = 1
    """Processes per rank that prepare steps ahead. With 0, the rank does it itself."""

    @model_validator(mode="after")
    def _check_global_batch(self) -> Self:
        if self.global_batch_tokens and self.global_batch_size != DEFAULT_GLOBAL_BATCH_SIZE:
            raise_validation_errors(
                {("global_batch_tokens",): "give `global_batch_size` or `global_batch_tokens`, not both."}
            )
        if self.global_batch_tokens and self.global_batch_tokens < self.cutoff_len:
            raise_validation_errors(
                {("global_batch_tokens",): f"is less than one sample may have (`cutoff_len: {self.cutoff_len}`)."}
            )
        return self

    @property
    def packed(self) -> bool:
        return self.strategy == "packed"

    @property
    def global_batch_spec(self) -> GlobalBatchSpec:
        return GlobalBatchSpec(
            size=self.global_batch_size,
            tokens=self.global_batch_tokens,
            drop_last=self.drop_last,
            lanes=self.lanes,
            bucketed=self.strategy == "bucketed",
        )
