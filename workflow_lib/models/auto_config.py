"""Builds a model's transformers config from its folder."""

from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from workflow_lib.models.files import has_placeholder_model_type, read_config
from workflow_lib.models.plugins import MODELS


def load_config(folder: Path, **overrides: Any) -> Any:
    """Returns the transformers config of the model in `folder`, with `overrides` applied.

    In a composite config, such as Gemma 3's, the overrides reach the text model's config too.

    Unlike `AutoConfig`, it also reads exports with a placeholder `model_type`. It never runs code from the folder.

    The plugins' model types are registered with transformers first. An export has a placeholder if plain transformers
    would run it wrongly, and so must refuse it.
    """
    MODELS.install()
    if has_placeholder_model_type(folder) and (stored := read_config(folder))["model_type"] in CONFIG_MAPPING:
        config = CONFIG_MAPPING[stored["model_type"]].from_dict(stored, **overrides)
    else:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False, **overrides)
    if text_config := getattr(config, "text_config", None):
        text_config.update({key: value for key, value in overrides.items() if hasattr(text_config, key)})
    return config
