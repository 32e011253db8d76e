"""The `batching` block."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from workflow_lib.core.settings import Frozen, Settings

Strategy = Literal["packed", "padded", "bucketed"]


class StepRule(Frozen):
    """The part of the settings that decides which samples share a step."""

    size: int
    lanes: int = 1
    bucketed: bool = False


class BatchingSettings(Settings):
    strategy: Strategy = "packed"
    """`packed` has no padding. `bucketed` gives each step similar lengths, for models that cannot pack."""
    global_batch_size: PositiveInt = 32
    """Samples in an optimizer step, over all ranks."""
    cutoff_len: int = Field(default=512, ge=8)
    """The most tokens in a sample. Longer text is split into windows."""
    micro_batch_size: PositiveInt | None = None
    """The most samples in one forward pass on one rank."""
    micro_batch_tokens: PositiveInt = 16_384
    """The most tokens, padding included, in one forward pass on one rank. Lower it to save memory."""
    lanes: PositiveInt = 1
    """Fixed shares of the data. `partition_by: local` works on up to this many nodes."""
    workers: NonNegativeInt = 1
    """Processes per rank that prepare steps ahead. With 0, the rank does it itself."""

    @property
    def packed(self) -> bool:
        return self.strategy == "packed"

    @property
    def step_rule(self) -> StepRule:
        return StepRule(size=self.global_batch_size, lanes=self.lanes, bucketed=self.strategy == "bucketed")
