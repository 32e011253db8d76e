"""Writes a checkpoint or a final model to a folder of the user's, with its model card and provenance.

The store is the folder of the training, which has the checkpoints and the base model.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.audit.model_card import render_model_card
from workflow_lib.config.run_settings import DataSettings
from workflow_lib.core.digests import digest_file
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.extras import missing_extra_message
from workflow_lib.core.files import atomic_folder, atomic_write_text, copy_file, list_dir, list_visible_files
from workflow_lib.core.formatting import format_score
from workflow_lib.core.records import Record
from workflow_lib.formats.source_splits import find_validation_split
from workflow_lib.models.settings import MODEL_CARD_FILE, PROVENANCE_FILE, is_checkpoint
from workflow_lib.scoring.calibration import CALIBRATION_FILE, Calibration
from workflow_lib.shards.manifest import MANIFEST_FILE
from workflow_lib.shards.tars import read_split
from workflow_lib.training.distributed import DTYPES, resolve_device_type
from workflow_lib.training.export import ModelExporter
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.settings import Precision, ValidationSettings
from workflow_lib.training.store import find_checkpoint_damage

OnnxPrecision = Literal["fp32", "int8"]

log = logging.getLogger(__name__)


class QuantizationCost(NamedTuple):
    """Holds the primary metric of an ONNX export on one validation split, before and after it was quantised."""

    split: str
    metric: str
    fp32: float
    int8: float
    lacks_context: bool = False
    """Whether the model was trained with `task.context`, which the export's script does not give a sentence."""

    def __str__(self) -> str:
        before, after = (format_score(self.metric, value) for value in (self.fp32, self.int8))
        note = ", both without the `context` that the run's own scores have" if self.lacks_context else ""
        return f"On {self.split}, {self.metric} is {after} in int8 and {before} in fp32{note}."


def export_checkpoint(
    subject: AuditedCheckpoint, target: Path, dtype: Precision | None, as_adapter: bool, onnx: OnnxPrecision | None
) -> list[QuantizationCost]:
    """Writes the model, or only its LoRA adapter, to a new or empty folder. By default the dtype is the base's.

    With `onnx`, the folder also gets an ONNX graph in that precision. Returns what int8 costs on each validation split.
    """
    if target.exists() and (not target.is_dir() or list_dir(target)):
        raise ShardlineError(f"{target} exists, and is no empty folder. Remove it, or give another name.")
    if onnx:
        _check_onnx_export(subject)
    with atomic_folder(target.resolve()) as folder:
        if subject.provenance.is_model and not (dtype or as_adapter):
            _copy_model(subject, folder)
        else:
            _write_from_checkpoint(subject, folder, DTYPES[dtype] if dtype else None, as_adapter)
        provenance = Provenance.read(folder / PROVENANCE_FILE)
        if calibration := Calibration.find(subject.folder, provenance.identity, provenance.step):
            calibration.write(folder / CALIBRATION_FILE)
        costs = _add_onnx(subject, folder, onnx) if onnx else []
        added = {str(path.relative_to(folder)) for path in list_visible_files(folder)} - {
            *provenance.files,
            PROVENANCE_FILE,
        }
        digests = provenance.files | {name: digest_file(folder / name) for name in sorted(added)}
        (provenance := provenance.model_copy(update={"files": digests})).write(folder / PROVENANCE_FILE)
        card = render_model_card(replace(subject, provenance=provenance), list(map(str, costs)))
        atomic_write_text(folder / MODEL_CARD_FILE, card)
    return costs


def _check_onnx_export(subject: AuditedCheckpoint) -> None:
    if (kind := subject.provenance.run_config["task"]["kind"]) not in ("ner", "classification"):
        raise ShardlineError(
            f"Only `ner` and `classification` go into ONNX, and the task is `{kind}`. Leave out --onnx."
        )
    if missing := [name for name in ("onnx", "onnxruntime", "onnxscript") if not find_spec(name)]:
        raise ShardlineError(f"{missing_extra_message(missing[0], 'onnx')}.")
    if "model.onnx" in subject.provenance.files:
        raise ShardlineError(f"{subject.folder} is an ONNX export already. Name the run or the checkpoint instead.")


def _add_onnx(subject: AuditedCheckpoint, folder: Path, precision: OnnxPrecision) -> list[QuantizationCost]:
    from workflow_lib.inference.onnx.export import quantize, write_onnx
    from workflow_lib.inference.onnx.scoring import score_export

    write_onnx(folder)
    if precision == "fp32":
        return []
    if not (splits := dict(_read_validation_splits(subject))):
        log.warning("What int8 costs is not measured, since the shards of no validation split are here.")
    before = {name: score_export(folder, records) for name, records in splits.items()}
    quantize(folder)
    after = {name: score_export(folder, records)[1] for name, records in splits.items()}
    lacks_context = bool(subject.provenance.run_config["task"].get("context"))
    return [QuantizationCost(name, *before[name], after[name], lacks_context) for name in splits]


def _read_validation_splits(subject: AuditedCheckpoint) -> Iterator[tuple[str, list[Record]]]:
    run, layout = subject.provenance.run_config, subject.layout
    wanted = ValidationSettings(**run.get("validation") or {}).split
    for dataset in DataSettings(**run["data"]).all_datasets:
        names = [path.name for path in list_dir(layout.dataset_dir(dataset)) if (path / MANIFEST_FILE).exists()]
        if split := find_validation_split(wanted, names):
            yield f"{dataset}/{split}", list(read_split(layout.shards_dir(dataset, split)))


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
