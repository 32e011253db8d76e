"""The final model. It is made from a checkpoint, so every engine exports alike."""

from workflow_lib.core.digests import digest_folder
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_folder, copy_file
from workflow_lib.models.modules import freeze
from workflow_lib.models.settings import PROVENANCE
from workflow_lib.training.assembly import add_adapter, build_model, model_tensors
from workflow_lib.training.checkpoints import CheckpointReader
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.store import Store, checkpoint_damage


def export_model(store: Store, step: int) -> None:
    """Its folder marks the run as finished. Step 0 is the base model as it is."""
    spec, source = store.spec, store.checkpoint(step)
    net = build_model(store, packed=False, with_adapter=False).net
    adapted = add_adapter(spec, net) if step else None
    if step:
        if damage := checkpoint_damage(source):
            raise ShardlineError(f"{source} is damaged: {damage}. Restore it, or delete it and the later checkpoints.")
        freeze(net, spec.training.freeze)
        CheckpointReader(source)(model_tensors(net, trained_only=bool(adapted)))
    made = Provenance.read(source / PROVENANCE) if step else None
    if not made or made.identity != store.identity:  # no step of its own was kept
        made = store.provenance(step, made.stretches if made else [], False, True, {})
    with atomic_folder(store.model, replace=False) as folder:
        if adapted:
            if all("lora_" in name for name, weight in net.named_parameters() if weight.requires_grad):
                adapted.peft_config["default"].base_model_name_or_path = spec.weights.name
                adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
                (folder / "adapter" / "README.md").unlink(missing_ok=True)  # peft's empty model card
            net = adapted.merge_and_unload()
        # transformers would give a vision model's weights their older names, under which its tower cannot find them.
        net.save_pretrained(folder, save_original_format=not spec.task.modalities)
        for name in spec.tokenizer.files:
            copy_file(store.tokenizer / name, folder / name)
        as_model = {"resumable": False, "final": True, "files": digest_folder(folder)}
        made.model_copy(update=as_model).write(folder / PROVENANCE)
