"""Fetches a model's weights and tokenizer from the Hugging Face hub, or from a folder, into `results/`."""

import glob
import json
import logging
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
import yaml
from huggingface_hub import metadata_load, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from transformers import AutoTokenizer

from workflow_lib.core.digests import digest_file, digest_folder
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_folder, atomic_write_text, copy_file, hardlink_or_copy
from workflow_lib.models import files, settings
from workflow_lib.models.auto_config import load_config
from workflow_lib.models.pickled_weights import convert_to_safetensors
from workflow_lib.models.plugins import MODELS
from workflow_lib.models.settings import FetchMetadata, ModelSource, TokenizerMetadata, TokenizerSource, WeightsMetadata
from workflow_lib.models.tokenizer import get_special_tokens, get_special_tokens_map

UNLIMITED_LENGTH = 10**9
"""A tokenizer whose `model_max_length` is at least this is taken to have no length limit."""

log = logging.getLogger(__name__)


class UnknownModelType(ShardlineError):
    """Raised for a `model_type` that neither transformers nor a plugin has registered."""


def fetch_weights(
    source: ModelSource, target: Path, get_pin_path: Callable[[str], Path], trained_model_dir: Path | None
) -> WeightsMetadata:
    """Puts a model's config and weights, any vision model and their metadata in `target`, and returns the metadata.

    `get_pin_path` maps a source's `revision_slug` to the file that pins its hub commit. The first fetch from the hub
    writes that file, and later fetches use its commit.

    Pickled weights are converted to safetensors.

    If the source is another run or a checkpoint, `trained_model_dir` is the folder of its export, and else None.
    """
    with atomic_folder(target) as folder:
        commit, config = _fetch_model_files(source, folder, get_pin_path(source.revision_slug), trained_model_dir)
        config, vision_metadata = files.merge_text_config(config), None
        if vision := source.vision:
            vision_dir = folder / settings.VISION_SUBFOLDER
            vision_commit, vision_config = _fetch_model_files(vision, vision_dir, get_pin_path(vision.revision_slug))
            config[settings.VISION_SUBFOLDER] = _describe_vision_model(vision_dir, vision.name, sorted(vision_config))
            read_from = _digest_source_files(vision, digest_folder(vision_dir))
            vision_metadata = FetchMetadata(name=vision.name, commit=vision_commit, files={}, read_from=read_from)
        digests, origin = digest_folder(folder), trained_model_dir or Path(source.name)
        top_level = {name: digest for name, digest in digests.items() if "/" not in name}
        provenance = _read_provenance(origin, top_level) if source.pretrained and not commit else None
        metadata = WeightsMetadata(
            name=source.name,
            commit=commit,
            identity=provenance and provenance["identity"],
            files=digests,
            read_from={} if trained_model_dir else _digest_source_files(source, top_level),
            license=None if trained_model_dir else _read_license(source, get_pin_path(source.revision_slug)),
            vision=vision_metadata,
            config=config,
            provenance=provenance,
        )
        metadata.write(folder / settings.METADATA_FILE)
    return metadata


def _digest_source_files(source: ModelSource, fetched: dict[str, str]) -> dict[str, str]:
    """Returns the digests of a model folder's files by path. Those of unchanged copies are taken from `fetched`."""
    if not source.is_folder:
        return {}
    folder = Path(source.name)
    paths = files.list_model_files(folder, files.CONFIG_FILES)
    paths += find_weight_files(source.name, folder) if source.pretrained else []
    copies = fetched.keys() - {"config.json"}  # the fetched copy of an export's config may have another `model_type`
    return {str(path): fetched[path.name] if path.name in copies else digest_file(path) for path in sorted(paths)}


def _read_license(source: ModelSource, pin_path: Path) -> str | None:
    """Returns the licence in the model's card, if it has one. The card is not kept, since it decides no result."""
    card = _resolve_snapshot(source, [settings.MODEL_CARD_FILE], pin_path)[0] / settings.MODEL_CARD_FILE
    with suppress(OSError, ValueError, yaml.YAMLError):
        header = metadata_load(card) or {}
        name = header.get("license_name") or header.get("license")
        return ", ".join(map(str, name)) if isinstance(name, list) else name and str(name)
    return None


def _key_by_source_path(source: ModelSource, digests: dict[str, str]) -> dict[str, str]:
    """Returns the digests keyed by each file's path in the source folder, or nothing if the source is no folder."""
    return {str(Path(source.name, name)): digest for name, digest in digests.items()} if source.is_folder else {}


def _read_provenance(origin: Path, digests: dict[str, str]) -> dict[str, Any] | None:
    """Returns the provenance of a model that Shardline exported, if it still describes the weights beside it."""
    path = origin / settings.PROVENANCE_FILE
    if not path.is_file():
        return None
    with suppress(ValueError, KeyError, TypeError):
        provenance: dict[str, Any] = json.loads(path.read_bytes())
        weights = (name for name in digests if name.endswith(".safetensors"))
        if provenance["identity"] and all(provenance["files"][name] == digests[name] for name in weights):
            return provenance
    log.warning("%s does not describe the weights beside it, so their training is not recorded as a parent.", path)
    return None


def _fetch_model_files(
    source: ModelSource, folder: Path, pin_path: Path, trained_dir: Path | None = None
) -> tuple[str | None, dict[str, Any]]:
    """Links or copies one model's files into `folder`. Returns the hub commit, and the config with its defaults."""
    origin, commit = (trained_dir, None) if trained_dir else _resolve_model_snapshot(source, pin_path)
    weights = find_weight_files(source.name, origin) if source.pretrained else []
    if pickles := [path for path in weights if path.suffix == ".bin"]:
        log.info("Converting the pickled weights of %s to safetensors.", source.name)
        folder.mkdir(exist_ok=True)
        convert_to_safetensors(pickles, folder, source.name)
    for path in files.list_model_files(origin, files.CONFIG_FILES) + ([] if pickles else weights):
        # The hub's cache and the store never rewrite a file. A user's folder may, and a hard link would follow.
        (hardlink_or_copy if commit or trained_dir else copy_file)(path, folder / path.name)
    MODELS.install()
    with _wrap_load_errors(f"The config of the model '{source.name}'"):
        raw_config = files.read_config(folder)
        model_type = raw_config.get("model_type")
    if files.has_placeholder_model_type(folder):
        atomic_write_text(folder / "config.json", files.format_config_json(raw_config))
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnknownModelType(
            f"The model '{source.name}' is of the type '{model_type}', which neither transformers nor a plugin has "
            "registered. Name its plugin in `plugins`, or choose another model."
        )
    with _wrap_load_errors(f"The config of the model '{source.name}'"):
        config = json.loads(load_config(folder).to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    return commit, config


def find_weight_files(name: str, folder: Path) -> list[Path]:
    """Returns the files in `folder` that hold the weights of the model `name`. Raises if any or all are missing."""
    paths = [folder / file_name for file_name in files.list_weight_names(folder)]
    if not paths:
        raise ShardlineError(
            f"The model '{name}' has no {files.SAFETENSORS_FILE}, no {files.PICKLE_FILE} and no index of shards. "
            "Load it with transformers, `save_pretrained` it to a folder, and name that folder. "
            "To start from random weights, set `pretrained: false`."
        )
    if missing := [path.name for path in paths if not path.is_file()]:
        raise ShardlineError(f"The model '{name}' lacks {missing[0]}, which its index names. Copy the model again.")
    return paths


def _describe_vision_model(folder: Path, name: str, config_keys: list[str]) -> dict[str, Any]:
    """Returns a vision model's config and image processor settings, as its files give them.

    The defaults of the installed transformers are left out, since the result goes into the digest that identifies a
    training.
    """
    # Under its top-level name, transformers 5.17 offers this class only where torchvision is installed.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    if not (folder / "preprocessor_config.json").is_file():
        raise ShardlineError(f"'{name}' has no preprocessor_config.json. Name a vision model in task.image.model.")
    with _wrap_load_errors(f"The image processor of '{name}'"):
        # Pillow's backend, so that the pixels do not depend on whether torchvision is installed.
        processor = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    config, options = (json.loads((folder / f"{file}.json").read_bytes()) for file in ("config", "preprocessor_config"))
    config = {key: value for key, value in config.items() if key not in ("id2label", "label2id", "_name_or_path")}
    return {"config": config, "processor": options, "processor_class": type(processor).__name__, "keys": config_keys}


def fetch_tokenizer(
    source: TokenizerSource, target: Path, pin_path: Path, prepare_for_chat: Callable[[Any, str, str | None], list[str]]
) -> TokenizerMetadata:
    """Saves a tokenizer in `target` as `tokenizer.json`, with the run's added tokens, and returns its metadata.

    `pin_path` is the file that pins the hub commit. `prepare_for_chat(tokenizer, template, system_message)` sets the
    chat template, and returns the tokens that end a reply.
    """
    origin, commit = _resolve_snapshot(source, files.TOKENIZER_FILES, pin_path)
    with TemporaryDirectory() as copies:  # so that the digests are of the very bytes that are loaded
        for path in files.list_model_files(origin, files.TOKENIZER_FILES):
            shutil.copyfile(path, Path(copies, path.name))
        tokenizer = load_tokenizer(copies, source.name)
        read_from = _key_by_source_path(source, digest_folder(Path(copies)))
    base_size, stop_tokens = len(tokenizer), []
    for extension in source.extensions:
        tokenizer.add_tokens(list(extension.added_tokens))
        tokenizer.add_tokens(list(extension.special_tokens), special_tokens=True)
        if extension.chat_template:
            stop_tokens = prepare_for_chat(tokenizer, extension.chat_template, extension.system_message)
    with atomic_folder(target) as folder:
        tokenizer.save_pretrained(folder)
        fields = {"commit": commit, "files": digest_folder(folder), "added": len(tokenizer) - base_size}
        metadata = build_tokenizer_metadata(tokenizer, stop_tokens, source.name, read_from=read_from, **fields)
        metadata.write(folder / settings.METADATA_FILE)
    return metadata


def load_tokenizer(folder: Path | str, name: str) -> Any:
    """Returns the fast transformers tokenizer in `folder`, or raises an error that calls the tokenizer `name`."""
    MODELS.install()
    with _wrap_load_errors(f"The tokenizer of '{name}'"):
        config = load_config(Path(folder)) if files.has_placeholder_model_type(Path(folder)) else None
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ShardlineError(f"'{name}' has no usable tokenizer files. Name others with model.tokenizer.")
    return tokenizer


def build_tokenizer_metadata(tokenizer: Any, stop_tokens: list[str], name: str, **fields: Any) -> TokenizerMetadata:
    """Describes a transformers tokenizer's size, special tokens and chat template.

    `stop_tokens` end a reply, and are empty unless the tokenizer is prepared for chat. `name` is the tokenizer's
    name in messages. `fields` are further fields of `TokenizerMetadata`, such as `commit`.
    """
    backend = tokenizer.backend_tokenizer
    unknown_id = next(token for token in (tokenizer.unk_token_id, tokenizer.eos_token_id, 0) if token is not None)
    sentinels = (backend.token_to_id(f"<extra_id_{index}>") for index in count())
    return TokenizerMetadata(
        name=name,
        vocabulary=len(tokenizer),
        pad_id=unknown_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        unknown_id=unknown_id,
        eos_id=tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id,
        mask_id=tokenizer.mask_token_id,
        special_ids=sorted(get_special_tokens(backend)),
        sentinel_ids=list(takewhile(lambda token: token is not None, sentinels)),
        stop_ids=list(map(backend.token_to_id, stop_tokens)),
        named_tokens=get_special_tokens_map(tokenizer),
        chat_template=tokenizer.chat_template if stop_tokens else None,
        max_length=tokenizer.model_max_length if tokenizer.model_max_length < UNLIMITED_LENGTH else None,
        **{"commit": None, "files": {}} | fields,
    )


def _resolve_model_snapshot(source: ModelSource, pin_path: Path) -> tuple[Path, str | None]:
    """Returns the folder with a model's files, and its hub commit. It downloads only one format of the weights."""
    patterns = files.CONFIG_FILES + (files.SAFETENSORS_FILES if source.pretrained else [])
    origin, commit = _resolve_snapshot(source, patterns, pin_path)
    if commit and source.pretrained:
        if not files.list_weight_names(origin):
            _resolve_snapshot(source, [files.PICKLE_FILE, files.PICKLE_INDEX], pin_path)
        if shards := [glob.escape(name) for name in files.list_weight_names(origin) if not (origin / name).exists()]:
            _resolve_snapshot(source, shards, pin_path)
    return origin, commit


def _resolve_snapshot(source: ModelSource, patterns: list[str], pin_path: Path) -> tuple[Path, str | None]:
    """Returns the folder with the source's files, and its hub commit. The first download pins that commit."""
    if source.is_folder:
        return Path(source.name), None
    if not sys.stderr.isatty():
        disable_progress_bars()
    revision = pin_path.read_text().strip() if pin_path.exists() else source.revision
    with _wrap_load_errors(f"'{source.name}' is not a folder here, and as a Hugging Face model it"):
        snapshot = Path(snapshot_download(source.name, revision=revision, allow_patterns=patterns))
    atomic_write_text(pin_path, f"{snapshot.name}\n")
    return snapshot, snapshot.name


@contextmanager
def _wrap_load_errors(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub and transformers share no base class
        reason = " ".join(str(error).split())[:400]
        raise ShardlineError(
            f"{subject} could not be loaded: {reason}\n"
            "Check the name in the run's config; a hub model needs the network, and HF_TOKEN if it is gated."
        ) from error
