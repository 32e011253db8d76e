"""What the tasks with images, series or graphs share. It registers no task of its own."""

from typing import Any, Literal

from pydantic import Field

from workflow_lib.core.content import CONTENT_TYPES
from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.models.settings import VISION_SUBFOLDER, ModelSource
from workflow_lib.models.towers import TOWERS_CONFIG_KEY, ImageTowerSettings
from workflow_lib.shards.cache import CacheManifest
from workflow_lib.tasks.base import Head, TaskSettings

ModelPart = Literal["encoder", "projector", "language_model"]


def get_modality(cache: CacheManifest) -> str | None:
    return getattr(CONTENT_TYPES.get(cache.holds), "modality", None)


class MediaTaskSettings(TaskSettings):
    image: ImageTowerSettings | None = None
    frozen: list[ModelPart] = Field(default_factory=list)
    """The parts that are not trained."""

    @property
    def vision_source(self) -> ModelSource | None:
        if not self.image or not self.image.model:
            return None
        return ModelSource(name=self.image.model, revision=self.image.revision, pretrained=self.image.pretrained)

    def for_encoding(self) -> Any:
        settings = super().for_encoding()
        return settings.model_copy(update={"image": self.image and ImageTowerSettings(tokens=self.image.tokens)})

    def for_training(self) -> Any:
        """Without the vision model's name: its weights are in the identity, wherever they came from."""
        settings = super().for_training()
        return settings.model_copy(update={"image": self.image and self.image.model_copy(update=_CLEARED_MODEL_SOURCE)})

    def image_tower_config(self, base_config: dict[str, Any]) -> dict[str, Any]:
        assert self.image
        if not (fetched := base_config.get(VISION_SUBFOLDER)):
            if kept := base_config.get(TOWERS_CONFIG_KEY, {}).get("image"):
                return dict(kept, size=self.image.size or kept["size"])
            raise ShardlineError("task.image.model is required: name a vision model, such as facebook/dinov2-small.")
        for key in self.image.overrides:
            if key not in fetched["keys"]:
                raise ShardlineError(
                    f"task.image.overrides.{key} is no key of its config. {did_you_mean(key, fetched['keys'])}"
                )
        processor = {name: fetched[name] for name in ("processor", "processor_class")}
        own = {"size": self.image.size, "pretrained": self.image.pretrained}
        return {"config": fetched["config"] | self.image.overrides, **processor, **own}

    def build_head(self, base_config: dict[str, Any], tower_configs: dict[str, Any], will_train: bool) -> Head:
        """Keeps each tower that the base model has."""
        kept = base_config.get(TOWERS_CONFIG_KEY, {})
        if base_config.get("is_encoder_decoder"):
            raise ShardlineError(f"`kind: {self.kind}` needs a model that is no encoder-decoder. Choose another.")
        for name, shape in kept.items():
            if name not in tower_configs:
                raise ShardlineError(f"model.name has a trained `{name}` part, which this task would lose. Add it.")
            if other := [key for key, value in shape.items() if tower_configs[name][key] != value and key != "size"]:
                raise ShardlineError(f"model.name has a trained `{name}` part with another {other[0]}. Use the same.")
        if not will_train and (untrained := sorted(tower_configs.keys() - kept.keys())):
            raise ShardlineError(f"The model has no trained `{untrained[0]}` part. Train it for some steps.")
        return Head(labels=[], inherited=True, details={"towers": tower_configs, "kept": sorted(kept)})


_CLEARED_MODEL_SOURCE = {"model": None, "revision": None}
