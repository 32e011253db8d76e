"""Which files of a model folder matter, and whether the model fits a run's settings."""

from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from workflow_lib.core.errors import ShardlineError, suggest
from workflow_lib.core.files import children
from workflow_lib.models.settings import ModelSettings, TokenizerReceipt, WeightsReceipt

CONFIG_FILES = ["config.json", "generation_config.json", "preprocessor_config.json"]
WEIGHT_FILES = [
    *CONFIG_FILES,
    "model.safetensors",
    "model-*-of-*.safetensors",
    "model.safetensors.index.json",
]
TOKENIZER_FILES = [
    "config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "chat_template.*",
]


def is_one_of(name: str, patterns: list[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def model_files(folder: Path, patterns: list[str] = WEIGHT_FILES + TOKENIZER_FILES) -> list[Path]:
    return [path for path in children(folder) if path.is_file() and is_one_of(path.name, patterns)]


def most_tokens(config: dict[str, Any], tokenizer: TokenizerReceipt) -> int | None:
    positions: int | None = config.get("max_position_embeddings") or config.get("n_positions")
    if positions and tokenizer.max_length == positions - 2:
        return positions - 2  # RoBERTa and its kin start counting at 2
    return positions


def check_fit(model: ModelSettings, weights: WeightsReceipt, tokenizer: TokenizerReceipt, cutoff_len: int) -> None:
    for key in model.overrides:
        if key not in weights.config:
            raise ShardlineError(
                f"model.overrides.{key} is not a key of {model.name}'s config. {suggest(key, weights.config)}"
            )
    config = weights.config | model.overrides
    if model.pretrained and tokenizer.vocabulary - tokenizer.added > config.get("vocab_size", tokenizer.vocabulary):
        raise ShardlineError(
            f"The tokenizer of {tokenizer.name} has {tokenizer.vocabulary:,} tokens, but {model.name} has "
            f"embeddings for {config['vocab_size']:,}. Set model.tokenizer to the one that it was trained with."
        )
    if (positions := most_tokens(config, tokenizer)) and cutoff_len > positions:
        raise ShardlineError(
            f"batching.cutoff_len is {cutoff_len}, but {model.name} has {positions} positions. "
            f"Set it to {positions} or less."
        )
