"""Adds towers to a language model: encoders that turn images, time series and graphs into token embeddings.

This file has their settings, and imports no torch. `inputs` decodes media into arrays, and `modules` has the towers.
"""

import math
from typing import Any

from pydantic import Field, PositiveInt, field_validator

from workflow_lib.core.settings import Settings

TOWERS_MODULE_NAME = "media"
"""The name of the submodule that holds the towers, in the transformers model and so in checkpoints and exports."""
TOWERS_CONFIG_KEY = "shardline_media"
"""The key in an exported model's config.json that holds the config of each tower."""


class ImageTowerSettings(Settings):
    """The config's `task.image` block, which describes the image encoder."""

    model: str | None = None
    """A Hugging Face vision model, or a folder. Not needed if Shardline trained `model.name` with images."""
    revision: str | None = None
    """A hub branch, tag or commit of the vision model."""
    pretrained: bool = True
    """False takes only the vision model's config, and starts from random weights."""
    overrides: dict[str, Any] = Field(default_factory=dict)
    """Values that replace those in the vision model's config.json."""
    size: PositiveInt | None = None
    """Images are resized to a square with sides of this many pixels. By default, the model's processor decides."""
    tokens: PositiveInt = 64
    """The number of tokens for each image: a square number, to which the encoder's grid is pooled."""

    @field_validator("tokens")
    @classmethod
    def _check_square(cls, tokens: int) -> int:
        if math.isqrt(tokens) ** 2 != tokens:
            raise ValueError(f"must be a square, such as {math.isqrt(tokens) ** 2}")
        return tokens


class SeriesTowerSettings(Settings):
    """The config's `task.series` block, which describes the time series encoder."""

    patch: PositiveInt = 16
    """The number of time steps in a token. Each channel gets separate tokens."""
    max_tokens: PositiveInt = 128
    """The most tokens for one series. A longer series is pooled to this many."""
    width: PositiveInt = 128
    """The hidden size of the series encoder."""


class GraphTowerSettings(Settings):
    """The config's `task.graph` block, which describes the graph encoder."""

    max_tokens: PositiveInt = 64
    """The most tokens for one graph. Each node is a token, and a larger graph is pooled to this many."""
    features: PositiveInt = 8
    """The most features that a node may have."""
    layers: PositiveInt = 3
    """The number of rounds of message passing along the edges."""
    width: PositiveInt = 128
    """The hidden size of the graph encoder."""
