"""torch's DistributedDataParallel."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from workflow_lib.models.hollow import allocate
from workflow_lib.training.engines.interface import DTYPES, Setup
from workflow_lib.training.engines.native import NativeEngine


class DdpEngine(NativeEngine):
    def __init__(self, setup: Setup) -> None:
        world = setup.world
        allocate(setup.model, world.device)
        setup.model.to(world.device)
        # Looking for unused parameters also keeps DDP from rebuilding its buckets after the first step,
        # which would change the order of sums, and so the bits, in the step after a resume.
        self._ddp = (
            DistributedDataParallel(setup.model, find_unused_parameters=True, init_sync=False)
            if world.size > 1
            else None
        )
        super().__init__(setup, self._ddp or setup.model, world.size)

    def computing(self) -> AbstractContextManager[Any]:
        precision = self._setup.precision
        return torch.autocast(self._setup.world.device.type, DTYPES[precision], enabled=precision != "fp32")

    def accumulating(self) -> AbstractContextManager[Any]:
        return self._ddp.no_sync() if self._ddp else nullcontext()
