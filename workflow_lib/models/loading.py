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
    folder: Path
    overrides: dict[str, Any] = field(default_factory=dict)
    meta_init: bool = False
    """Only the structure is wanted, and no weights are read."""
    tokenizer: TokenizerMetadata | None = None
    """Where it has new tokens or ends a reply with its own, the model is fitted to it."""
    random_init: bool = False

    def load(self, auto_class: Any, **head_config: Any) -> PreTrainedModel:
        """In fp32. Only the head may be new: a backbone left at random would train without complaint."""
        transformers_logging.set_verbosity_error()
        transformers_logging.disable_progress_bar()
        config = load_config(self.folder, **self.overrides)
        config.update(head_config)
        if type(config) not in auto_class._model_mapping:
            raise ShardlineError(
                f"transformers has no {auto_class.__name__} for models of the type '{config.model_type}'. "
                "Choose another model.name for this task."
            )
        vocabulary = self.tokenizer.vocabulary if self.tokenizer else 0
        if self.meta_init or self.random_init:
            config.vocab_size = max(config.vocab_size, vocabulary)
            with self.init_context():
                model: PreTrainedModel = auto_class.from_config(config, dtype=torch.float32)
            model.tie_weights()  # accelerate gives every name a parameter of its own
        else:
            model = self.load_pretrained(auto_class, config)
            if vocabulary > config.vocab_size:
                model.resize_token_embeddings(vocabulary)
        if self.tokenizer and self.tokenizer.stop_ids and model.can_generate():
            model.generation_config.update(eos_token_id=self.tokenizer.stop_ids, pad_token_id=self.tokenizer.pad_id)
        return model

    def init_context(self) -> AbstractContextManager[Any]:
        """Returns the context in which to build a large module: on the meta device, if only its structure is wanted.

        Buffers stay real, since positions and rotary tables are in no checkpoint.
        """
        return init_empty_weights(include_buffers=False) if self.meta_init else nullcontext()

    def load_pretrained(self, auto_class: Any, config: Any) -> PreTrainedModel:
        model, loaded = auto_class.from_pretrained(
            self.folder,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        fresh = [*loaded["missing_keys"], *(name for name, *_ in loaded["mismatched_keys"])]
        backbone = "" if model.base_model is model else f"{model.base_model_prefix}."
        if lost := sorted(name for name in fresh if name.startswith(backbone) and ".pooler." not in name):
            raise ShardlineError(
                f"The pretrained weights lack {lost[0]} and {len(lost) - 1} more, or have other shapes. "
                "Check that model.overrides does not change the model's size."
            )
        return cast(PreTrainedModel, model)

    def load_submodule_weights(self, module: torch.nn.Module, name: str) -> None:
        """Reads the weights of a module that a task added under `name`, which transformers passes over."""
        if self.meta_init:
            return
        found: dict[str, torch.Tensor] = {}
        for path in list_dir(self.folder):
            if path.suffix == ".safetensors":
                with safe_open(path, "pt") as file:
                    stored = file.keys()
                    found |= {
                        key: file.get_tensor(f"{name}.{key}")
                        for key in module.state_dict()
                        if f"{name}.{key}" in stored
                    }
        if lost := module.load_state_dict(found, strict=False).missing_keys:
            raise ShardlineError(
                f"The model in {self.folder} lacks {name}.{lost[0]}, as it would after a save by plain transformers. "
                "Use the folder that Shardline exported."
            )


def reset_head(model: PreTrainedModel) -> None:
    """As transformers starts a head that the weights lack."""
    for child in model.children():
        if child is not model.base_model:
            for module in child.modules():
                if isinstance(module, torch.nn.Linear):
                    torch.nn.init.normal_(module.weight, std=getattr(model.config, "initializer_range", 0.02))
                    if module.bias is not None:
                        torch.nn.init.zeros_(module.bias)
