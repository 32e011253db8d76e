"""The final model. It is made from a checkpoint, so every engine exports alike."""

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
from workflow_lib.training.builders import add_run_adapter, build_model, get_model_state
from workflow_lib.training.checkpoints import CheckpointReader
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.publishing import ADAPTER_DIR, patch_hf_configs
from workflow_lib.training.store import RunStore, find_checkpoint_damage

log = logging.getLogger(__name__)


def export_model(store: RunStore, step: int) -> None:
    """Its folder marks the run as finished. Step 0 is the base model as it is."""
    spec, source = store.spec, store.checkpoint_dir(step)
    net = build_model(store, packed=False, with_adapter=False).net
    adapted = add_run_adapter(spec, net) if step else None
    if step:
        if damage := find_checkpoint_damage(source):
            raise ShardlineError(f"{source} is damaged: {damage}. Restore it, or delete it and the later checkpoints.")
        freeze_modules(net, spec.training.freeze)
        CheckpointReader(source)(get_model_state(net, trainable_only=bool(adapted)))
    made = Provenance.read(source / PROVENANCE_FILE) if step else None
    if not made or made.identity != store.identity:  # no step of its own was kept
        made = store.build_provenance(step, made.stretches if made else [], False, True, {})
    with atomic_folder(store.model_dir, replace=False) as folder:
        if adapted:
            _export_adapter(adapted, store, folder / ADAPTER_DIR)
            net = adapted.merge_and_unload()
        # transformers would give a vision model's weights their older names, under which its tower cannot find them.
        net.save_pretrained(folder, save_original_format=not spec.task.modalities)
        for name in spec.tokenizer.files:
            copy_file(store.tokenizer_dir / name, folder / name)
        patch_hf_configs(folder, store, TASKS.parse(made.run_config["task"]), made.run_config["batching"]["cutoff_len"])
        as_model = {"resumable": False, "final": True, "files": digest_folder(folder)}
        made.model_copy(update=as_model).write(folder / PROVENANCE_FILE)


def _export_adapter(adapted: Any, store: RunStore, folder: Path) -> None:
    """Saves all that was trained in peft's format, where peft can rebuild the model from that and its base."""
    spec = store.spec
    changes = [key for key in spec.overrides if not any(word in key for word in ("drop", "router"))]
    if spec.task.modalities or not spec.task.runs_in_transformers(spec.head) or changes:
        why = f"the base model lacks model.overrides.{changes[0]}" if changes else "peft cannot build this task's model"
        log.warning("The export is the merged model alone, with no adapter: %s.", why)
        return
    adapted.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # peft's empty model card
    # A new head and grown embeddings go under their own names, where peft loads them beside the adapter's matrices.
    others = {name: w.detach() for name, w in adapted.named_parameters() if w.requires_grad and "lora_" not in name}
    if others:
        weights = folder / "adapter_model.safetensors"
        save_file({name: w.clone() for name, w in load_file(weights).items()} | others, weights, {"format": "pt"})
    for name in spec.tokenizer.files:  # peft grows the base's embeddings to fit it
        copy_file(store.tokenizer_dir / name, folder / name)
