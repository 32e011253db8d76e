"""Defines the config's `inference` block. This module does not import torch."""

from typing import Literal

from workflow_lib.core.settings import Settings

InferencePrecision = Literal["auto", "fp32", "bf16", "fp16", "int8"]


class InferenceSettings(Settings):
    """Says how the trained model is run, on held-out splits, on `data.apply_to` and in `shardline predict`."""

    precision: InferencePrecision | None = None
    """By default, the training's. `int8` makes a tagger or a classifier faster on a CPU, and the run's scores then show
    what that costs. Changing it does not retrain."""
