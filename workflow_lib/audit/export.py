"""Writes a checkpoint or a final model to a folder of the user's, with its model card and provenance.

The store is the folder of the training, which has the checkpoints and the base model.
"""

from dataclasses import replace
from pathlib import Path

import torch

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.audit.model_card import render_model_card
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_folder, atomic_write_text, copy_file, list_dir
from workflow_lib.models.settings import MODEL_CARD_FILE, PROVENANCE_FILE, is_checkpoint
from workflow_lib.training.distributed import DTYPES, resolve_device_type
from workflow_lib.training.export import ModelExporter
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.settings import Precision
from workflow_lib.training.store import find_checkpoint_damage


def export_checkpoint(subject: AuditedCheckpoint, target: Path, dtype: Precision | None, as_adapter: bool) -> None:
    """Writes the model, or only its LoRA adapter, to a new or empty folder. By default the dtype is the base's."""
    if target.exists() and (not target.is_dir() or list_dir(target)):
        raise ShardlineError(f"{target} exists, and is no empty folder. Remove it, or give another name.")
    with atomic_folder(target.resolve()) as folder:
        if subject.provenance.is_model and not (dtype or as_adapter):
            _copy_model(subject, folder)
        else:
            _write_from_checkpoint(subject, folder, DTYPES[dtype] if dtype else None, as_adapter)
        exported = replace(subject, provenance=Provenance.read(folder / PROVENANCE_FILE))
        atomic_write_text(folder / MODEL_CARD_FILE, render_model_card(exported))


def _copy_model(subject: AuditedCheckpoint, folder: Path) -> None:
    if damage := find_checkpoint_damage(subject.folder):
        raise ShardlineError(f"{subject.folder} is damaged: {damage}. Run `snakemake` to restore it.")
    for name in [*subject.provenance.files, PROVENANCE_FILE]:
        copy_file(subject.folder / name, folder / name)


def _write_from_checkpoint(
    subject: AuditedCheckpoint, folder: Path, dtype: torch.dtype | None, as_adapter: bool
) -> None:
    store, provenance = subject.store, subject.provenance
    if not store.spec_path.exists():
        raise ShardlineError(
            f"{store.root}, which has the base model, is out of reach. Set `store` to where it is now."
        )
    checkpoint = store.checkpoint_dir(provenance.step) if provenance.is_model else subject.folder
    if not provenance.step:
        raise ShardlineError("The run trained no step, so it has only its base model. Leave out --dtype and --adapter.")
    if not is_checkpoint(checkpoint):
        fix = "Leave out --dtype and --adapter, to copy the model as it is."
        raise ShardlineError(f"There is no {checkpoint}, which would have the weights in full precision. {fix}")
    device = torch.device(resolve_device_type("auto", 1, False))
    exporter = ModelExporter.for_checkpoint(checkpoint, store, device)
    # A run's model has the run's present settings for prediction, and its present chat template.
    exporter = replace(exporter, provenance=exporter.provenance.model_copy(update={"config": provenance.config}))
    if not as_adapter:
        exporter.write(folder, dtype)
    elif why := exporter.explain_no_adapter():
        raise ShardlineError(f"There is no adapter to export, since {why}. Leave out --adapter.")
    else:
        exporter.write_adapter(folder, dtype or torch.float32)
    current = [
        name for name in provenance.files if name.startswith(("tokenizer", "chat_template", "generation_config"))
    ]
    for name in current:
        copy_file(subject.folder / name, folder / name)
    if current or as_adapter:
        exporter.write_provenance(folder)
