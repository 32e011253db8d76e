"""An RO-Crate: the checkpoint and its records, with the data described and not included."""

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
WORKFLOW_RUN_CONTEXT_URL = "https://w3id.org/ro/terms/workflow-run/context"


def write_ro_crate(checkpoint: AuditedCheckpoint, target: Path) -> None:
    """A folder, or a zip file where the name ends so."""
    made = checkpoint.provenance
    if changed := find_changed_files(checkpoint.folder, made.files):
        raise ShardlineError(f"{checkpoint.folder / changed[0]} is missing or has changed. Restore it, then export.")
    crate = ROCrate()
    crate.metadata.extra_contexts.append(WORKFLOW_RUN_CONTEXT_URL)
    crate.name = made.run
    crate.description = f"Step {made.step} of the Shardline training {made.identity}, and what it was made from."
    crate.root_dataset["conformsTo"] = _add_entity(
        crate, PROCESS_RUN_PROFILE_URL, "CreativeWork", name="Process Run Crate", version="0.5"
    )

    results = [
        crate.add_file(checkpoint.folder / name, f"model/{name}", properties={"sha256": digest})
        for name, digest in made.files.items()
    ]
    results.append(_add_text(crate, f"model/{PROVENANCE_FILE}", made.model_dump_json(indent=1), "application/json"))
    config = _add_text(
        crate, "config.yaml", build_reproduction_config(checkpoint, full_paths=False), "application/yaml"
    )
    _add_text(crate, "README.md", render_model_card(checkpoint), "text/markdown")
    if checkpoint.store.step_log_path.exists():
        crate.add_file(
            checkpoint.store.step_log_path, "steps.jsonl", properties={"encodingFormat": "application/jsonl"}
        )
    crate.root_dataset["mentions"] = _add_training_actions(crate, made, [config], results)

    if target.suffix == ".zip":
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            crate.write_zip(draft := make_partial_path(target))
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    else:
        with atomic_folder(target, replace=False) as folder:
            crate.write(folder)


def _add_training_actions(crate: ROCrate, made: Provenance, inputs: list[Any], results: list[Any]) -> list[Any]:
    """One for each stretch of training, its ancestors' too."""
    for dataset in [*made.datasets, *made.selected_on]:
        for file in dataset.files:
            about = f"A raw file of {dataset.name}/{dataset.split}"
            inputs.append(
                _add_entity(
                    crate, f"#{file.sha256}", "CreativeWork", name=file.name, sha256=file.sha256, description=about
                )
            )
    for part, receipt in (("weights", made.weights), ("tokenizer", made.tokenizer)):
        version = {"version": receipt.commit} if receipt.commit else {}
        inputs.append(_add_entity(crate, f"#{made.identity}-{part}", "CreativeWork", name=receipt.name, **version))
    actions = []
    if parent := made.resumed_from or made.initialised_from:
        name = f"{parent.run} at step {parent.step}"
        inputs.append(start := _add_entity(crate, f"#{parent.identity}-step-{parent.step}", "CreativeWork", name=name))
        actions = _add_training_actions(crate, parent, [], [start])
    for stretch in made.segments_since_parent:
        software = stretch.software
        tool = _add_entity(
            crate,
            f"#shardline-{software.code_digest[:12]}",
            "SoftwareApplication",
            name="Shardline",
            softwareVersion=software.version,
            description=str(software),
        )
        facts = {
            "name": f"{made.run}: steps {stretch.first_step} to {stretch.last_step}",
            "description": describe_segment(stretch),
            "startTime": stretch.began.isoformat(),
            "endTime": stretch.ended.isoformat(),
        }
        produced = results if stretch.last_step == made.step else None
        actions.append(crate.add_action(tool, f"#{made.identity}-{stretch.attempt}", inputs, produced, facts))
    return actions


def _add_entity(crate: ROCrate, identifier: str, kind: str, **properties: str) -> Any:
    return crate.add(ContextEntity(crate, identifier, {"@type": kind, **properties}))


def _add_text(crate: ROCrate, name: str, text: str, media_type: str) -> Any:
    return crate.add_file(io.BytesIO(text.encode()), name, properties={"encodingFormat": media_type})
