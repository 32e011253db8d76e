"""Plain data parallelism: every rank holds the whole model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workflow_lib.training.engines.base import ENGINES, ParallelSettings

if TYPE_CHECKING:
    from workflow_lib.training.engines.interface import Engine, Setup


@ENGINES.register("ddp")
class DdpSettings(ParallelSettings):
    def start(self, setup: Setup) -> Engine:
        from workflow_lib.training.engines.ddp.engine import DdpEngine

        return DdpEngine(setup)
