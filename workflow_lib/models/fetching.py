"""Brings a model's weights and tokenizer from the hub or a folder into `results/`."""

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
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from transformers import AutoTokenizer

from workflow_lib.core.digests import digest_file, digest_folder
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_folder, atomic_write_text, copy_file, hardlink_or_copy
from workflow_lib.models.auto_config import load_config
from workflow_lib.models.files import (
    CONFIG_FILES,
    TOKENIZER_FILES,
    WEIGHT_FILES,
    format_config_json,
    has_placeholder_model_type,
    list_model_files,
    read_config,
)
from workflow_lib.models.plugins import MODELS
from workflow_lib.models.settings import (
    METADATA_FILE,
    PROVENANCE_FILE,
    VISION_SUBFOLDER,
    FetchMetadata,
    ModelSource,
    TokenizerMetadata,
    TokenizerSource,
    WeightsMetadata,
)
from workflow_lib.models.tokenizer import get_special_tokens, get_special_tokens_map

UNLIMITED_LENGTH = 10**9

log = logging.getLogger(__name__)


class UnknownModelType(ShardlineError):
    pass


def fetch_weights(
    source: ModelSource, target: Path, get_pin_path: Callable[[str], Path], trained_model_dir: Path | None
) -> WeightsMetadata:
    """`trained` is the model's folder, where the source is a run."""
    with atomic_folder(target) as folder:
        commit, config = _fetch_model_files(source, folder, get_pin_path(source.revision_slug), trained_model_dir)
        vision = None
        if source.vision:
            its_commit, its_config = _fetch_model_files(
                source.vision, folder / VISION_SUBFOLDER, get_pin_path(source.vision.revision_slug), None
            )
            config[VISION_SUBFOLDER] = _describe_vision_model(folder / VISION_SUBFOLDER, source.vision.name) | {
                "keys": sorted(its_config)
            }
            read = _source_file_digests(source.vision, digest_folder(folder / VISION_SUBFOLDER))
            vision = FetchMetadata(name=source.vision.name, commit=its_commit, files={}, read_from=read)
        files = digest_folder(folder)
        own = {name: digest for name, digest in files.items() if "/" not in name}
        made = (
            _read_provenance(trained_model_dir or Path(source.name), own) if source.pretrained and not commit else None
        )
        receipt = WeightsMetadata(
            name=source.name,
            commit=commit,
            identity=made and made["identity"],
            files=files,
            read_from=_source_file_digests(source, own | _source_config_digest(source)),
            vision=vision,
            config=config,
            provenance=made,
        )
        receipt.write(folder / METADATA_FILE)
    return receipt


def _source_file_digests(source: ModelSource, files: dict[str, str]) -> dict[str, str]:
    return {str(Path(source.name, name)): digest for name, digest in files.items()} if source.is_folder else {}


def _source_config_digest(source: ModelSource) -> dict[str, str]:
    """The fetched copy of an export's config may have another `model_type` than the folder's."""
    return {"config.json": digest_file(Path(source.name, "config.json"))} if source.is_folder else {}


def _read_provenance(origin: Path, files: dict[str, str]) -> dict[str, Any] | None:
    """Of a model that Shardline exported, if these are still its weights."""
    if not (origin / PROVENANCE_FILE).is_file():
        return None
    with suppress(ValueError, KeyError, TypeError):
        made: dict[str, Any] = json.loads((origin / PROVENANCE_FILE).read_bytes())
        weights = {name: digest for name, digest in files.items() if name.endswith(".safetensors")}
        if made["identity"] and all(made["files"][name] == digest for name, digest in weights.items()):
            return made
    log.warning(
        "%s does not describe the weights beside it, so it is not recorded as a parent.", origin / PROVENANCE_FILE
    )
    return None


def _fetch_model_files(
    source: ModelSource, folder: Path, pin: Path, trained: Path | None
) -> tuple[str | None, dict[str, Any]]:
    """Returns the hub's commit, and the model's config with its defaults."""
    wanted = WEIGHT_FILES if source.pretrained else CONFIG_FILES
    origin, commit = (trained, None) if trained else _resolve_snapshot(source, wanted, pin)
    files = list_model_files(origin, wanted)
    if source.pretrained:
        require_safetensors(source.name, files)
    for path in files:
        # The hub's cache and the store never rewrite a file. A user's folder may, and a hard link would follow.
        (hardlink_or_copy if commit or trained else copy_file)(path, folder / path.name)
    MODELS.install()
    with _wrap_load_errors(f"The config of the model '{source.name}'"):
        kind = (own := read_config(folder)).get("model_type")
    if has_placeholder_model_type(folder):
        atomic_write_text(folder / "config.json", format_config_json(own))
    if kind not in transformers.CONFIG_MAPPING:
        raise UnknownModelType(
            f"The model '{source.name}' is of the type '{kind}', which neither transformers nor a plugin has "
            "registered. Name its plugin in `plugins`, or choose another model."
        )
    with _wrap_load_errors(f"The config of the model '{source.name}'"):
        config = json.loads(load_config(folder).to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    return commit, config


def require_safetensors(name: str, files: list[Path]) -> None:
    if not any(path.suffix == ".safetensors" for path in files):
        raise ShardlineError(
            f"The model '{name}' has no model.safetensors, and pickled weights are not loaded. "
            "Load it with transformers, `save_pretrained` it to a folder, and name that folder. "
            "To start from random weights, set `pretrained: false`."
        )


def _describe_vision_model(folder: Path, name: str) -> dict[str, Any]:
    """As its files have it, without this version's defaults, since it goes into a run's identity."""
    if not (folder / "preprocessor_config.json").is_file():
        raise ShardlineError(f"'{name}' has no preprocessor_config.json. Name a vision model in task.image.model.")
    with _wrap_load_errors(f"The image processor of '{name}'"):
        # Pillow's, so that the pixels do not depend on whether torchvision is installed.
        processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
    config, settings = (
        json.loads((folder / f"{file}.json").read_bytes()) for file in ("config", "preprocessor_config")
    )
    config = {key: value for key, value in config.items() if key not in ("id2label", "label2id", "_name_or_path")}
    return {"config": config, "processor": settings, "processor_class": type(processor).__name__}


def fetch_tokenizer(
    source: TokenizerSource, target: Path, pin_path: Path, prepare_for_chat: Callable[[Any, str, str | None], list[str]]
) -> TokenizerMetadata:
    """Saved as `tokenizer.json` whatever form it came in, with the run's added tokens and chat template."""
    origin, commit = _resolve_snapshot(source, TOKENIZER_FILES, pin_path)
    with TemporaryDirectory() as copies:  # so that the digests are of the very bytes that are loaded
        for path in list_model_files(origin, TOKENIZER_FILES):
            shutil.copyfile(path, Path(copies, path.name))
        tokenizer, read = load_tokenizer(copies, source.name), _source_file_digests(source, digest_folder(Path(copies)))
    own, stops = len(tokenizer), []
    for extension in source.extensions:
        tokenizer.add_tokens(list(extension.added_tokens))
        tokenizer.add_tokens(list(extension.special_tokens), special_tokens=True)
        if extension.chat_template:
            stops = prepare_for_chat(tokenizer, extension.chat_template, extension.system_message)
    with atomic_folder(target) as folder:
        tokenizer.save_pretrained(folder)
        facts = {"commit": commit, "files": digest_folder(folder), "read_from": read, "added": len(tokenizer) - own}
        (receipt := build_tokenizer_metadata(tokenizer, stops, source.name, **facts)).write(folder / METADATA_FILE)
    return receipt


def load_tokenizer(folder: Path | str, name: str) -> Any:
    MODELS.install()
    with _wrap_load_errors(f"The tokenizer of '{name}'"):
        config = load_config(Path(folder)) if has_placeholder_model_type(Path(folder)) else None
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ShardlineError(f"'{name}' has no usable tokenizer files. Name others with model.tokenizer.")
    return tokenizer


def build_tokenizer_metadata(tokenizer: Any, stop_tokens: list[str], name: str, **origin: Any) -> TokenizerMetadata:
    """`stops` end a reply, where it is prepared for chat."""
    backend = tokenizer.backend_tokenizer
    unknown_id = next(token for token in (tokenizer.unk_token_id, tokenizer.eos_token_id, 0) if token is not None)
    sentinels = (backend.token_to_id(f"<extra_id_{number}>") for number in count())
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
        **{"commit": None, "files": {}} | origin,
    )


def _resolve_snapshot(source: ModelSource, patterns: list[str], pin: Path) -> tuple[Path, str | None]:
    if source.is_folder:
        return Path(source.name), None
    if not sys.stderr.isatty():
        disable_progress_bars()
    revision = pin.read_text().strip() if pin.exists() else source.revision
    with _wrap_load_errors(f"'{source.name}' is not a folder here, and as a Hugging Face model it"):
        snapshot = Path(snapshot_download(source.name, revision=revision, allow_patterns=patterns))
    atomic_write_text(pin, f"{snapshot.name}\n")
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
