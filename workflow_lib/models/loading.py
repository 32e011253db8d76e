"""Builds a transformers model from fetched weights."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.utils import logging as transformers_logging

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import list_dir
from workflow_lib.models.auto_config import load_config
from workflow_lib.models.settings import TokenizerMetadata


@dataclass(frozen=True)
class ModelLoader:
    """Builds transformers models from one folder of fetched weights."""

    folder: Path
    """The folder with config.json and the safetensors files: a fetched base model, or a model that a run exported."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """Values that replace those in the model's config."""
    meta_init: bool = False
    """Whether parameters are created on the meta device, with no weights read. It wins over `random_init`."""
    tokenizer: TokenizerMetadata | None = None
    """If given, the embeddings grow to this tokenizer's vocabulary, and generation ends at its stop tokens."""
    random_init: bool = False
    """Whether the model starts from random weights, with only its config read."""

    def load(self, auto_class: Any, **head_config: Any) -> PreTrainedModel:
        """Returns the model in fp32, as built by `auto_class`, with `head_config` added to its config.

        `head_config` has the task's config values, such as `id2label`. Unlike `overrides`, they may be new keys.
        This method also turns off transformers' warnings and progress bars for the whole process.
        """
        transformers_logging.set_verbosity_error()
        transformers_logging.disable_progress_bar()
        config = load_config(self.folder, **self.overrides)
        config.update(head_config)
        if type(config) not in auto_class._model_mapping:
            raise ShardlineError(
                f"transformers has no {auto_class.__name__} for models of the type '{config.model_type}'. "
                "Choose another model.name for this task."
            )
        vocab_size = self.tokenizer.vocabulary if self.tokenizer else 0
        if self.meta_init or self.random_init:
            config.vocab_size = max(config.vocab_size, vocab_size)
            with self.init_context():
                model: PreTrainedModel = auto_class.from_config(config, dtype=torch.float32)
            model.tie_weights()  # accelerate gives every name a parameter of its own
        else:
            model = self.load_pretrained(auto_class, config)
            if vocab_size > config.vocab_size:
                model.resize_token_embeddings(vocab_size)
        if self.tokenizer and self.tokenizer.stop_ids and model.can_generate():
            model.generation_config.update(eos_token_id=self.tokenizer.stop_ids, pad_token_id=self.tokenizer.pad_id)
        return model

    def init_context(self) -> AbstractContextManager[Any]:
        """Returns the context in which to build a large module: with `meta_init`, parameters go on the meta device.

        Buffers stay real, since positions and rotary tables are in no checkpoint.
        """
        return init_empty_weights(include_buffers=False) if self.meta_init else nullcontext()

    def load_pretrained(self, auto_class: Any, config: Any) -> PreTrainedModel:
        """Calls `from_pretrained`, and raises if backbone weights are missing, since random ones would train silently.

        Only the head and the pooler may be new.
        """
        model, info = auto_class.from_pretrained(
            self.folder, config=config, dtype=torch.float32, ignore_mismatched_sizes=True, output_loading_info=True
        )
        not_loaded = [*info["missing_keys"], *(name for name, *_ in info["mismatched_keys"])]
        prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
        if missing := sorted(name for name in not_loaded if name.startswith(prefix) and ".pooler." not in name):
            raise ShardlineError(
                f"The pretrained weights lack {missing[0]} and {len(missing) - 1} more, or have other shapes. "
                "Check that model.overrides does not change the model's size."
            )
        return cast(PreTrainedModel, model)

    def load_submodule_weights(self, module: torch.nn.Module, name: str) -> None:
        """Loads the weights saved under the prefix `name` into a module that a task added, which transformers skips.

        It does nothing with `meta_init`, and otherwise raises if a weight is missing.
        """
        if self.meta_init:
            return
        state: dict[str, torch.Tensor] = {}
        keys = {f"{name}.{key}": key for key in module.state_dict()}
        for path in list_dir(self.folder, lambda file_name: file_name.endswith(".safetensors")):
            with safe_open(path, "pt") as file:
                state |= {keys[stored]: file.get_tensor(stored) for stored in keys.keys() & file.keys()}
        if missing := module.load_state_dict(state, strict=False).missing_keys:
            raise ShardlineError(
                f"The model in {self.folder} lacks {name}.{missing[0]}, as it would after a save by plain "
                "transformers. Use the folder that Shardline exported."
            )


def reset_head(model: PreTrainedModel) -> None:
    """Initialises the linear layers outside the backbone afresh, as transformers does for a new head."""
    head = (module for child in model.children() if child is not model.base_model for module in child.modules())
    for module in head:
        if isinstance(module, torch.nn.Linear):
            torch.nn.init.normal_(module.weight, std=getattr(model.config, "initializer_range", 0.02))
            if module.bias is not None:
                torch.nn.init.zeros_(module.bias)
