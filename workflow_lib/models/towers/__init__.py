"""Encoders that turn images, series and graphs into a language model's tokens. The settings import no torch."""

import math
from typing import Any

from pydantic import Field, PositiveInt, field_validator

from workflow_lib.core.settings import Settings

TOWERS_MODULE_NAME = "media"
"""The name of the module that holds them, in the transformers model and so in checkpoints and the export."""
TOWERS_CONFIG_KEY = "shardline_media"
"""In an exported model's config: the shape of each tower."""


class ImageTowerSettings(Settings):
    model: str | None = None
    """A Hugging Face vision model, or a folder. Not needed where `model.name` has an image encoder already."""
    revision: str | None = None
    """A hub branch, tag or commit."""
    pretrained: bool = True
    """False takes only its config, and starts from random weights."""
    overrides: dict[str, Any] = Field(default_factory=dict)
    """Keys of its own config."""
    size: PositiveInt | None = None
    """Images are resized to this square. By default, as the model's own processor has it."""
    tokens: PositiveInt = 64
    """For each image: a square number, to which the encoder's grid is pooled."""

    @field_validator("tokens")
    @classmethod
    def _check_square(cls, tokens: int) -> int:
        if math.isqrt(tokens) ** 2 != tokens:
            raise ValueError(f"must be a square, such as {math.isqrt(tokens) ** 2}")
        return tokens


class SeriesTowerSettings(Settings):
    patch: PositiveInt = 16
    """Time steps in a token. Each channel has tokens of its own."""
    max_tokens: PositiveInt = 128
    """A longer series is pooled to this many."""
    width: PositiveInt = 128
    """Of the encoder."""


class GraphTowerSettings(Settings):
    max_tokens: PositiveInt = 64
    """A node is a token. A larger graph is pooled to this many."""
    features: PositiveInt = 8
    """The most that a node may have."""
    layers: PositiveInt = 3
    """Rounds of messages along the edges."""
    width: PositiveInt = 128
    """Of the encoder."""
