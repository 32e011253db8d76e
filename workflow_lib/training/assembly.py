"""A run's model and batches, built from the store."""

from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from workflow_lib.batching.generator import Batch, BatchGenerator, to_device
from workflow_lib.batching.placement import Topology
from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.digests import derive_seed
from workflow_lib.kernels.layer_norm import route_layer_norms
from workflow_lib.models.dropout import use_fast_dropout
from workflow_lib.models.hollow import untie
from workflow_lib.models.loading import Pretrained
from workflow_lib.models.modules import freeze, layer_stack, recompute
from workflow_lib.models.packing import check_packing, enable_packing
from workflow_lib.models.routing import router_loss_coefficient
from workflow_lib.models.rows import Rows
from workflow_lib.models.settings import LoraSettings, TokenizerReceipt
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.base import Head
from workflow_lib.tasks.learner import Output, TaskModel
from workflow_lib.training.baselines import TRAINING, Baselines
from workflow_lib.training.engines.base import ParallelSettings
from workflow_lib.training.optimizer import chosen_parameters, weight_key
from workflow_lib.training.spec import RunSpec
from workflow_lib.training.store import Store

CHECKED_WHOLE_UP_TO = 10**9
CHECKED_LAYERS = 6
CHECKED_AMONG = 100
"""The shortest two of the run's first samples go through the task's own head, packed and padded."""


def build_model(store: Store, packed: bool, *, hollow: bool = False, with_adapter: bool = True) -> TaskModel:
    """The run's starting point: the same weights on every call, or with `hollow`, none."""
    spec = store.spec
    base = Pretrained(store.weights, spec.overrides, hollow, spec.tokenizer, is_random=spec.weights.is_config_alone)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(spec.training.seed, "head"))
        model = spec.task.learner(spec.head).build_model(base)
        if with_adapter:
            add_adapter(spec, model.net)
    if coefficient := router_loss_coefficient(spec.weights.config, spec.overrides):
        model.balance_experts(coefficient)
    use_fast_dropout(model)
    route_layer_norms(model)
    if packed:
        enable_packing(model.net)
    return model.train()


def add_adapter(spec: RunSpec, net: PreTrainedModel) -> Any:
    return adapt(net, spec.training.lora, spec.head, spec.tokenizer)


def adapt(net: PreTrainedModel, lora: LoraSettings | None, head: Head, tokenizer: TokenizerReceipt) -> Any:
    """peft's wrapper, or None for a run without LoRA."""
    if not lora:
        return None
    from workflow_lib.models.lora import add_lora  # peft takes seconds to import

    return add_lora(net, lora, train_head=bool(head.labels) or not head.inherited, train_embeddings=tokenizer.added > 0)


def hollow_model(store: Store, parallel: ParallelSettings, packed: bool, parameters: Collection[str] = ()) -> TaskModel:
    """As an engine gets it. `parameters` are the names that the model has with its weights."""
    model = build_model(store, packed=False, hollow=True)
    if packed:
        enable_packing(model.net, spelled_out=parallel.attention == "softmax")
    untie(model.net, parameters)
    freeze(model.net, store.spec.training.freeze)
    recompute(model.net, parallel.recompute)
    return model


def verify_model(model: TaskModel, store: Store, packed: bool, device: torch.device | str) -> None:
    """That this kind of model gives the task's loss, and gives the same on packed samples. It uses the model up."""
    spec, model = store.spec, model.eval()
    if sum(weight.numel() for weight in model.parameters()) > CHECKED_WHOLE_UP_TO:  # it may not fit on one device
        del layer_stack(model.net)[1][CHECKED_LAYERS:]
    model.to(device).check(spec.weights.name)
    first = store.plan.order[:CHECKED_AMONG]
    samples = list(map(store.sample_reader(), first[np.argsort(store.plan.lengths[first])[:2]].tolist()))

    def scores(packed: bool) -> Tensor:
        batch = spec.task.learner(spec.head).collate(samples, Rows(packed, spec.tokenizer.pad_id))
        output: Output = model(to_device(batch, device))
        return output.scores[0]

    if packed:
        check_packing(model.net, spec.weights.name, spec.longest, spec.tokenizer.pad_id, scores if samples else None)


def open_batches(
    store: Store, settings: BatchingSettings, rank: int, topology: Topology, staged: Path | None = None
) -> BatchGenerator:
    spec = store.spec
    collate = partial(spec.task.learner(spec.head).collate, rows=Rows(settings.packed, spec.tokenizer.pad_id))
    baselines = Baselines(store)

    def with_baselines(samples: Sequence[Sample]) -> Batch:
        return collate([baselines.attach(TRAINING, sample.draw[-1], sample) for sample in samples])

    batches = BatchGenerator(
        store.plan,
        store.sample_reader(staged),
        with_baselines if spec.task.needs_baseline else collate,
        settings,
        rank=rank,
        topology=topology,
        identity=store.identity,
        seed=spec.training.seed,
    )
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


def model_tensors(net: nn.Module, trained_only: bool = False) -> dict[str, Tensor]:
    named = chosen_parameters(dict(net.named_parameters()), trained_only)
    return {weight_key(name): weight.detach() for name, weight in named.items()} | stored_buffers(net)
