"""Reads a model folder without importing transformers, and checks that the model fits a run's settings."""

import json
import re
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.core.files import list_dir
from workflow_lib.models.router_config import DISABLE_ROUTER_LOSS_HINT, get_router_loss_coefficient
from workflow_lib.models.settings import ModelSettings, TokenizerMetadata, WeightsMetadata

CONFIG_FILES = ["config.json", "generation_config.json", "preprocessor_config.json"]
"""The files that are fetched for a model that starts from random weights."""
SAFETENSORS_FILE, SAFETENSORS_INDEX = "model.safetensors", "model.safetensors.index.json"
"""The names of a model's single file of weights, and of the index that names its shards if it has several."""
SAFETENSORS_FILES = [SAFETENSORS_FILE, "model-*-of-*.safetensors", SAFETENSORS_INDEX]
"""Glob patterns of the usual safetensors files. The index may name shards that they do not match."""
PICKLE_FILE, PICKLE_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
"""The names of the single file and of the index, for weights that torch pickled."""
WEIGHT_FILES = [*CONFIG_FILES, "*.safetensors", SAFETENSORS_INDEX, "*.bin", PICKLE_INDEX]
"""Glob patterns that tell a pretrained model's files from its tokenizer's. `list_weight_names` picks the weights."""
_VOCABULARY_FILES = ["vocab.*", "merges.txt", "*.model", "added_tokens.json", "special_tokens_map.json"]
TOKENIZER_FILES = ["config.json", "tokenizer*", "chat_template.*", *_VOCABULARY_FILES]
"""Glob patterns of the files that are fetched for a tokenizer."""

REAL_MODEL_TYPE_KEY = "shardline_model_type"
"""The key of config.json that holds an exported model's real `model_type`, where `model_type` itself is a placeholder.

The placeholder makes plain transformers refuse a model that it would run wrongly.
"""
_ROBERTA_TYPES = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer", "data2vec-text")
"""The model types whose positions start at 2."""
_WHOLE_MODEL_KEYS = ("model_type", "architectures", "id2label", "label2id", "is_encoder_decoder", "tie_word_embeddings")
"""The keys of a composite config for which the outer value counts, and not the one in `text_config`."""


def read_config(folder: Path) -> dict[str, Any]:
    """Reads a model's config.json, with the real `model_type` in place of any placeholder."""
    config: dict[str, Any] = json.loads((folder / "config.json").read_bytes())
    if REAL_MODEL_TYPE_KEY in config:
        config["model_type"] = config.pop(REAL_MODEL_TYPE_KEY)
    return config


def merge_text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a composite config, such as Gemma 3's, with its `text_config`'s values at the top level too."""
    text_config = config.get("text_config") or {}
    return config | {
        key: value for key, value in text_config.items() if key not in (*_WHOLE_MODEL_KEYS, "_name_or_path")
    }


def has_placeholder_model_type(folder: Path) -> bool:
    """Returns whether `folder` holds an export whose config hides its real `model_type` from transformers.

    Shardline exports a model like this if plain transformers would load it and give other answers.
    """
    return (file := folder / "config.json").is_file() and REAL_MODEL_TYPE_KEY in json.loads(file.read_bytes())


def format_config_json(config: dict[str, Any]) -> str:
    """Formats a config as transformers does, so that an unchanged config keeps its digest."""
    return json.dumps(config, indent=2) + "\n"


def matches_any(name: str, patterns: list[str]) -> bool:
    """Returns whether a file name matches any of the glob patterns."""
    return any(fnmatch(name, pattern) for pattern in patterns)


def list_model_files(folder: Path, patterns: list[str]) -> list[Path]:
    """Lists the files directly in `folder` that match the glob patterns."""
    return [path for path in list_dir(folder) if path.is_file() and matches_any(path.name, patterns)]


def list_weight_names(folder: Path) -> list[str]:
    """Returns the names of a model's files of weights, with their index. A shard that the index names may be absent.

    They are the safetensors files if there are any, and otherwise the pickled ones.
    """
    names = {path.name for path in list_model_files(folder, SAFETENSORS_FILES)}
    if SAFETENSORS_FILE in names:
        return sorted(names)
    if SAFETENSORS_INDEX in names:
        return sorted({*names, *read_shard_names(folder / SAFETENSORS_INDEX)})
    if (folder / PICKLE_FILE).is_file():
        return [PICKLE_FILE]
    return [PICKLE_INDEX, *read_shard_names(folder / PICKLE_INDEX)] if (folder / PICKLE_INDEX).is_file() else []


def read_shard_names(index: Path) -> list[str]:
    """Returns the file names in an index's `weight_map`. Raises for one that is not a file of weights beside it."""
    try:
        names = sorted(set(map(str, json.loads(index.read_bytes())["weight_map"].values())))
    except (ValueError, KeyError, TypeError, AttributeError):
        names = []
    if not names:
        raise ShardlineError(f"{index} is damaged: it has no `weight_map` of files. Copy or fetch the model again.")
    suffix = ".bin" if index.name == PICKLE_INDEX else ".safetensors"
    for name in names:
        if not (re.fullmatch(r"\w[^/\\\0]*", name) and name.endswith(suffix)):
            raise ShardlineError(
                f"{index} names '{name}', which is not a {suffix} file in the model's own folder. "
                "Put the weights beside the index, and correct its `weight_map`."
            )
    return names


def read_weight_shapes(folder: Path, weights: WeightsMetadata) -> Iterator[tuple[str, list[int]]]:
    """Yields the name and shape of every stored tensor, reading only the headers of the safetensors files.

    `folder` is the fetched folder that `weights` describes. The tensors of a vision model in it are included.
    """
    for name in (name for name in weights.files if name.endswith(".safetensors")):
        try:
            with safe_open(folder / name, "numpy") as file:
                keys = file.keys()
                yield from ((key, file.get_slice(key).get_shape()) for key in keys)
        except SafetensorError as error:
            raise ShardlineError(f"{name} of {weights.name} is damaged ({error}). Copy it again.") from None


def get_max_sequence_length(config: dict[str, Any], tokenizer_limit: int | None) -> int | None:
    """Returns how many tokens the model has position embeddings for, or None if its config sets no limit.

    Models like RoBERTa reserve two positions. They are known by their type, or by a `tokenizer_limit` that is two less.
    """
    config = (config.get("text_config") or {}) | config  # a value at the top level may be a run's override
    positions: int | None = config.get("max_position_embeddings") or config.get("n_positions")
    if positions and (config.get("model_type") in _ROBERTA_TYPES or tokenizer_limit == positions - 2):
        return positions - 2
    return positions


def find_incompatible_settings(
    model: ModelSettings, weights: WeightsMetadata, tokenizer: TokenizerMetadata, cutoff_len: int
) -> Iterator[tuple[str, str]]:
    """Yields the config key and a message for each setting of a run that does not fit its model or tokenizer.

    The key is relative to the run, and the message continues a sentence that starts with the key, as in "is 512, ...".
    """
    for key in model.overrides:
        if key == "text_config":
            yield f"model.overrides.{key}", "cannot be set whole. Put the text model's keys directly in `overrides`."
        elif key not in weights.config:
            hint = did_you_mean(key, weights.config)
            yield f"model.overrides.{key}", f"is not a key of {model.name}'s config. {hint}"
    config = weights.config | model.overrides
    if model.pretrained and tokenizer.vocabulary - tokenizer.added > config.get("vocab_size", tokenizer.vocabulary):
        sizes = f"has {tokenizer.vocabulary:,} tokens, but {model.name} has embeddings for {config['vocab_size']:,}"
        yield "model.tokenizer", f"({tokenizer.name}) {sizes}. Set it to the one that the model was trained with."
    if config.get("is_encoder_decoder") and get_router_loss_coefficient(config, model.overrides):
        yield "model.name", f"has a router loss, which Shardline computes only for decoders. {DISABLE_ROUTER_LOSS_HINT}"
    if (positions := get_max_sequence_length(config, tokenizer.max_length)) and cutoff_len > positions:
        message = f"is {cutoff_len}, but {model.name} has {positions} positions. Set it to {positions} or less."
        yield "batching.cutoff_len", message
