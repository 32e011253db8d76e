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
from workflow_lib.kernels.layer_norm import patch_layer_norms
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.dropout import use_fast_dropout
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.meta_init import untie
from workflow_lib.models.modules import apply_activation_checkpointing, find_layer_list, freeze_modules
from workflow_lib.models.packing import check_packing, enable_packing
from workflow_lib.models.router_config import get_router_loss_coefficient
from workflow_lib.models.settings import LoraSettings, TokenizerMetadata
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.base import Head
from workflow_lib.tasks.learner import TaskModel, TaskOutput
from workflow_lib.training.engines.base import ParallelSettings
from workflow_lib.training.optimizer import filter_parameters, weight_key
from workflow_lib.training.reference_logprobs import TRAIN_KEY, ReferenceLogProbs
from workflow_lib.training.spec import RunSpec
from workflow_lib.training.store import RunStore

MAX_PARAMS_FOR_FULL_CHECK = 10**9
NUM_LAYERS_TO_CHECK = 6
NUM_CHECK_CANDIDATES = 100
"""The shortest two of the run's first samples go through the task's own head, packed and padded."""


def build_model(store: RunStore, packed: bool, *, on_meta: bool = False, with_adapter: bool = True) -> TaskModel:
    """The run's starting point: the same weights on every call, or with `hollow`, none."""
    spec = store.spec
    base = ModelLoader(
        store.weights_dir, spec.overrides, on_meta, spec.tokenizer, random_init=spec.weights.is_config_only
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(spec.training.seed, "head"))
        model = spec.task.learner(spec.head).build_model(base)
        if with_adapter:
            add_run_adapter(spec, model.net)
    if coefficient := get_router_loss_coefficient(spec.weights.config, spec.overrides):
        model.enable_router_loss(coefficient)
    use_fast_dropout(model)
    patch_layer_norms(model)
    if packed:
        enable_packing(model.net)
    return model.train()


def add_run_adapter(spec: RunSpec, net: PreTrainedModel) -> Any:
    return apply_lora(net, spec.training.lora, spec.head, spec.tokenizer)


def apply_lora(net: PreTrainedModel, lora: LoraSettings | None, head: Head, tokenizer: TokenizerMetadata) -> Any:
    """peft's wrapper, or None for a run without LoRA."""
    if not lora:
        return None
    from workflow_lib.models.lora import add_lora  # peft takes seconds to import

    return add_lora(net, lora, train_head=bool(head.labels) or not head.inherited, train_embeddings=tokenizer.added > 0)


def build_meta_model(
    store: RunStore, parallel: ParallelSettings, packed: bool, parameter_names: Collection[str] = ()
) -> TaskModel:
    """As an engine gets it. `parameters` are the names that the model has with its weights."""
    model = build_model(store, packed=False, on_meta=True)
    if packed:
        enable_packing(model.net, eager=parallel.attention == "softmax")
    untie(model.net, parameter_names)
    freeze_modules(model.net, store.spec.training.freeze)
    apply_activation_checkpointing(model.net, parallel.recompute)
    return model


def verify_model(model: TaskModel, store: RunStore, packed: bool, device: torch.device | str) -> None:
    """That this kind of model gives the task's loss, and gives the same on packed samples. It uses the model up."""
    spec, model = store.spec, model.eval()
    if sum(weight.numel() for weight in model.parameters()) > MAX_PARAMS_FOR_FULL_CHECK:  # it may not fit on one device
        del find_layer_list(model.net)[1][NUM_LAYERS_TO_CHECK:]
    model.to(device).check_architecture(spec.weights.name)
    first = store.plan.order[:NUM_CHECK_CANDIDATES]
    samples = list(map(store.open_sample_reader(), first[np.argsort(store.plan.lengths[first])[:2]].tolist()))

    def scores(packed: bool) -> Tensor:
        batch = spec.task.learner(spec.head).collate(samples, SequenceCollator(packed, spec.tokenizer.pad_id))
        output: TaskOutput = model(to_device(batch, device))
        return output.scores[0]

    if packed:
        check_packing(model.net, spec.weights.name, spec.longest, spec.tokenizer.pad_id, scores if samples else None)


def build_batch_generator(
    store: RunStore, settings: BatchingSettings, rank: int, topology: Topology, staged_dir: Path | None = None
) -> BatchGenerator:
    spec = store.spec
    collate = partial(
        spec.task.learner(spec.head).collate, rows=SequenceCollator(settings.packed, spec.tokenizer.pad_id)
    )
    baselines = ReferenceLogProbs(store)

    def with_baselines(samples: Sequence[Sample]) -> Batch:
        return collate([baselines.attach(TRAIN_KEY, sample.rng_key[-1], sample) for sample in samples])

    batches = BatchGenerator(
        store.plan,
        store.open_sample_reader(staged_dir),
        with_baselines if spec.task.needs_baseline else collate,
        settings,
        rank=rank,
        topology=topology,
        identity=store.identity,
        seed=spec.training.seed,
    )
    batches.seek(spec.parent_step)
    return batches


def get_persistent_buffers(net: nn.Module) -> dict[str, Tensor]:
    """Those that the model would save itself, such as a batch norm's statistics."""
    return {
        weight_key(f"{path}.{name}".lstrip(".")): buffer
        for path, module in net.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def get_model_state(net: nn.Module, trainable_only: bool = False) -> dict[str, Tensor]:
    named = filter_parameters(dict(net.named_parameters()), trainable_only)
    return {weight_key(name): weight.detach() for name, weight in named.items()} | get_persistent_buffers(net)
