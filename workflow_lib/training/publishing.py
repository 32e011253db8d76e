"""Copies a model out of its training's folder in the store, and adapts its config files to transformers and peft.

The configs are patched when the store's model is exported, and again in each run's copy. By then the run may have
other settings for prediction, or the model may have been exported by an earlier release.

The store is the folder of one training, which several runs may share. To publish is to give a run its own copy.
"""

import json
from itertools import product
from pathlib import Path
from typing import Any

from workflow_lib.core import files
from workflow_lib.core.digests import digest_file
from workflow_lib.models.files import REAL_MODEL_TYPE_KEY, format_config_json, get_max_sequence_length, read_config
from workflow_lib.models.settings import PROVENANCE_FILE, TokenizerMetadata
from workflow_lib.tasks.base import TaskSettings
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.store import RunStore

ADAPTER_DIR = "adapter"
"""The folder inside an exported model that holds its LoRA adapter."""


def is_rewritten_on_publish(name: str) -> bool:
    """Returns whether a file of a run's model may differ from the store's. The weights and the vocabulary never do."""
    return not name.endswith(".safetensors") and name != "tokenizer.json"


def select_export_settings(run_config: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings of a run that show in its published model, and can change without a new training.

    `run_config` is one run's block of the config. `publish_model` writes the result into the provenance of the run's
    copy, so a change to it reruns that copying, and `audit --verify` ignores it when it compares the two copies.
    """
    return {
        "task": run_config["task"],
        "model": {key: run_config["model"][key] for key in ("chat_template", "system_message")},
        "batching": {"cutoff_len": run_config["batching"]["cutoff_len"]},
    }


def publish_model(
    store: RunStore, target: Path, tokenizer_metadata_path: Path, task: TaskSettings, settings: dict[str, Any]
) -> None:
    """Copies the store's model to `target`, with the run's current tokenizer files and export `settings`.

    It replaces `target`. The weights are hard-linked where possible, and the provenance is updated to match the copy.
    """
    provenance = Provenance.read(store.model_dir / PROVENANCE_FILE)
    tokenizer = TokenizerMetadata.read(tokenizer_metadata_path)
    for block, values in settings.items():
        provenance.config["runs"][provenance.run][block] |= values
    weight_digests = {name: digest for name, digest in provenance.files.items() if name.endswith(".safetensors")}
    with files.atomic_folder(target) as folder:
        for name in provenance.files:
            if name in weight_digests:
                files.hardlink_or_copy(store.model_dir / name, folder / name)
            elif Path(name).name not in store.spec.tokenizer.files:
                files.copy_file(store.model_dir / name, folder / name)  # not a link, so edits cannot reach the store
        for subfolder, name in product(filter(Path.is_dir, (folder, folder / ADAPTER_DIR)), tokenizer.files):
            files.copy_file(tokenizer_metadata_path.parent / name, subfolder / name)
        if tokenizer.stop_ids != store.spec.tokenizer.stop_ids:
            _update_json_file(folder / "generation_config.json", eos_token_id=tokenizer.stop_ids)
        patch_hf_configs(folder, store, task, settings["batching"]["cutoff_len"])
        names = (str(path.relative_to(folder)) for path in files.list_visible_files(folder))
        digests = {name: weight_digests.get(name) or digest_file(folder / name) for name in names}
        provenance.model_copy(update={"files": digests}).write(folder / PROVENANCE_FILE)


def patch_hf_configs(folder: Path, store: RunStore, task: TaskSettings, cutoff_len: int) -> None:
    """Rewrites the configs of a model, its tokenizer and its adapter, and resets the weight files to the usual mode.

    `folder` may also hold an adapter alone. A model that transformers would run wrongly gets a `model_type` that
    transformers refuses to load. A tagger also gets the rule by which it splits text into words.
    """
    spec, limit = store.spec, cutoff_len
    if is_model := (folder / "config.json").exists():
        config = read_config(folder)
        if not task.runs_in_transformers(spec.head):
            config |= {REAL_MODEL_TYPE_KEY: config["model_type"], "model_type": f"shardline_{task.kind}"}
        files.atomic_write_text(folder / "config.json", format_config_json(config))
        if store.word_rule_path.exists():
            files.copy_file(store.word_rule_path, folder / store.word_rule_path.name)
    # A generative model can run past the length that it was trained on. Any other is given that much text at a time.
    if (folder / "generation_config.json").exists():
        limit = max(spec.tokenizer.max_length or get_max_sequence_length(spec.hf_config, None) or 0, cutoff_len)
    adapter = folder / ADAPTER_DIR if is_model else folder
    for subfolder in {folder, adapter}:
        _update_json_file(subfolder / "tokenizer_config.json", model_max_length=limit)
    base = _base_model_name_or_path(store)
    _update_json_file(adapter / "adapter_config.json", base_model_name_or_path=base, revision=spec.weights.commit)
    for path in files.list_visible_files(folder):
        if path.suffix == ".safetensors" and path.stat().st_uid == folder.stat().st_uid:
            files.reset_mode_to_umask(path)


def _base_model_name_or_path(store: RunStore) -> str:
    """Returns a name from which peft loads exactly the weights that the adapter was trained on."""
    weights = store.spec.weights
    if weights.commit:
        return weights.name
    if weights.identity:  # another run's model, whose own folder changes when that run is trained again
        return str(store.weights_dir.resolve())
    return str(Path(store.spec.location.project, weights.name))


def _update_json_file(path: Path, **values: Any) -> None:
    """Sets top-level keys in a JSON file, if the file exists."""
    if path.exists():
        content = json.loads(path.read_bytes()) | values
        files.atomic_write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")
