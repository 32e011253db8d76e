"""Fits an exported model's small files to other tools: transformers, its tokenizer, and peft.

It runs on the store's model when that is exported, and again on each run's copy. The copy may predict in another way,
or be of a model that an earlier release exported.
"""

import json
from pathlib import Path
from typing import Any

from workflow_lib.core.digests import digest_file
from workflow_lib.core.files import atomic_folder, copy_file, follow_umask, link_file, visible_files, write_text
from workflow_lib.models.files import OWN_MODEL_TYPE, as_config_text, most_tokens, read_config
from workflow_lib.models.settings import PROVENANCE
from workflow_lib.tasks.base import TaskSettings
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.store import Store

ADAPTER = "adapter"
REWRITTEN = (
    "config.json",
    "tokenizer_config.json",
    f"{ADAPTER}/adapter_config.json",
    f"{ADAPTER}/tokenizer_config.json",
)


def publish_model(store: Store, target: Path, task: TaskSettings, recorded_task: dict[str, Any]) -> None:
    """Copies the store's model to a run's folder, with that run's task in its provenance."""
    made = Provenance.read(store.model / PROVENANCE)
    made.config["runs"][made.run]["task"] = recorded_task
    with atomic_folder(target) as folder:
        for path in visible_files(store.model):
            # Small files are copied, so that editing one here cannot reach the store.
            (link_file if path.suffix == ".safetensors" else copy_file)(path, folder / path.relative_to(store.model))
        fit_for_other_tools(folder, store, task)
        rewritten = {name: digest_file(folder / name) for name in REWRITTEN if name in made.files}
        made.model_copy(update={"files": made.files | rewritten}).write(folder / PROVENANCE)


def fit_for_other_tools(folder: Path, store: Store, task: TaskSettings) -> None:
    """Rewrites the files in `REWRITTEN`, and lets those read the weights who can read the rest."""
    spec, config = store.spec, read_config(folder)
    if not task.runs_in_transformers(spec.head):
        config |= {OWN_MODEL_TYPE: config["model_type"], "model_type": f"shardline_{task.kind}"}
    write_text(folder / "config.json", as_config_text(config))

    # A model that generates goes on past the length that it was trained on. Any other is given that much at a time.
    cutoff_len = spec.config["runs"][spec.run]["batching"]["cutoff_len"]
    longest = spec.tokenizer.max_length or most_tokens(config, None) or cutoff_len
    limit = max(longest, cutoff_len) if (folder / "generation_config.json").exists() else cutoff_len
    for each in (folder, folder / ADAPTER):
        _update(each / "tokenizer_config.json", model_max_length=limit)
    _update(
        folder / ADAPTER / "adapter_config.json", base_model_name_or_path=_base(store), revision=spec.weights.commit
    )
    for path in visible_files(folder):
        if path.suffix == ".safetensors" and path.stat().st_uid == folder.stat().st_uid:
            follow_umask(path)


def _base(store: Store) -> str:
    """Returns a name from which peft loads the very weights that the adapter was trained on."""
    weights = store.spec.weights
    if weights.commit:
        return weights.name
    if weights.identity:  # another run's model, whose own folder changes when that run is trained anew
        return str(store.weights.resolve())
    return str(Path(store.spec.location.project, weights.name))


def _update(path: Path, **values: Any) -> None:
    if path.exists():
        write_text(path, json.dumps(json.loads(path.read_bytes()) | values, indent=2, ensure_ascii=False) + "\n")
