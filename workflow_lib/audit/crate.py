"""An RO-Crate: the checkpoint and its records, with the data described and not included."""

import io
from pathlib import Path
from typing import Any

from rocrate.model import ContextEntity
from rocrate.rocrate import ROCrate

from workflow_lib.audit.card import model_card
from workflow_lib.audit.lineage import describe_stretch
from workflow_lib.audit.recipe import rebuilding_config
from workflow_lib.audit.subject import Subject
from workflow_lib.core.digests import changed_files
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_folder, partial_name
from workflow_lib.models.settings import PROVENANCE
from workflow_lib.training.provenance import Provenance

PROFILE = "https://w3id.org/ro/wfrun/process/0.5"
TERMS = "https://w3id.org/ro/terms/workflow-run/context"


def write_crate(subject: Subject, target: Path) -> None:
    """A folder, or a zip file where the name ends so."""
    made = subject.made
    if changed := changed_files(subject.folder, made.files):
        raise ShardlineError(f"{subject.folder / changed[0]} is missing or has changed. Restore it, then export.")
    crate = ROCrate()
    crate.metadata.extra_contexts.append(TERMS)
    crate.name = made.run
    crate.description = f"Step {made.step} of the Shardline training {made.identity}, and what it was made from."
    crate.root_dataset["conformsTo"] = _describe(
        crate, PROFILE, "CreativeWork", name="Process Run Crate", version="0.5"
    )

    results = [
        crate.add_file(subject.folder / name, f"model/{name}", properties={"sha256": digest})
        for name, digest in made.files.items()
    ]
    results.append(_add_text(crate, f"model/{PROVENANCE}", made.model_dump_json(indent=1), "application/json"))
    config = _add_text(crate, "config.yaml", rebuilding_config(subject, anywhere=False), "application/yaml")
    _add_text(crate, "README.md", model_card(subject), "text/markdown")
    if subject.store.steps.exists():
        crate.add_file(subject.store.steps, "steps.jsonl", properties={"encodingFormat": "application/jsonl"})
    crate.root_dataset["mentions"] = _actions(crate, made, [config], results)

    if target.suffix == ".zip":
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            crate.write_zip(draft := partial_name(target))
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    else:
        with atomic_folder(target, replace=False) as folder:
            crate.write(folder)


def _actions(crate: ROCrate, made: Provenance, inputs: list[Any], results: list[Any]) -> list[Any]:
    """One for each stretch of training, its ancestors' too."""
    for dataset in [*made.datasets, *made.selected_on]:
        for file in dataset.files:
            about = f"A raw file of {dataset.name}/{dataset.split}"
            inputs.append(
                _describe(
                    crate, f"#{file.sha256}", "CreativeWork", name=file.name, sha256=file.sha256, description=about
                )
            )
    for part, receipt in (("weights", made.weights), ("tokenizer", made.tokenizer)):
        version = {"version": receipt.commit} if receipt.commit else {}
        inputs.append(_describe(crate, f"#{made.identity}-{part}", "CreativeWork", name=receipt.name, **version))
    actions = []
    if parent := made.resumed_from or made.initialised_from:
        name = f"{parent.run} at step {parent.step}"
        inputs.append(start := _describe(crate, f"#{parent.identity}-step-{parent.step}", "CreativeWork", name=name))
        actions = _actions(crate, parent, [], [start])
    for stretch in made.own_stretches:
        software = stretch.software
        tool = _describe(
            crate,
            f"#shardline-{software.code_digest[:12]}",
            "SoftwareApplication",
            name="Shardline",
            softwareVersion=software.version,
            description=str(software),
        )
        facts = {
            "name": f"{made.run}: steps {stretch.first_step} to {stretch.last_step}",
            "description": describe_stretch(stretch),
            "startTime": stretch.began.isoformat(),
            "endTime": stretch.ended.isoformat(),
        }
        produced = results if stretch.last_step == made.step else None
        actions.append(crate.add_action(tool, f"#{made.identity}-{stretch.attempt}", inputs, produced, facts))
    return actions


def _describe(crate: ROCrate, identifier: str, kind: str, **properties: str) -> Any:
    return crate.add(ContextEntity(crate, identifier, {"@type": kind, **properties}))


def _add_text(crate: ROCrate, name: str, text: str, media_type: str) -> Any:
    return crate.add_file(io.BytesIO(text.encode()), name, properties={"encodingFormat": media_type})
