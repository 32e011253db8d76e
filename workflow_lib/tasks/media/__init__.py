"""Holds what the tasks with images, time series or graphs share. This package registers no task.

A tower is the encoder and projector that turn one modality into token embeddings. The base settings are here, `encode`
records where a sample's media go, and `learner` adds the towers to a model.

The base model is the language model that a run starts from. `base_config` is its `config.json`, with a description of
any fetched vision model under `VISION_SUBFOLDER`. A `Head` is no layer, but a JSON record that is stored with the run,
and that tells the learner which modules to build.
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
    """Returns `image`, `series` or `graph` for the tokenized split that `cache` describes, or None if it is text."""
    return getattr(CONTENT_TYPES.get(cache.holds), "modality", None)


class MediaTaskSettings(TaskSettings):
    """The base settings of the tasks whose model has towers: `multimodal` and `vla`."""

    image: ImageTowerSettings | None = None
    """The tower that embeds images. Without it, the model takes no images."""
    frozen: list[ModelPart] = Field(default_factory=list)
    """The parts of the model that are not trained."""

    @property
    def vision_source(self) -> ModelSource | None:
        """The vision model to fetch along with the base model, or None if `image.model` is not set."""
        if not self.image or not self.image.model:
            return None
        return ModelSource(name=self.image.model, revision=self.image.revision, pretrained=self.image.pretrained)

    def for_encoding(self) -> Any:
        """Returns a copy of these settings in which all that do not affect the token cache have their defaults.

        Of the image tower's settings, only `tokens` is kept.
        """
        image = self.image and ImageTowerSettings(tokens=self.image.tokens)
        return super().for_encoding().model_copy(update={"image": image})

    def for_training(self) -> Any:
        """Returns a copy of these settings in which those that affect only predictions have their defaults.

        `image.model` and `image.revision` are cleared too. The digest that identifies a training already covers the
        vision model's weights, wherever they came from.
        """
        image = self.image and self.image.model_copy(update={"model": None, "revision": None})
        return super().for_training().model_copy(update={"image": image})

    def image_tower_config(self, base_config: dict[str, Any]) -> dict[str, Any]:
        """Returns the JSON values from which the image tower is built later.

        They are the vision model's `config`, its image `processor` and `processor_class`, and the `size` and
        `pretrained` settings. They come from the fetched vision model, or else from the base model's trained image
        tower. Raises if there is neither.
        """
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
        """Returns the `Head` record that is stored with the run and describes its towers. No layer is built here.

        `tower_configs` has the config of each tower that the task needs, by name, and becomes `details["towers"]`.
        `details["kept"]` names the towers whose trained weights the base model already has. The record has no labels,
        and `inherited` is true.

        `will_train` is false for a run that only evaluates the base model. Raises if such a run needs a new tower, if a
        trained tower would be lost or changed, or if the base model is an encoder-decoder.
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
