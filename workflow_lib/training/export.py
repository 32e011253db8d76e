"""The final model. It is made from a checkpoint, so every engine exports alike."""

from workflow_lib.core.digests import digest_folder
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_folder, copy_file
from workflow_lib.training.assembly import build_model, model_tensors
from workflow_lib.training.checkpoints import CheckpointReader
from workflow_lib.training.provenance import PROVENANCE, Provenance
from workflow_lib.training.store import Store, checkpoint_damage


def export_model(store: Store, step: int) -> None:
    """Its folder marks the run as finished. Step 0 is the base model as it is."""
    net, source = build_model(store, packed=False).net, store.checkpoint(step)
    if step:
        if damage := checkpoint_damage(source):
            raise ShardlineError(f"{source} is damaged: {damage}. Restore it, or delete it and the later checkpoints.")
        CheckpointReader(source)(model_tensors(net))
    stretches = Provenance.read(source / PROVENANCE).stretches if step else []
    with atomic_folder(store.model, replace=False) as folder:
        net.save_pretrained(folder)
        for name in store.spec.tokenizer.files:
            copy_file(store.tokenizer / name, folder / name)
        store.provenance(step, stretches, False, True, digest_folder(folder)).write(folder / PROVENANCE)
