"""Exports a checkpoint as an RO-Crate, with its config, model card and step log. Data is described, not included."""

import io
from pathlib import Path
from typing import Any

from rocrate.model import ContextEntity
from rocrate.rocrate import ROCrate

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.audit.lineage import describe_segment
from workflow_lib.audit.model_card import render_model_card
from workflow_lib.audit.reproduce import build_reproduction_config
from workflow_lib.core.digests import find_changed_files
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_folder, make_partial_path
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.training.provenance import Provenance

PROCESS_RUN_PROFILE_URL = "https://w3id.org/ro/wfrun/process/0.5"
"""The RO-Crate profile that the crate conforms to."""
WORKFLOW_RUN_CONTEXT_URL = "https://w3id.org/ro/terms/workflow-run/context"
"""The JSON-LD context that defines the profile's terms, such as `sha256`."""


def write_ro_crate(checkpoint: AuditedCheckpoint, target: Path) -> None:
    """Writes the crate as a folder, or as a zip file if `target` ends in .zip. Raises if the checkpoint has changed.

    An existing zip file is replaced. An existing folder that is not empty is kept, and the new crate is discarded.
    """
    provenance, folder, digests = checkpoint.provenance, checkpoint.folder, checkpoint.provenance.files
    if changed := find_changed_files(folder, digests):
        raise ShardlineError(f"{folder / changed[0]} is missing or has changed. Restore it, then export.")
    crate, step, identity = ROCrate(), provenance.step, provenance.identity
    crate.metadata.extra_contexts.append(WORKFLOW_RUN_CONTEXT_URL)
    crate.name = provenance.run
    crate.description = f"Step {step} of the Shardline training {identity}, and what it was made from."
    crate.root_dataset["conformsTo"] = _add_entity(crate, PROCESS_RUN_PROFILE_URL, "Process Run Crate", version="0.5")

    results = [crate.add_file(folder / name, f"model/{name}", properties={"sha256": digests[name]}) for name in digests]
    provenance_json = provenance.model_dump_json(indent=1)
    results.append(_add_text(crate, f"model/{PROVENANCE_FILE}", provenance_json, "application/json"))
    config_yaml = build_reproduction_config(checkpoint, full_paths=False)
    config = _add_text(crate, "config.yaml", config_yaml, "application/yaml")
    _add_text(crate, "README.md", render_model_card(checkpoint), "text/markdown")
    if (step_log := checkpoint.store.step_log_path).exists():
        crate.add_file(step_log, "steps.jsonl", properties={"encodingFormat": "application/jsonl"})
    crate.root_dataset["mentions"] = _add_training_actions(crate, provenance, [config], results)

    if target.suffix == ".zip":
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = make_partial_path(target)
        try:
            crate.write_zip(partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    else:
        with atomic_folder(target, replace=False) as partial:
            crate.write(partial)


def _add_training_actions(crate: ROCrate, provenance: Provenance, inputs: list[Any], results: list[Any]) -> list[Any]:
    """Adds and returns a CreateAction for each segment of the training, and of its ancestors' trainings."""
    identity, actions = provenance.identity, list[Any]()
    for dataset in [*provenance.datasets, *provenance.selected_on]:
        about = f"A raw file of {dataset.name}/{dataset.split}"
        for file in dataset.files:
            inputs.append(_add_entity(crate, f"#{file.sha256}", file.name, sha256=file.sha256, description=about))
    for part, fetched in (("weights", provenance.weights), ("tokenizer", provenance.tokenizer)):
        version = {"version": fetched.commit} if fetched.commit else {}
        inputs.append(_add_entity(crate, f"#{identity}-{part}", fetched.name, **version))
    if parent := provenance.resumed_from or provenance.initialised_from:
        start = _add_entity(crate, f"#{parent.identity}-step-{parent.step}", f"{parent.run} at step {parent.step}")
        inputs.append(start)
        actions = _add_training_actions(crate, parent, [], [start])
    for segment in provenance.segments_since_parent:
        software = segment.software
        details = {"@type": "SoftwareApplication", "softwareVersion": software.version, "description": str(software)}
        tool = _add_entity(crate, f"#shardline-{software.code_digest[:12]}", "Shardline", **details)
        properties = {
            "name": f"{provenance.run}: steps {segment.first_step} to {segment.last_step}",
            "description": describe_segment(segment),
            "startTime": segment.began.isoformat(),
            "endTime": segment.ended.isoformat(),
        }
        produced = results if segment.last_step == provenance.step else None
        actions.append(crate.add_action(tool, f"#{identity}-{segment.attempt}", inputs, produced, properties))
    return actions


def _add_entity(crate: ROCrate, identifier: str, name: str, /, **properties: str) -> Any:
    """Describes something that is not a file of the crate. It is a CreativeWork unless `@type` is given."""
    return crate.add(ContextEntity(crate, identifier, {"@type": "CreativeWork", "name": name, **properties}))


def _add_text(crate: ROCrate, name: str, text: str, media_type: str) -> Any:
    return crate.add_file(io.BytesIO(text.encode()), name, properties={"encodingFormat": media_type})
