"""Implements `engine: ddp` with torch's DistributedDataParallel."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from workflow_lib.batching.generator import Batch
from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.autocast import autocast, upcast_frozen_weights
from workflow_lib.models.compilation import run_uncompiled
from workflow_lib.models.weight_sources import allocate
from workflow_lib.training.distributed import DTYPES
from workflow_lib.training.engines.interface import EngineSetup
from workflow_lib.training.engines.native import TorchEngine
from workflow_lib.training.optimizer import get_trainable_parameters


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
        """Wraps the model. Only without a probe does each step look for unused parameters, and so wait for a GPU."""
        if probe is None:
            return DistributedDataParallel(model, find_unused_parameters=True, init_sync=False)
        unused = self._find_unused_parameters(model, probe)  # such as a vision encoder's pooler
        for param in unused.values():  # DDP leaves out the parameters that are frozen when it is built
            param.requires_grad_(False)
        ddp = DistributedDataParallel(model, broadcast_buffers=False, init_sync=False)
        for name, param in unused.items():
            param.requires_grad_(True).register_hook(partial(_refuse_gradient, name))
        # DDP rebuilds its buckets after its first backward pass. That changes the order of sums, and so the bits, and
        # must therefore be over before the first step, which may follow a resume.
        self._find_unused_parameters(ddp, probe)
        return ddp

    def _find_unused_parameters(self, model: nn.Module, batch: Batch) -> dict[str, nn.Parameter]:
        """Runs a forward and a backward pass, and returns the trainable parameters that got no gradient."""
        with run_uncompiled():
            with self.autocast():
                loss = model(batch).loss
            loss.backward()
        unused = {name: param for name, param in get_trainable_parameters(model).items() if param.grad is None}
        model.zero_grad()
        return unused


def _refuse_gradient(name: str, grad: Tensor) -> None:
    raise ShardlineError(f"{name} is used only by some batches, so DDP does not reduce it. Use `engine: deepspeed`.")
