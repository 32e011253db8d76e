"""Registers `engine: fsdp2`, which shards the weights, gradients and optimizer state over the ranks."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Self

from pydantic import PositiveInt, model_validator

from workflow_lib.core.module_patterns import ModulePatterns
from workflow_lib.core.settings import raise_validation_errors
from workflow_lib.training.engines.base import ENGINES, ParallelSettings, set_malloc_mmap_threshold

if TYPE_CHECKING:
    from torch import nn

    from workflow_lib.training.engines.interface import Engine, EngineSetup


@ENGINES.register("fsdp2")
class Fsdp2Settings(ParallelSettings):
    """Defines the `parallel` block for `engine: fsdp2`, which allows tensor but not pipeline parallelism."""

    wrap: ModulePatterns | None = None
    """Patterns of the modules whose weights are gathered one at a time. The default is each of the model's layers."""
    shard_size: PositiveInt | None = None
    """How many data-parallel ranks share one copy of the model. The default is all; fewer gives hybrid sharding."""
    reshard_after_forward: bool = True
    """`false` keeps the gathered weights until the backward pass, which is faster but takes more memory."""
    offload: bool = False
    """Keeps weights, gradients and optimizer state in the host's memory."""

    @model_validator(mode="after")
    def _check_supported(self) -> Self:
        if self.pipeline_parallel_size > 1:
            why = "torch's pipeline schedules need micro-batches of one shape, but they vary. Set `engine: deepspeed`."
            raise_validation_errors({("pipeline_parallel_size",): why})
        if self.shard_size and self.dp_size % self.shard_size:
            why = f"must divide the number of data-parallel ranks ({self.dp_size}). Change one."
            raise_validation_errors({("shard_size",): why})
        return self

    def for_single_node(self) -> Self:
        """Returns these settings reduced to one node, with a `shard_size` that divides the remaining ranks."""
        smaller = super().for_single_node()
        return smaller.model_copy(update={"shard_size": math.gcd(self.shard_size or 0, smaller.dp_size)})

    def bytes_per_parameter(
        self, dtype_bytes: int, on_gpu: bool, weight_bytes: float = 4
    ) -> tuple[float, float, float]:
        """Returns the bytes on a rank's device for one parameter's weight, gradient and optimizer state."""
        fraction = 0 if self.offload and on_gpu else 1 / (self.shard_size or self.dp_size)
        return weight_bytes * fraction, 4 * fraction, 8 * fraction

    def for_rehearsal(self) -> Self:
        """Returns these settings without offload, since the rehearsal's device is the host."""
        return self.model_copy(update={"offload": False})

    def full_sharding_changes(self) -> dict[str, Any]:
        """Returns the changes that undo hybrid sharding, and free gathered weights after the forward pass."""
        wanted = {"shard_size": None, "reshard_after_forward": True}
        return {key: value for key, value in wanted.items() if getattr(self, key) != value}

    def check_modules(self, net: nn.Module) -> None:
        """Raises if the model's modules cannot be split or wrapped as the settings ask."""
        from workflow_lib.models.modules import select_fsdp_units

        super().check_modules(net)
        select_fsdp_units(net, self.wrap)

    def prepare_node(self, device: str) -> None:
        """Sets the environment so that malloc in this node's ranks returns large freed blocks to the system."""
        set_malloc_mmap_threshold()

    def build_engine(self, setup: EngineSetup) -> Engine:
        """Returns this rank's `Fsdp2Engine`. It is imported here, so that reading a config does not load torch."""
        from workflow_lib.training.engines.fsdp2.engine import Fsdp2Engine

        return Fsdp2Engine(setup, self)
