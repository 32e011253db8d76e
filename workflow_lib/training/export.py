"""Exports a checkpoint in transformers' format, so that all engines export alike.

The store is the folder that holds one training's inputs, checkpoints and final model.
"""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from transformers import PreTrainedModel
from transformers.utils import IMAGE_PROCESSOR_NAME

from workflow_lib.core.digests import derive_seed, digest_folder
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_folder, copy_file
from workflow_lib.models.modules import freeze_modules, get_unused_encoders
from workflow_lib.models.rounding import round_stochastically
from workflow_lib.models.safetensors_files import write_weights
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.models.weight_sources import WeightSource, get_weight_sources
from workflow_lib.tasks.base import TASKS
from workflow_lib.training.builders import CPU, ModelBuilder, get_persistent_buffers
from workflow_lib.training.checkpoints import CheckpointReader
from workflow_lib.training.distributed import DTYPES
from workflow_lib.training.optimizer import get_trainable_parameters, weight_key
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.publishing import ADAPTER_DIR, patch_hf_configs
from workflow_lib.training.store import RunStore, find_checkpoint_damage

_Sources = dict[str, WeightSource]

log = logging.getLogger(__name__)


def export_final_model(store: RunStore, step: int, device: torch.device, on_progress: Callable[[], object]) -> None:
    """Writes a step's weights to the store's model folder, which marks the training as finished.

    Step 0 exports the base model. A LoRA adapter is also saved by itself where peft can load it.
    """
    provenance = store.read_provenance(step) if step else None
    if not provenance or provenance.identity != store.identity:  # the weights are the base model's or the parent's
        provenance = store.build_provenance(step, provenance.stretches if provenance else [], False, True, {})
    provenance = provenance.model_copy(update={"resumable": False, "final": True})
    exporter = ModelExporter(store, store.checkpoint_dir(step) if step else None, provenance, device, on_progress)
    with atomic_folder(store.model_dir, replace=False) as folder:
        if step and store.spec.training.lora:
            if why := exporter.explain_no_adapter():
                log.warning("The export is the merged model alone, with no adapter: %s.", why)
            else:
                (folder / ADAPTER_DIR).mkdir()
                exporter.write_adapter(folder / ADAPTER_DIR)
        exporter.write(folder)


@dataclass(frozen=True)
class ModelExporter:
    """Writes the weights of one checkpoint, with the frozen ones from its store, as a model or as a LoRA adapter."""

    store: RunStore
    checkpoint: Path | None
    """The checkpoint's folder, or None for the base model."""
    provenance: Provenance
    """The export's provenance, without its files."""
    device: torch.device = CPU
    """Where QLoRA's frozen layers get the rounding that they had in training."""
    on_progress: Callable[[], object] = lambda: None
    """Is called for each weight."""
    _saved: _Sources = field(default_factory=dict, init=False)

    @classmethod
    def for_checkpoint(cls, folder: Path, store: RunStore | None = None, device: torch.device = CPU) -> Self:
        """Returns the exporter of a `step-N` folder. By default, its store is the folder around it."""
        store = store or RunStore.for_checkpoint(folder)
        return cls(store, folder, Provenance.read(folder / PROVENANCE_FILE).for_export(), device)

    def write(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        """Writes the model, with any adapter merged in, its tokenizer and its provenance into an existing folder.

        By default, the weights have the base model's dtype. Only one file of them is in memory at a time.
        """
        net, starting, sources = self._open()
        if is_lora := bool(self.checkpoint and self.store.spec.training.lora):
            from workflow_lib.models.lora import merge_adapters, remove_adapters  # peft takes seconds to import

            starting, sources = remove_adapters(net, starting), merge_adapters(net, sources)
        main_dtype, tensors = dtype or _get_main_dtype(starting), {}
        computed_in = [DTYPES[segment.precision] for segment in self.provenance.stretches[-1:]]
        for name, base in starting.items():
            source = sources[name].with_callback(self.on_progress)
            wanted = base.dtype if base.is_pretrained and not dtype else main_dtype
            # A training that computed in this dtype rounded its weights to the nearest value itself, in every step.
            is_as_trained = not is_lora and wanted in computed_in
            tensors[name] = (
                source.to(wanted) if is_as_trained else round_stochastically(source, wanted, derive_seed(name))
            )
        for key, buffer in get_persistent_buffers(net).items():
            tensors[key.removeprefix(weight_key(""))] = WeightSource.from_tensor(buffer, is_pretrained=False)
        # transformers would give a vision model's weights their older names, under which its tower cannot find them.
        write_weights(net, tensors, folder, original_keys=not self.store.spec.task.modalities)
        self._write_configs(net, main_dtype, folder)
        self.write_provenance(folder)

    def write_configs(self, folder: Path) -> None:
        """Writes all that `write` does but the weights and the provenance. It reads no weights."""
        net = ModelBuilder.from_store(self.store).build(with_adapter=False).net
        self._write_configs(net, _get_main_dtype(get_weight_sources(net)), folder)

    def explain_no_adapter(self) -> str | None:
        """Returns why peft could not rebuild the model from an adapter and its base model, or None if it could."""
        spec = self.store.spec
        if not (self.checkpoint and spec.training.lora):
            return "the training has no `training.lora`"
        if changes := [key for key in spec.overrides if not any(word in key for word in ("drop", "router"))]:
            return f"the base model lacks model.overrides.{changes[0]}"
        is_plain = not spec.task.modalities and spec.task.runs_in_transformers(spec.head)
        return None if is_plain else "peft cannot build this task's model, which does not run in plain transformers"

    def write_adapter(self, folder: Path, dtype: torch.dtype = torch.float32) -> None:
        """Writes all trained weights in peft's format, and the tokenizer, into an existing folder."""
        from workflow_lib.models.lora import save_adapter

        (net, _, sources), lora = self._open(), self.store.spec.training.lora
        assert lora
        names = dict.fromkeys([*get_trainable_parameters(net), *(name for name in sources if ".lora_" in name)])
        save_adapter(net, lora, {name: sources[name].read(...).to(dtype) for name in names}, folder)
        self._copy_tokenizer(folder)  # peft grows the base model's embeddings to fit the tokenizer
        if net.can_generate():
            net.generation_config.save_pretrained(folder)

    def write_provenance(self, folder: Path) -> None:
        """Patches the folder's configs for the run's task, and then records the digests of all its files."""
        run_config = self.provenance.run_config
        patch_hf_configs(folder, self.store, TASKS.parse(run_config["task"]), run_config["batching"]["cutoff_len"])
        (folder / PROVENANCE_FILE).unlink(missing_ok=True)
        self.provenance.model_copy(update={"files": digest_folder(folder)}).write(folder / PROVENANCE_FILE)

    def _open(self) -> tuple[PreTrainedModel, _Sources, _Sources]:
        """Returns the model with the checkpoint's buffers, and the sources of its starting and its trained weights."""
        net = ModelBuilder.from_store(self.store, self.device).build(with_adapter=bool(self.checkpoint)).net
        starting = get_weight_sources(net)
        if not self.checkpoint:
            return net, starting, starting
        freeze_modules(net, self.store.spec.training.freeze)
        reader = CheckpointReader(self.checkpoint)
        if not self._saved:
            if damage := find_checkpoint_damage(self.checkpoint):
                fix = "Restore it, or delete it and the later checkpoints."
                raise ShardlineError(f"{self.checkpoint} is damaged: {damage}. {fix}")
            self._saved.update(reader.get_sources())
        reader(get_persistent_buffers(net))
        names = [
            name for name, param in net.named_parameters() if param.requires_grad or weight_key(name) in self._saved
        ]
        return net, starting, starting | {name: self._saved[weight_key(name)] for name in names}

    def _write_configs(self, net: PreTrainedModel, dtype: torch.dtype, folder: Path) -> None:
        """Writes the tokenizer and the model's configs, as `save_pretrained` would for weights in `dtype`."""
        for config in filter(None, [net.config, *(getattr(net.config, name) for name in net.config.sub_configs)]):
            config.dtype = dtype
        net.config.architectures = [type(net).__name__]
        net.config.save_pretrained(folder)
        if net.can_generate():
            net.generation_config.save_pretrained(folder)
        if get_unused_encoders(net) and (processor := self.store.weights_dir / IMAGE_PROCESSOR_NAME).exists():
            copy_file(processor, folder / processor.name)
        self._copy_tokenizer(folder)

    def _copy_tokenizer(self, folder: Path) -> None:
        for name in self.store.spec.tokenizer.files:
            copy_file(self.store.tokenizer_dir / name, folder / name)


def _get_main_dtype(sources: Mapping[str, WeightSource]) -> torch.dtype:
    """Returns the dtype that most pretrained values have, or fp32 if there are none."""
    sizes = Counter({torch.float32: 0})
    for source in sources.values():
        sizes[source.dtype] += source.shape.numel() * source.is_pretrained
    return sizes.most_common(1)[0][0]
