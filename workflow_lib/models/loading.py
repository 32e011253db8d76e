"""Builds a transformers model from fetched weights.

The model is built on the meta device, and each parameter that the files hold gets a `WeightSource`. The caller may then
read all the weights, or only a rank's part of them.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import GenerationConfig, PreTrainedModel
from transformers.initialization import no_init_weights
from transformers.utils import GENERATION_CONFIG_NAME
from transformers.utils import logging as transformers_logging

from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.auto_config import load_config
from workflow_lib.models.initialization import extend_vocabulary, initialize_lazily, initialize_parameters
from workflow_lib.models.modules import get_unused_encoders
from workflow_lib.models.safetensors_files import match_stored_tensors, open_stored_tensors
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.models.weight_sources import WeightSource, load_weights, set_weight_source

MAX_PARAMS_DRAWN_AT_ONCE = 5 * 10**8
"""Up to this size, a model with random weights is transformers' own for the seed. A larger one is drawn by layers."""
_MIN_EXPERT_ELEMENTS = 10**8
"""A three-dimensional tensor above this size is taken for a layer's experts, since no buffer is that large."""


@dataclass(frozen=True)
class ModelLoader:
    """Builds transformers models from one folder of fetched weights."""

    folder: Path
    """The folder with config.json and the safetensors files: a fetched base model, or a model that a run exported."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """Values that replace those in the model's config."""
    meta_init: bool = False
    """Whether the stored weights stay on the meta device, unread. New weights, such as a head's, are on the CPU."""
    tokenizer: TokenizerMetadata | None = None
    """If given, the embeddings grow to this tokenizer's vocabulary, and generation ends at its stop tokens."""
    random_init: bool = False
    """Whether the model starts from random weights, with only its config read."""
    config_only: bool = False
    """Whether the model is only to be looked at. It then stays on the meta device, and needs no weight files."""
    dtype: torch.dtype | None = torch.float32
    """The dtype that the weights are read into, without `meta_init`. None keeps the dtypes of the files."""

    def load(self, auto_class: Any, **head_config: Any) -> PreTrainedModel:
        """Returns the model as built by `auto_class`, with `head_config` added to its config.

        `head_config` has the task's config values, such as `id2label`. Unlike `overrides`, they may be new keys.
        This method also turns off transformers' warnings and progress bars for the whole process.
        """
        transformers_logging.set_verbosity_error()
        transformers_logging.disable_progress_bar()
        config = load_config(self.folder, **self.overrides)
        config.update(head_config)
        config.get_text_config().update(head_config)  # some Auto classes keep only this part of a composite config
        if type(config) not in auto_class._model_mapping:
            raise ShardlineError(
                f"transformers has no {auto_class.__name__} for models of the type '{config.model_type}'. "
                "Choose another model.name for this task."
            )
        model = self.load_with_config(auto_class, config)
        for encoder in get_unused_encoders(model).values():
            encoder.requires_grad_(False)
        if model.can_generate() and not self.random_init and (self.folder / GENERATION_CONFIG_NAME).exists():
            model.generation_config = GenerationConfig.from_pretrained(self.folder)
        if self.tokenizer and self.tokenizer.stop_ids and model.can_generate():
            model.generation_config.update(eos_token_id=self.tokenizer.stop_ids, pad_token_id=self.tokenizer.pad_id)
        return model

    def load_with_config(self, auto_class: Any, config: Any) -> PreTrainedModel:
        """Returns the model of a transformers config, in eval mode. Raises if the files lack a backbone weight."""
        _drop_quantization_config(config)
        text_config, config_dtype = config.get_text_config(), config.dtype or torch.float32
        stored_vocab_size = getattr(text_config, "vocab_size", None)
        if self.tokenizer and stored_vocab_size:
            text_config.vocab_size = max(stored_vocab_size, self.tokenizer.vocabulary)
        if getattr(text_config, "attn_logit_softcapping", None):
            config._attn_implementation = "eager"  # transformers 5.17 would choose SDPA, which leaves the cap out
        # Buffers stay real, since positions and rotary tables are in no file.
        with (
            torch.random.fork_rng(devices=[]),
            init_empty_weights(include_buffers=False),
            no_init_weights(),
            _MetaExperts(),
        ):
            model: PreTrainedModel = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False)
        model.tie_weights()
        model.eval()
        if self.config_only:
            dtype = torch.float32 if self.random_init else config_dtype
            for param in model.parameters():
                set_weight_source(param, WeightSource.zeros(param.shape, dtype, is_pretrained=not self.random_init))
            return model
        if not self.random_init:
            _attach_stored_weights(model, self.folder, stored_vocab_size)
        elif model.num_parameters() > MAX_PARAMS_DRAWN_AT_ONCE:
            initialize_lazily(model)
        else:
            model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False).eval()
        if not self.meta_init:
            load_weights(model, self.dtype)
        return model

    def load_submodule_weights(self, module: nn.Module, name: str) -> None:
        """Loads the weights saved under the prefix `name` into a module that a task added, which transformers skips.

        It does nothing with `config_only`, and otherwise raises if a weight is missing.
        """
        if self.config_only:
            return
        stored = open_stored_tensors(self.folder)
        for key, tensor in module.state_dict(keep_vars=True).items():
            if not (source := stored.get(f"{name}.{key}")):
                raise ShardlineError(
                    f"The model in {self.folder} lacks {name}.{key}, as it would after a save by plain transformers. "
                    "Use the folder that Shardline exported."
                )
            tensor.detach().copy_(source.read(...))
            set_weight_source(tensor, source)


class _MetaExperts(TorchFunctionMode):
    """Creates the stacked weights of a layer's experts on the meta device.

    accelerate moves a parameter there only once it exists, and Llama 4 would first fill gigabytes with zeros.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.zeros, torch.empty):
            meta = func(*args, **(kwargs or {}) | {"device": "meta"})
            if meta.ndim == 3 and meta.numel() > _MIN_EXPERT_ELEMENTS:
                return meta
        return func(*args, **kwargs or {})


def _drop_quantization_config(config: Any) -> None:
    """Removes the setting of MXFP4 weights, which are read as bf16. Raises for weights that are quantised otherwise."""
    method = (vars(config).pop("quantization_config", None) or {}).get("quant_method", "mxfp4")
    if method != "mxfp4":
        raise ShardlineError(
            f"model.name: its weights are quantised with {method}, and cannot be trained. Name the unquantised model. "
            "To train in 4 bits, set `training.lora.quantize: nf4`."
        )


def _attach_stored_weights(model: PreTrainedModel, folder: Path, stored_vocab_size: int | None) -> None:
    """Gives each stored parameter its source, loads the stored buffers, and initialises a new head or pooler."""
    state, sources = model.state_dict(keep_vars=True), {}
    vocab_size = getattr(model.config.get_text_config(), "vocab_size", None)
    for name, source in match_stored_tensors(model, open_stored_tensors(folder)).items():
        shape = state[name].shape
        if source.shape == shape:
            sources[name] = source
        elif tuple(vocab_size if size == stored_vocab_size else size for size in source.shape) == shape:
            sources[name] = extend_vocabulary(source, shape)
    _untie_different_weights(model, sources)
    state = model.state_dict(keep_vars=True)
    by_tensor = {state[name]: source for name, source in sources.items()}

    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    optional = re.compile("|".join([r"(^|\.)pooler\.", *(model._keys_to_ignore_on_load_missing or ())]))
    new = sorted(name for name, tensor in state.items() if tensor not in by_tensor)
    if missing := [name for name in new if name.startswith(prefix) and not optional.search(name)]:
        raise ShardlineError(  # random weights would train silently
            f"The pretrained weights lack {missing[0]} and {len(missing) - 1} more, or have other shapes. "
            "Check that model.overrides does not change the model's size."
        )
    initialize_parameters(model, {param for param in model.parameters() if param not in by_tensor})
    for tensor, source in by_tensor.items():
        if tensor.is_meta:
            set_weight_source(tensor, source)
        else:
            tensor.copy_(source.read(...))


def _untie_different_weights(model: PreTrainedModel, sources: Mapping[str, WeightSource]) -> None:
    """Separates parameters that the config ties although the files hold different values for them, as Flan-T5's do."""
    stored_names = defaultdict[nn.Parameter, list[str]](list)
    for name, param in model.named_parameters(remove_duplicate=False):
        stored_names[param] += [name] if name in sources else []
    for param, names in stored_names.items():
        for name in names[1:]:
            first, other = sources[names[0]], sources[name]
            if not all(torch.equal(first.read(rows), other.read(rows)) for rows in first.row_chunks()):
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, nn.Parameter(torch.empty_like(param)))
