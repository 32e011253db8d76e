"""torch's FSDP2: weights, gradients and optimizer state are sharded over the ranks."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Self

from pydantic import PositiveInt, model_validator

from workflow_lib.core.patterns import Patterns
from workflow_lib.core.settings import refuse
from workflow_lib.training.engines.base import ENGINES, ParallelSettings, return_freed_memory

if TYPE_CHECKING:
    from torch import nn

    from workflow_lib.training.engines.interface import Engine, Setup


@ENGINES.register("fsdp2")
class Fsdp2Settings(ParallelSettings):
    wrap: Patterns | None = None
    """Patterns of the modules that are gathered one at a time. By default, each of the model's layers."""
    shard_size: PositiveInt | None = None
    """Data-parallel ranks that share one copy of the model. Fewer than all is hybrid sharding."""
    reshard_after_forward: bool = True
    """False keeps gathered weights until the backward pass: faster, in more memory."""
    offload: bool = False
    """Keeps weights, gradients and optimizer state in the host's memory."""

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        if self.pipeline_parallel_size > 1:
            why = "torch's pipeline schedules need micro-batches of one shape, and ours vary. Set `engine: deepspeed`."
            refuse({("pipeline_parallel_size",): why})
        if self.shard_size and self.data_ranks % self.shard_size:
            refuse({("shard_size",): f"must divide the number of data-parallel ranks ({self.data_ranks}). Change one."})
        return self

    def on_one_node(self) -> Self:
        smaller = super().on_one_node()
        return smaller.model_copy(update={"shard_size": math.gcd(self.shard_size or 0, smaller.data_ranks)})

    def bytes_per_parameter(self, value: int, on_gpu: bool) -> tuple[float, float, float]:
        share = 0 if self.offload and on_gpu else 1 / (self.shard_size or self.data_ranks)
        return 4 * share + (0 if self.reshard_after_forward else value), 4 * share, 8 * share

    def check_modules(self, net: nn.Module) -> None:
        from workflow_lib.models.modules import sharded_units

        super().check_modules(net)
        sharded_units(net, self.wrap)

    def prepare_node(self, device: str) -> None:
        return_freed_memory()

    def start(self, setup: Setup) -> Engine:
        from workflow_lib.training.engines.fsdp2.engine import Fsdp2Engine

        return Fsdp2Engine(setup, self)
