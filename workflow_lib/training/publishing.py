"""Fits an exported model's small files to other tools: transformers, its tokenizer, and peft.

It runs on the store's model when that is exported, and again on each run's copy. That run may have other settings for
prediction by now, or its model may have been exported by an earlier release.
"""

import json
from itertools import product
from pathlib import Path
from typing import Any

from workflow_lib.core.digests import digest_file
from workflow_lib.core.files import atomic_folder, copy_file, follow_umask, link_file, visible_files, write_text
from workflow_lib.models.files import OWN_MODEL_TYPE, as_config_text, most_tokens, read_config
from workflow_lib.models.settings import PROVENANCE, TokenizerReceipt
from workflow_lib.tasks.base import TaskSettings
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.store import Store

ADAPTER = "adapter"


def is_rewritten(name: str) -> bool:
    """Whether a file of a run's model may differ from the store's. The weights and the vocabulary never do."""
    return not name.endswith(".safetensors") and name != "tokenizer.json"


def present_settings(run: dict[str, Any]) -> dict[str, Any]:
    """Picks those of a run's settings that the export shows, and that can change while its training stays the same."""
    return {
        "task": run["task"],
        "model": {key: run["model"][key] for key in ("chat_template", "system_message")},
        "batching": {"cutoff_len": run["batching"]["cutoff_len"]},
    }


def publish_model(store: Store, target: Path, tokenizer: Path, task: TaskSettings, settings: dict[str, Any]) -> None:
    """Copies the store's model to a run's folder, with that run's tokenizer files and `present_settings`."""
    made, receipt = Provenance.read(store.model / PROVENANCE), TokenizerReceipt.read(tokenizer)
    for block, values in settings.items():
        made.config["runs"][made.run][block] |= values
    with atomic_folder(target) as folder:
        for name in made.files:
            if Path(name).name not in store.spec.tokenizer.files:
                # Small files are copied, so that editing one here cannot reach the store.
                (link_file if name.endswith(".safetensors") else copy_file)(store.model / name, folder / name)
        for each, name in product(filter(Path.is_dir, (folder, folder / ADAPTER)), receipt.files):
            copy_file(tokenizer.parent / name, each / name)
        if receipt.stop_ids != store.spec.tokenizer.stop_ids:
            _update(folder / "generation_config.json", eos_token_id=receipt.stop_ids)
        fit_for_other_tools(folder, store, task, settings["batching"]["cutoff_len"])
        names = (str(path.relative_to(folder)) for path in visible_files(folder))
        files = {
            name: made.files[name] if name.endswith(".safetensors") else digest_file(folder / name) for name in names
        }
        made.model_copy(update={"files": files}).write(folder / PROVENANCE)


def fit_for_other_tools(folder: Path, store: Store, task: TaskSettings, cutoff_len: int) -> None:
    """Rewrites the configs of the model, its tokenizer and its adapter, and gives the weights the others' mode."""
    spec, config = store.spec, read_config(folder)
    if not task.runs_in_transformers(spec.head):
        config |= {OWN_MODEL_TYPE: config["model_type"], "model_type": f"shardline_{task.kind}"}
    write_text(folder / "config.json", as_config_text(config))

    # A model that generates goes on past the length that it was trained on. Any other is given that much at a time.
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
