"""Implements `engine: ddp` with torch's DistributedDataParallel."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from workflow_lib.batching.generator import Batch
from workflow_lib.models.autocast import autocast, upcast_frozen_weights
from workflow_lib.models.compilation import run_uncompiled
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
        self._setup = setup
        self._ddp = self._wrap(setup.model, setup.probe_batch) if world.world_size > 1 else None
        super().__init__(setup, self._ddp or setup.model, world.world_size, (world.rank, world.world_size))

    def autocast(self) -> AbstractContextManager[Any]:
        """Returns torch's autocast context for the run's precision, which does nothing for fp32."""
        return autocast(self._setup.world.device, DTYPES[self._setup.precision])

    def no_sync(self) -> AbstractContextManager[Any]:
        """Returns the context in which a backward pass only accumulates gradients, without reducing them over ranks."""
        return self._ddp.no_sync() if self._ddp else nullcontext()

    def _wrap(self, model: nn.Module, probe: Batch | None) -> DistributedDataParallel:
        """Looks for unused parameters only if there may be some, since that makes each step wait for the device."""
        if probe is None or not self._uses_every_parameter(model, probe):
            return DistributedDataParallel(model, find_unused_parameters=True, init_sync=False)
        ddp = DistributedDataParallel(model, broadcast_buffers=False, init_sync=False)
        # DDP rebuilds its buckets after its first backward pass. That changes the order of sums, and so the bits, and
        # must therefore be over before the first step, which may follow a resume.
        self._uses_every_parameter(ddp, probe)
        return ddp

    def _uses_every_parameter(self, model: nn.Module, batch: Batch) -> bool:
        """Runs a forward and a backward pass, and returns whether every trainable parameter got a gradient."""
        with run_uncompiled():
            with self.autocast():
                loss = model(batch).loss
            loss.backward()
        uses_all = all(param.grad is not None for param in model.parameters() if param.requires_grad)
        model.zero_grad()
        return uses_all
