"""The `parallel` block, which each engine extends. Nothing here imports torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import BeforeValidator, PositiveInt, SerializeAsAny

from workflow_lib.core.registry import Registry
from workflow_lib.core.settings import Settings

if TYPE_CHECKING:
    from workflow_lib.training.engines.interface import Engine, Setup


class ParallelSettings(Settings):
    engine: str
    """How ranks share the work."""
    nodes: PositiveInt = 1
    """Machines in the job. Outside SLURM, one is used."""
    ranks_per_node: PositiveInt = 1
    """GPUs on each, or on CPU, processes."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`auto` is CUDA where there is one. A SLURM job that was given GPUs must see them."""

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    @property
    def data_ranks(self) -> int:
        """How many different shares of each step there are."""
        return self.ranks

    def data_rank(self, rank: int) -> int:
        return rank

    def on_one_node(self) -> Self:
        return self.model_copy(update={"nodes": 1})

    def start(self, setup: Setup) -> Engine:
        raise NotImplementedError


ENGINES = Registry[ParallelSettings]("workflow_lib.training.engines", key="engine", default="ddp")
AnyEngine = Annotated[SerializeAsAny[ParallelSettings], BeforeValidator(ENGINES.parse)]
