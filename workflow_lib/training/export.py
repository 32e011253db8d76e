"""Exports the final model in transformers' format. It is made from a checkpoint, so all engines export alike.

The store is the folder that holds one training's inputs, checkpoints and final model.
"""

import logging
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from workflow_lib.core.digests import digest_folder
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_folder, copy_file
from workflow_lib.models.modules import freeze_modules
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.tasks.base import TASKS
from workflow_lib.training.builders import apply_lora, build_model, get_model_state
from workflow_lib.training.checkpoints import CheckpointReader
from workflow_lib.training.publishing import ADAPTER_DIR, patch_hf_configs
from workflow_lib.training.store import RunStore, find_checkpoint_damage

log = logging.getLogger(__name__)


def export_model(store: RunStore, step: int) -> None:
    """Writes a step's weights to the store's model folder, which marks the training as finished.

    Step 0 exports the base model. A LoRA adapter is merged in, and is also saved by itself where peft can load it.
    """
    spec, source = store.spec, store.checkpoint_dir(step)
    net = build_model(store, packed=False, with_adapter=False).net
    peft_model = apply_lora(net, spec.training.lora, spec.head, spec.tokenizer) if step else None
    if step:
        if damage := find_checkpoint_damage(source):
            raise ShardlineError(f"{source} is damaged: {damage}. Restore it, or delete it and the later checkpoints.")
        freeze_modules(net, spec.training.freeze)
        CheckpointReader(source)(get_model_state(net, trainable_only=bool(peft_model)))
    provenance = store.read_provenance(step) if step else None
    if not provenance or provenance.identity != store.identity:  # the weights are the base model's or the parent's
        provenance = store.build_provenance(step, provenance.stretches if provenance else [], False, True, {})
    with atomic_folder(store.model_dir, replace=False) as folder:
        if peft_model:
            _export_adapter(peft_model, store, folder / ADAPTER_DIR)
            net = peft_model.merge_and_unload()
        # transformers would give a vision model's weights their older names, under which its tower cannot find them.
        net.save_pretrained(folder, save_original_format=not spec.task.modalities)
        for name in spec.tokenizer.files:
            copy_file(store.tokenizer_dir / name, folder / name)
        run_config = provenance.run_config
        patch_hf_configs(folder, store, TASKS.parse(run_config["task"]), run_config["batching"]["cutoff_len"])
        update = {"resumable": False, "final": True, "files": digest_folder(folder)}
        provenance.model_copy(update=update).write(folder / PROVENANCE_FILE)


def _export_adapter(peft_model: Any, store: RunStore, folder: Path) -> None:
    """Saves all trained weights in peft's format, unless peft could not rebuild the model from them and its base."""
    spec = store.spec
    changes = [key for key in spec.overrides if not any(word in key for word in ("drop", "router"))]
    if spec.task.modalities or not spec.task.runs_in_transformers(spec.head) or changes:
        why = f"the base model lacks model.overrides.{changes[0]}" if changes else "peft cannot build this task's model"
        log.warning("The export is the merged model alone, with no adapter: %s.", why)
        return
    peft_model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # peft's empty model card
    # A new head and grown embeddings go under their own names, where peft loads them beside the adapter's matrices.
    extras = {name: p.detach() for name, p in peft_model.named_parameters() if p.requires_grad and "lora_" not in name}
    if extras:
        path = folder / "adapter_model.safetensors"
        save_file({name: tensor.clone() for name, tensor in load_file(path).items()} | extras, path, {"format": "pt"})
    for name in spec.tokenizer.files:  # peft grows the base model's embeddings to fit the tokenizer
        copy_file(store.tokenizer_dir / name, folder / name)
