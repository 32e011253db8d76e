"""Exports the final model in transformers' format. It is made from a checkpoint, so all engines export alike.

The store is the folder that holds one training's inputs, checkpoints and final model.
"""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.utils import IMAGE_PROCESSOR_NAME

from workflow_lib.core.digests import derive_seed, digest_folder
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_folder, copy_file
from workflow_lib.models.modules import freeze_modules, get_unused_encoders
from workflow_lib.models.rounding import round_stochastically
from workflow_lib.models.safetensors_files import write_weights
from workflow_lib.models.settings import PROVENANCE_FILE, LoraSettings
from workflow_lib.models.weight_sources import WeightSource, get_weight_sources
from workflow_lib.tasks.base import TASKS
from workflow_lib.training.builders import ModelBuilder, get_persistent_buffers
from workflow_lib.training.checkpoints import CheckpointReader
from workflow_lib.training.distributed import DTYPES
from workflow_lib.training.optimizer import get_trainable_parameters, weight_key
from workflow_lib.training.publishing import ADAPTER_DIR, patch_hf_configs
from workflow_lib.training.store import RunStore, find_checkpoint_damage

log = logging.getLogger(__name__)


def export_model(store: RunStore, step: int, device: torch.device, on_progress: Callable[[], object]) -> None:
    """Writes a step's weights to the store's model folder, which marks the training as finished.

    The weights have the base model's dtype, and only one file of them is in memory at a time. Step 0 exports the base
    model. A LoRA adapter is merged in, and is also saved by itself where peft can load it. QLoRA's frozen layers are
    exported with the rounding that they had in training, which is computed on `device`. `on_progress` is called
    for each weight.
    """
    spec, lora = store.spec, store.spec.training.lora if step else None
    net = ModelBuilder.from_store(store, device).build(with_adapter=bool(lora)).net
    freeze_modules(net, spec.training.freeze if step else [])
    starting = get_weight_sources(net)
    sources = starting | (_open_checkpoint(store.checkpoint_dir(step), net) if step else {})
    provenance = store.read_provenance(step) if step else None
    if not provenance or provenance.identity != store.identity:  # the weights are the base model's or the parent's
        provenance = store.build_provenance(step, provenance.stretches if provenance else [], False, True, {})
    with atomic_folder(store.model_dir, replace=False) as folder:
        if lora:
            from workflow_lib.models.lora import merge_adapters, remove_adapters  # peft takes seconds to import

            _export_adapter(net, lora, sources, store, folder / ADAPTER_DIR)
            starting, sources = remove_adapters(net, starting), merge_adapters(net, sources)
        main_dtype, tensors = _get_main_dtype(starting), {}
        for name, base in starting.items():
            source, dtype = sources[name].with_callback(on_progress), base.dtype if base.is_pretrained else main_dtype
            # A training that computed in this dtype rounded its weights to the nearest value itself, in every step.
            is_as_trained = not lora and dtype in (DTYPES[segment.precision] for segment in provenance.stretches[-1:])
            tensors[name] = (
                source.to(dtype) if is_as_trained else round_stochastically(source, dtype, derive_seed(name))
            )
        for key, buffer in get_persistent_buffers(net).items():
            tensors[key.removeprefix(weight_key(""))] = WeightSource.from_tensor(buffer, is_pretrained=False)
        # transformers would give a vision model's weights their older names, under which its tower cannot find them.
        write_weights(net, tensors, folder, original_keys=not spec.task.modalities)
        _save_configs(net, main_dtype, folder)
        if get_unused_encoders(net) and (processor := store.weights_dir / IMAGE_PROCESSOR_NAME).exists():
            copy_file(processor, folder / processor.name)
        for name in spec.tokenizer.files:
            copy_file(store.tokenizer_dir / name, folder / name)
        run_config = provenance.run_config
        patch_hf_configs(folder, store, TASKS.parse(run_config["task"]), run_config["batching"]["cutoff_len"])
        update = {"resumable": False, "final": True, "files": digest_folder(folder)}
        provenance.model_copy(update=update).write(folder / PROVENANCE_FILE)


def _open_checkpoint(folder: Path, net: PreTrainedModel) -> dict[str, WeightSource]:
    """Loads a checkpoint's buffers into `net`, and returns the sources of the parameters that it has, by name."""
    if damage := find_checkpoint_damage(folder):
        raise ShardlineError(f"{folder} is damaged: {damage}. Restore it, or delete it and the later checkpoints.")
    reader = CheckpointReader(folder)
    reader(get_persistent_buffers(net))
    saved = reader.get_sources()
    names = [name for name, param in net.named_parameters() if param.requires_grad or weight_key(name) in saved]
    return {name: saved[weight_key(name)] for name in names}


def _export_adapter(
    net: PreTrainedModel, lora: LoraSettings, sources: Mapping[str, WeightSource], store: RunStore, folder: Path
) -> None:
    """Saves all trained weights in peft's format, unless peft could not rebuild the model from them and its base."""
    from workflow_lib.models.lora import save_adapter

    spec = store.spec
    changes = [key for key in spec.overrides if not any(word in key for word in ("drop", "router"))]
    if spec.task.modalities or not spec.task.runs_in_transformers(spec.head) or changes:
        why = f"the base model lacks model.overrides.{changes[0]}" if changes else "peft cannot build this task's model"
        log.warning("The export is the merged model alone, with no adapter: %s.", why)
        return
    names = [*get_trainable_parameters(net), *(name for name in sources if ".lora_" in name)]
    save_adapter(net, lora, {name: sources[name].read(...) for name in dict.fromkeys(names)}, folder)
    for name in spec.tokenizer.files:  # peft grows the base model's embeddings to fit the tokenizer
        copy_file(store.tokenizer_dir / name, folder / name)


def _save_configs(net: PreTrainedModel, dtype: torch.dtype, folder: Path) -> None:
    """Writes the model's config and generation config, as `save_pretrained` would for weights in `dtype`."""
    for config in filter(None, [net.config, *(getattr(net.config, name) for name in net.config.sub_configs)]):
        config.dtype = dtype
    net.config.architectures = [type(net).__name__]
    net.config.save_pretrained(folder)
    if net.can_generate():
        net.generation_config.save_pretrained(folder)


def _get_main_dtype(sources: Mapping[str, WeightSource]) -> torch.dtype:
    """Returns the dtype that most pretrained values have, or fp32 if there are none."""
    sizes = Counter({torch.float32: 0})
    for source in sources.values():
        sizes[source.dtype] += source.shape.numel() * source.is_pretrained
    return sizes.most_common(1)[0][0]
