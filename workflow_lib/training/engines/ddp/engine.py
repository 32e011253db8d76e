"""Implements `engine: ddp` with torch's DistributedDataParallel."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from workflow_lib.models.autocast import autocast, upcast_frozen_weights
from workflow_lib.models.weight_sources import allocate
from workflow_lib.training.distributed import DTYPES
from workflow_lib.training.engines.interface import EngineSetup
from workflow_lib.training.engines.native import TorchEngine


class DdpEngine(TorchEngine):
    """Trains a whole copy of the model on each rank, under autocast. A single rank runs without the wrapper."""

    def __init__(self, setup: EngineSetup) -> None:
        world = setup.world
        upcast_frozen_weights(setup.model, DTYPES[setup.precision])
        allocate(setup.model, world.device)
        setup.model.to(world.device)
        # Looking for unused parameters also keeps DDP from rebuilding its buckets after the first step,
        # which would change the order of sums, and so the bits, in the step after a resume.
        self._ddp: DistributedDataParallel | None = None
        if world.world_size > 1:
            self._ddp = DistributedDataParallel(setup.model, find_unused_parameters=True, init_sync=False)
        super().__init__(setup, self._ddp or setup.model, world.world_size)

    def autocast(self) -> AbstractContextManager[Any]:
        """Returns torch's autocast context for the run's precision, which does nothing for fp32."""
        return autocast(self._setup.world.device, DTYPES[self._setup.precision])

    def no_sync(self) -> AbstractContextManager[Any]:
        """Returns the context in which a backward pass only accumulates gradients, without reducing them over ranks."""
        return self._ddp.no_sync() if self._ddp else nullcontext()
