"""A run's model and batches, built from the store."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from workflow_lib.batching.generator import BatchGenerator
from workflow_lib.batching.placement import Topology
from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.digests import derive_seed
from workflow_lib.models.dropout import use_fast_dropout
from workflow_lib.models.hollow import without_weights
from workflow_lib.models.loading import Pretrained
from workflow_lib.models.modules import freeze, layer_stack, recompute
from workflow_lib.models.packing import check_packing, enable_packing
from workflow_lib.models.rows import Rows
from workflow_lib.tasks.learner import TaskModel
from workflow_lib.training.engines.base import ParallelSettings
from workflow_lib.training.optimizer import weight_key
from workflow_lib.training.store import Store

CHECKED_WHOLE_UP_TO = 10**9
CHECKED_LAYERS = 6


def build_model(store: Store, packed: bool, *, hollow: bool = False) -> TaskModel:
    """The run's starting point: the same weights on every call, or with `hollow`, none."""
    spec = store.spec
    with torch.random.fork_rng(devices=[]), without_weights() if hollow else nullcontext():
        torch.manual_seed(derive_seed(spec.training.seed, "head"))
        model = spec.task.learner(spec.head).build_model(Pretrained(store.weights, spec.overrides, hollow))
    use_fast_dropout(model)
    if packed:
        enable_packing(model.net)
    return model.train()


def hollow_model(store: Store, parallel: ParallelSettings, packed: bool) -> TaskModel:
    """As an engine gets it."""
    model = build_model(store, packed, hollow=True)
    freeze(model.net, store.spec.training.freeze)
    recompute(model.net, parallel.recompute)
    return model


def verify_packing(store: Store, device: torch.device | str) -> None:
    net: nn.Module = (model := build_model(store, packed=False)).net
    if sum(weight.numel() for weight in net.parameters()) > CHECKED_WHOLE_UP_TO:  # it may not fit on one device
        del layer_stack(net)[1][CHECKED_LAYERS:]
    check_packing(model.to(device).net, store.spec.weights.name, store.spec.longest, store.spec.tokenizer.pad_id)


def open_batches(
    store: Store, settings: BatchingSettings, rank: int, topology: Topology, staged: Path | None = None
) -> BatchGenerator:
    spec = store.spec
    collate = partial(spec.task.learner(spec.head).collate, rows=Rows(settings.packed, spec.tokenizer.pad_id))
    read = store.sample_reader(staged)
    batches = BatchGenerator(store.plan, read, collate, settings, rank=rank, topology=topology, identity=store.identity)
    batches.seek(spec.inherited_steps)
    return batches


def stored_buffers(net: nn.Module) -> dict[str, Tensor]:
    """Those that the model would save itself, such as a batch norm's statistics."""
    return {
        weight_key(f"{path}.{name}".lstrip(".")): buffer
        for path, module in net.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def model_tensors(net: nn.Module) -> dict[str, Tensor]:
    return {weight_key(name): weight.detach() for name, weight in net.named_parameters()} | stored_buffers(net)
