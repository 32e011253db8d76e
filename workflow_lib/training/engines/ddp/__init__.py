"""Plain data parallelism: every rank holds the whole model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from workflow_lib.core.settings import refuse
from workflow_lib.training.engines.base import ENGINES, ParallelSettings

if TYPE_CHECKING:
    from workflow_lib.training.engines.interface import Engine, Setup


@ENGINES.register("ddp")
class DdpSettings(ParallelSettings):
    @model_validator(mode="after")
    def _splits_nothing(self) -> Self:
        why = "`ddp` keeps the whole model on every rank. Set `engine` to"
        if self.tensor_parallel_size > 1:
            refuse({("tensor_parallel_size",): f"{why} fsdp2 or deepspeed."})
        if self.pipeline_parallel_size > 1:
            refuse({("pipeline_parallel_size",): f"{why} deepspeed."})
        return self

    @property
    def autocasts(self) -> bool:
        return True

    def start(self, setup: Setup) -> Engine:
        from workflow_lib.training.engines.ddp.engine import DdpEngine

        return DdpEngine(setup)
