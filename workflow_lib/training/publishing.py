"""Fits an exported model's small files to other tools: transformers, its tokenizer, and peft.

It runs on the store's model when that is exported, and again on each run's copy. That run may have other settings for
prediction by now, or its model may have been exported by an earlier release.
"""

import json
from itertools import product
from pathlib import Path
from typing import Any

from workflow_lib.core.digests import digest_file
from workflow_lib.core.files import (
    atomic_folder,
    atomic_write_text,
    copy_file,
    hardlink_or_copy,
    list_visible_files,
    reset_mode_to_umask,
)
from workflow_lib.models.files import REAL_MODEL_TYPE_KEY, format_config_json, get_max_sequence_length, read_config
from workflow_lib.models.settings import PROVENANCE_FILE, TokenizerMetadata
from workflow_lib.tasks.base import TaskSettings
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.store import RunStore

ADAPTER_DIR = "adapter"


def is_rewritten_on_publish(name: str) -> bool:
    """Whether a file of a run's model may differ from the store's. The weights and the vocabulary never do."""
    return not name.endswith(".safetensors") and name != "tokenizer.json"


def select_export_settings(run_config: dict[str, Any]) -> dict[str, Any]:
    """Picks those of a run's settings that the export shows, and that can change while its training stays the same."""
    return {
        "task": run_config["task"],
        "model": {key: run_config["model"][key] for key in ("chat_template", "system_message")},
        "batching": {"cutoff_len": run_config["batching"]["cutoff_len"]},
    }


def publish_model(
    store: RunStore, target: Path, tokenizer_metadata_path: Path, task: TaskSettings, settings: dict[str, Any]
) -> None:
    """Copies the store's model to a run's folder, with that run's tokenizer files and `present_settings`."""
    made, receipt = Provenance.read(store.model_dir / PROVENANCE_FILE), TokenizerMetadata.read(tokenizer_metadata_path)
    for block, values in settings.items():
        made.config["runs"][made.run][block] |= values
    with atomic_folder(target) as folder:
        for name in made.files:
            if Path(name).name not in store.spec.tokenizer.files:
                # Small files are copied, so that editing one here cannot reach the store.
                (hardlink_or_copy if name.endswith(".safetensors") else copy_file)(
                    store.model_dir / name, folder / name
                )
        for each, name in product(filter(Path.is_dir, (folder, folder / ADAPTER_DIR)), receipt.files):
            copy_file(tokenizer_metadata_path.parent / name, each / name)
        if receipt.stop_ids != store.spec.tokenizer.stop_ids:
            _update_json_file(folder / "generation_config.json", eos_token_id=receipt.stop_ids)
        patch_hf_configs(folder, store, task, settings["batching"]["cutoff_len"])
        names = (str(path.relative_to(folder)) for path in list_visible_files(folder))
        files = {
            name: made.files[name] if name.endswith(".safetensors") else digest_file(folder / name) for name in names
        }
        made.model_copy(update={"files": files}).write(folder / PROVENANCE_FILE)


def patch_hf_configs(folder: Path, store: RunStore, task: TaskSettings, cutoff_len: int) -> None:
    """Rewrites the configs of the model, its tokenizer and its adapter, and gives the weights the others' mode."""
    spec, config = store.spec, read_config(folder)
    if not task.runs_in_transformers(spec.head):
        config |= {REAL_MODEL_TYPE_KEY: config["model_type"], "model_type": f"shardline_{task.kind}"}
    atomic_write_text(folder / "config.json", format_config_json(config))

    # A model that generates goes on past the length that it was trained on. Any other is given that much at a time.
    longest = spec.tokenizer.max_length or get_max_sequence_length(config, None) or cutoff_len
    limit = max(longest, cutoff_len) if (folder / "generation_config.json").exists() else cutoff_len
    for each in (folder, folder / ADAPTER_DIR):
        _update_json_file(each / "tokenizer_config.json", model_max_length=limit)
    _update_json_file(
        folder / ADAPTER_DIR / "adapter_config.json",
        base_model_name_or_path=_base_model_name_or_path(store),
        revision=spec.weights.commit,
    )
    for path in list_visible_files(folder):
        if path.suffix == ".safetensors" and path.stat().st_uid == folder.stat().st_uid:
            reset_mode_to_umask(path)


def _base_model_name_or_path(store: RunStore) -> str:
    """Returns a name from which peft loads the very weights that the adapter was trained on."""
    weights = store.spec.weights
    if weights.commit:
        return weights.name
    if weights.identity:  # another run's model, whose own folder changes when that run is trained anew
        return str(store.weights_dir.resolve())
    return str(Path(store.spec.location.project, weights.name))


def _update_json_file(path: Path, **values: Any) -> None:
    if path.exists():
        atomic_write_text(path, json.dumps(json.loads(path.read_bytes()) | values, indent=2, ensure_ascii=False) + "\n")
