"""Builds a run's model and batch generator from its store.

The store is the folder with one training's inputs, such as its base weights and tokens. A packed batch joins its
samples into one row, without padding.
"""

from collections.abc import Callable, Collection, Sequence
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
from workflow_lib.training.optimizer import get_weight_state, weight_key
from workflow_lib.training.reference_logprobs import TRAIN_KEY, ReferenceLogProbs
from workflow_lib.training.store import RunStore

MAX_PARAMS_FOR_FULL_CHECK = 10**9
"""`verify_model` cuts a larger model down to `NUM_LAYERS_TO_CHECK` layers, since it may not fit on one device."""
NUM_LAYERS_TO_CHECK = 6
"""How many of a large model's first layers `verify_model` keeps."""
NUM_CHECK_CANDIDATES = 100
"""`verify_model` compares packed and padded outputs on the shortest two of this many first samples."""


def build_model(store: RunStore, packed: bool, *, on_meta: bool = False, with_adapter: bool = True) -> TaskModel:
    """Returns the model that a run starts from, with the same weights on every call, or with `on_meta`, with none.

    `packed` makes it take packed batches. `with_adapter` adds the run's LoRA adapters, if it has any.
    """
    spec, random_init = store.spec, store.spec.weights.is_config_only
    loader = ModelLoader(store.weights_dir, spec.overrides, on_meta, spec.tokenizer, random_init=random_init)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(spec.training.seed, "head"))
        model = spec.task.learner(spec.head).build_model(loader)
        if with_adapter:
            apply_lora(model.net, spec.training.lora, spec.head, spec.tokenizer)
    if coefficient := get_router_loss_coefficient(spec.weights.config, spec.overrides):
        model.enable_router_loss(coefficient)
    use_fast_dropout(model)
    patch_layer_norms(model)
    if packed:
        enable_packing(model.net)
    return model.train()


def apply_lora(net: PreTrainedModel, lora: LoraSettings | None, head: Head, tokenizer: TokenizerMetadata) -> Any:
    """Adds LoRA adapters to `net` in place and returns peft's wrapper. Returns None if `lora` is None."""
    if not lora:
        return None
    from workflow_lib.models.lora import add_lora  # peft takes seconds to import

    return add_lora(net, lora, train_head=bool(head.labels) or not head.inherited, train_embeddings=tokenizer.added > 0)


def build_meta_model(store: RunStore, parallel: ParallelSettings, packed: bool, names: Collection[str]) -> TaskModel:
    """Returns the run's model on the meta device, with freezing and activation checkpointing applied.

    `names` are the parameter names of the model when it is loaded with its weights. They show which weights are tied.
    """
    model = build_model(store, packed=False, on_meta=True)
    if packed:
        enable_packing(model.net, eager=parallel.attention == "softmax")
    untie(model.net, names)
    freeze_modules(model.net, store.spec.training.freeze)
    apply_activation_checkpointing(model.net, parallel.recompute)
    return model


def verify_model(model: TaskModel, store: RunStore, packed: bool, device: torch.device | str) -> None:
    """Raises if the architecture would give the task a wrong loss, or if packing would change its outputs.

    The check alters `model`, which cannot be trained afterwards.
    """
    spec, model = store.spec, model.eval()
    if sum(param.numel() for param in model.parameters()) > MAX_PARAMS_FOR_FULL_CHECK:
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
    """Returns the generator of a data-parallel rank's batches, positioned at the run's first step.

    `staged_dir` holds the node's own copy of the data. Without it, the samples are read from the store.
    """
    spec, reference = store.spec, ReferenceLogProbs(store)
    collator = SequenceCollator(settings.packed, spec.tokenizer.pad_id)
    collate_samples = partial(spec.task.learner(spec.head).collate, rows=collator)

    def collate_with_logprobs(samples: Sequence[Sample]) -> Batch:
        return collate_samples([reference.attach(TRAIN_KEY, sample.rng_key[-1], sample) for sample in samples])

    collate: Callable[..., Batch] = collate_with_logprobs if spec.task.needs_baseline else collate_samples
    read, seed = store.open_sample_reader(staged_dir), spec.training.seed
    batches = BatchGenerator(
        store.plan, read, collate, settings, rank=rank, topology=topology, identity=store.identity, seed=seed
    )
    batches.seek(spec.parent_step)
    return batches


def get_persistent_buffers(net: nn.Module) -> dict[str, Tensor]:
    """Returns the buffers that belong in a checkpoint, such as a batch norm's statistics, by checkpoint key."""
    return {
        weight_key(f"{path}.{name}".lstrip(".")): buffer
        for path, module in net.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def get_model_state(net: nn.Module, trainable_only: bool = False) -> dict[str, Tensor]:
    """Returns the parameters and persistent buffers by checkpoint key. The tensors share the model's storage.

    `trainable_only` leaves out the frozen parameters, but no buffer.
    """
    return get_weight_state(dict(net.named_parameters()), trainable_only) | get_persistent_buffers(net)
