"""Registers `engine: ddp`, plain data parallelism, in which every rank holds the whole model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from workflow_lib.core.settings import raise_validation_errors
from workflow_lib.training.engines.base import ENGINES, ParallelSettings

if TYPE_CHECKING:
    from workflow_lib.training.engines.interface import Engine, EngineSetup


@ENGINES.register("ddp")
class DdpSettings(ParallelSettings):
    """Defines the `parallel` block for `engine: ddp`, which allows neither tensor nor pipeline parallelism."""

    @model_validator(mode="after")
    def _reject_model_parallelism(self) -> Self:
        why = "`ddp` keeps the whole model on every rank. Set `engine` to"
        if self.tensor_parallel_size > 1:
            raise_validation_errors({("tensor_parallel_size",): f"{why} fsdp2 or deepspeed."})
        if self.pipeline_parallel_size > 1:
            raise_validation_errors({("pipeline_parallel_size",): f"{why} deepspeed."})
        return self

    @property
    def uses_autocast(self) -> bool:
        """Returns True, since the weights stay in fp32 and any half precision comes from autocast."""
        return True

    def bytes_per_parameter(
        self, dtype_bytes: int, on_gpu: bool, weight_bytes: float = 4
    ) -> tuple[float, float, float]:
        """Returns the bytes for one parameter's weight, gradient and optimizer state. DDP's buckets copy gradients."""
        return weight_bytes, 8 if self.world_size > 1 else 4, 8

    def build_engine(self, setup: EngineSetup) -> Engine:
        """Returns this rank's `DdpEngine`. It is imported here, so that reading a config does not load torch."""
        from workflow_lib.training.engines.ddp.engine import DdpEngine

        return DdpEngine(setup)
