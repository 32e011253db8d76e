"""Provides the public `TextPredictor`, which first imports the plugins of the project in the working directory."""

from pathlib import Path
from typing import Any

from workflow_lib.config.loading import load_partial_config
from workflow_lib.core.plugins import import_plugins
from workflow_lib.inference import text_predictor


class TextPredictor(text_predictor.TextPredictor):
    """Runs a trained model on new text, after importing the installed plugins and those of config/config.yaml.

    `folder` holds the model, or is a checkpoint. `options` are `device`, `max_new_tokens`, `temperature`, `top_p`,
    `seed`, `min_confidence`, `precision` and `task`, a `TaskSettings` to use in place of the model's own task. Calling
    the predictor with texts yields a dict for each, with `text` and the task's answer, such as `entities` or `label`.
    """

    def __init__(self, folder: str | Path, **options: Any) -> None:
        import_plugins(load_partial_config().plugins)
        super().__init__(folder, **options)
