"""Holds what the tasks with images, time series or graphs share. This package registers no task.

A tower is the encoder and projector that turn one modality into token embeddings. The base settings are here, `encode`
records where a sample's media go, and `learner` adds the towers to a model.
"""

from typing import Any, Literal

from pydantic import Field

from workflow_lib.core.content import CONTENT_TYPES
from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.models.settings import VISION_SUBFOLDER, ModelSource
from workflow_lib.models.towers import TOWERS_CONFIG_KEY, ImageTowerSettings
from workflow_lib.shards.cache import CacheManifest
from workflow_lib.tasks.base import Head, TaskSettings

ModelPart = Literal["encoder", "projector", "language_model"]
"""A part of the model that can be frozen: the towers' encoders, their projectors, or the language model."""


def get_modality(cache: CacheManifest) -> str | None:
    """Returns the modality of an encoded split, such as `image`, or None if the split has no media."""
    return getattr(CONTENT_TYPES.get(cache.holds), "modality", None)


class MediaTaskSettings(TaskSettings):
    """The base settings of the tasks whose model has towers: `multimodal` and `vla`."""

    image: ImageTowerSettings | None = None
    """The image tower."""
    frozen: list[ModelPart] = Field(default_factory=list)
    """The parts of the model that are not trained."""

    @property
    def vision_source(self) -> ModelSource | None:
        """The vision model that `image.model` names, if it names one."""
        if not self.image or not self.image.model:
            return None
        return ModelSource(name=self.image.model, revision=self.image.revision, pretrained=self.image.pretrained)

    def for_encoding(self) -> Any:
        """Returns the settings that affect the token cache. Of the image tower, only its token count does."""
        image = self.image and ImageTowerSettings(tokens=self.image.tokens)
        return super().for_encoding().model_copy(update={"image": image})

    def for_training(self) -> Any:
        """Returns the settings that affect training, without the vision model's name.

        The digest that identifies a training already covers that model's weights, wherever they came from.
        """
        image = self.image and self.image.model_copy(update={"model": None, "revision": None})
        return super().for_training().model_copy(update={"image": image})

    def image_tower_config(self, base_config: dict[str, Any]) -> dict[str, Any]:
        """Returns the image tower's config: from the fetched vision model, or else from the base model's tower."""
        assert self.image
        if not (fetched := base_config.get(VISION_SUBFOLDER)):
            if trained := base_config.get(TOWERS_CONFIG_KEY, {}).get("image"):
                return dict(trained, size=self.image.size or trained["size"])
            raise ShardlineError("task.image.model is required: name a vision model, such as facebook/dinov2-small.")
        for key in self.image.overrides:
            if key not in fetched["keys"]:
                hint = did_you_mean(key, fetched["keys"])
                raise ShardlineError(f"task.image.overrides.{key} is not a key of the vision model's config. {hint}")
        processor = {name: fetched[name] for name in ("processor", "processor_class")}
        options = {"size": self.image.size, "pretrained": self.image.pretrained}
        return {"config": fetched["config"] | self.image.overrides, **processor, **options}

    def build_head(self, base_config: dict[str, Any], tower_configs: dict[str, Any], will_train: bool) -> Head:
        """Returns a head that lists `tower_configs`, and which of those towers the base model already has.

        Raises if a trained tower would be lost or changed, or if a new tower is needed and `will_train` is false.

        In the head's `details` these are `towers` and `kept`.
        """
        trained = base_config.get(TOWERS_CONFIG_KEY, {})
        if base_config.get("is_encoder_decoder"):
            raise ShardlineError(f"`kind: {self.kind}` does not take an encoder-decoder. Choose another model.name.")
        for name, config in trained.items():
            problem = f"model.name has a trained `{name}` part"
            if name not in tower_configs:
                raise ShardlineError(f"{problem}, which this task would lose. Add that part to the task.")
            if changed := [key for key, value in config.items() if tower_configs[name][key] != value and key != "size"]:
                raise ShardlineError(f"{problem} with another {changed[0]}. Use the trained part's {changed[0]}.")
        if not will_train and (untrained := sorted(tower_configs.keys() - trained.keys())):
            raise ShardlineError(f"The model has no trained `{untrained[0]}` part. Train for some steps.")
        return Head(labels=[], inherited=True, details={"towers": tower_configs, "kept": sorted(trained)})
