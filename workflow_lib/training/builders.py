"""Builds a run's model and batch generator from its store.

The store is the folder with one training's inputs, such as its base weights and tokens. A packed batch joins its
samples into one row, without padding.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from workflow_lib.batching.generator import Batch, BatchGenerator
from workflow_lib.batching.placement import Topology
from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.core.digests import derive_seed
from workflow_lib.kernels.layer_norm import patch_layer_norms
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.dropout import use_fast_dropout
from workflow_lib.models.fusable_modules import patch_fusable_modules
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.modules import apply_activation_checkpointing, freeze_modules
from workflow_lib.models.packing import enable_packing
from workflow_lib.models.router_config import get_router_loss_coefficient
from workflow_lib.models.settings import LoraSettings, TokenizerMetadata
from workflow_lib.models.weight_sources import (
    WeightSource,
    get_weight_source,
    get_weight_sources,
    load_weights,
    replace_parameters,
)
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.base import Head, TaskSettings
from workflow_lib.tasks.learner import TaskModel
from workflow_lib.training.engines.base import ParallelSettings
from workflow_lib.training.optimizer import weight_key
from workflow_lib.training.reference_logprobs import TRAIN_KEY, ReferenceLogProbs
from workflow_lib.training.settings import TrainingSettings
from workflow_lib.training.store import RunStore

CPU, META = torch.device("cpu"), torch.device("meta")


@dataclass(frozen=True)
class ModelBuilder:
    """Builds the model that a run starts from. Every call, in any process, gives the same weights."""

    loader: ModelLoader
    task: TaskSettings
    head: Head
    """Describes the task's output layer."""
    training: TrainingSettings
    router_loss_coefficient: float = 0.0
    """The weight of a mixture of experts' load-balancing loss."""
    device: torch.device = CPU
    """The device on which QLoRA's weights are quantised as they are read."""

    @classmethod
    def from_store(cls, store: RunStore, device: torch.device = CPU) -> Self:
        """Returns the builder of a planned run."""
        spec = store.spec
        loader = ModelLoader(
            store.weights_dir, spec.overrides, tokenizer=spec.tokenizer, random_init=spec.weights.is_config_only
        )
        coefficient = get_router_loss_coefficient(spec.weights.config, spec.overrides)
        return cls(loader, spec.task, spec.head, spec.training, coefficient, device)

    def build(self, with_adapter: bool = True) -> TaskModel:
        """Returns the model with its stored weights unread, on the meta device. `with_adapter` adds any LoRA."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(derive_seed(self.training.seed, "head"))
            model = self.task.learner(self.head).build_model(defer_weights(self.loader, self.task))
            if with_adapter:
                device = META if self.loader.config_only else self.device
                apply_lora(model.net, self.training.lora, self.head, self.loader.tokenizer, device)
        if self.router_loss_coefficient:
            model.enable_router_loss(self.router_loss_coefficient)
        use_fast_dropout(model)
        patch_layer_norms(model)
        return model.train()

    def build_for_engine(self, parallel: ParallelSettings, packed: bool) -> tuple[TaskModel, dict[str, WeightSource]]:
        """Returns the model wholly on the meta device, ready to train, and the source of each parameter by name.

        Trainable parameters are in fp32, and frozen ones in the dtype of their source.
        """
        model = self.build()
        if packed:
            enable_packing(model.net, eager=parallel.attention == "softmax")
        patch_fusable_modules(model.net)
        freeze_modules(model.net, self.training.freeze)
        apply_activation_checkpointing(model.net, parallel.recompute)
        sources = get_weight_sources(model.net)

        def to_meta(weight: nn.Parameter) -> Tensor:
            return weight.to("meta", torch.float32 if weight.requires_grad else get_weight_source(weight).dtype)

        replace_parameters(model, to_meta)
        return model, sources


def defer_weights(loader: ModelLoader, task: TaskSettings) -> ModelLoader:
    """Returns a loader that leaves the weights unread, unless the task is a plugin's, which may read or change them."""
    return replace(loader, meta_init=type(task).__module__.startswith("workflow_lib."), dtype=None)


def build_model(store: RunStore, packed: bool) -> TaskModel:
    """Returns the model that a run starts from, whole and in fp32 on the CPU. `packed` makes it take packed batches."""
    model = ModelBuilder.from_store(store).build()
    load_weights(model)
    if packed:
        enable_packing(model.net)
    return model


def apply_lora(
    net: PreTrainedModel,
    lora: LoraSettings | None,
    head: Head,
    tokenizer: TokenizerMetadata | None,
    device: torch.device = META,
) -> None:
    """Adds LoRA adapters to `net` in place, unless `lora` is None. QLoRA's weights are quantised on `device`.

    With the meta device the adapters get no values, and the model can only be looked at.
    """
    if lora:
        from workflow_lib.models.lora import add_lora  # peft takes seconds to import

        train_head, has_new_tokens = bool(head.labels) or not head.inherited, bool(tokenizer and tokenizer.added)
        add_lora(net, lora, device, train_head=train_head, train_embeddings=has_new_tokens)


def build_batch_generator(
    store: RunStore, settings: BatchingSettings, rank: int, topology: Topology, staged_dir: Path | None = None
) -> BatchGenerator:
    """Returns the generator of a data-parallel rank's batches, positioned at the run's first step.

    `staged_dir` holds the node's own copy of the data. Without it, the samples are read from the store.
    """
    spec, reference = store.spec, ReferenceLogProbs(store)
    collator = SequenceCollator(settings.packed, spec.tokenizer.pad_id)
    learner = spec.task.learner(spec.head)
    collate_samples = partial(learner.collate, rows=collator)

    def collate_with_logprobs(samples: Sequence[Sample]) -> Batch:
        return collate_samples([reference.attach(TRAIN_KEY, sample.rng_key[-1], sample) for sample in samples])

    collate: Callable[..., Batch] = collate_with_logprobs if spec.task.needs_baseline else collate_samples
    read, seed = store.open_sample_reader(staged_dir), spec.training.seed
    batches = BatchGenerator(
        store.plan,
        read,
        collate,
        settings,
        rank=rank,
        topology=topology,
        identity=store.identity,
        seed=seed,
        list_passes=learner.list_passes,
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
