"""Builds a model's transformers config from its folder."""

from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from workflow_lib.models.files import has_placeholder_model_type, read_config
from workflow_lib.models.plugins import MODELS


def load_config(folder: Path, **overrides: Any) -> Any:
    """Returns the transformers config of the model in `folder`, with `overrides` applied.

    Unlike `AutoConfig`, it also reads exports with a placeholder `model_type`. It never runs code from the folder.

    The plugins' model types are registered with transformers first. An export has a placeholder if plain transformers
    would run it wrongly, and so must refuse it.
    """
    MODELS.install()
    if has_placeholder_model_type(folder) and (config := read_config(folder))["model_type"] in CONFIG_MAPPING:
        return CONFIG_MAPPING[config["model_type"]].from_dict(config, **overrides)
    return AutoConfig.from_pretrained(folder, trust_remote_code=False, **overrides)
