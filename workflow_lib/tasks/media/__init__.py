"""What the tasks with images, series or graphs share. It registers no task of its own."""

from typing import Any, Literal

from pydantic import Field

from workflow_lib.core.content import CONTENTS
from workflow_lib.core.errors import ShardlineError, suggest
from workflow_lib.models.settings import VISION, ModelSource
from workflow_lib.models.towers import CONFIG_KEY, ImageTowerSettings
from workflow_lib.shards.cache import Cache
from workflow_lib.tasks.base import Head, TaskSettings

Part = Literal["encoder", "projector", "language_model"]


def modality_of(cache: Cache) -> str | None:
    return getattr(CONTENTS.get(cache.holds), "modality", None)


class MediaSettings(TaskSettings):
    image: ImageTowerSettings | None = None
    frozen: list[Part] = Field(default_factory=list)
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
        return settings.model_copy(update={"image": self.image and self.image.model_copy(update=_NAMELESS)})

    def image_shape(self, base_config: dict[str, Any]) -> dict[str, Any]:
        assert self.image
        if not (fetched := base_config.get(VISION)):
            if kept := base_config.get(CONFIG_KEY, {}).get("image"):
                return dict(kept, size=self.image.size or kept["size"])
            raise ShardlineError("task.image.model is required: name a vision model, such as facebook/dinov2-small.")
        for key in self.image.overrides:
            if key not in fetched["keys"]:
                raise ShardlineError(
                    f"task.image.overrides.{key} is no key of its config. {suggest(key, fetched['keys'])}"
                )
        processor = {name: fetched[name] for name in ("processor", "processor_class")}
        own = {"size": self.image.size, "pretrained": self.image.pretrained}
        return {"config": fetched["config"] | self.image.overrides, **processor, **own}

    def head_of(self, base_config: dict[str, Any], shapes: dict[str, Any], trains: bool) -> Head:
        """Keeps each tower that the base model has."""
        kept = base_config.get(CONFIG_KEY, {})
        if base_config.get("is_encoder_decoder"):
            raise ShardlineError(f"`kind: {self.kind}` needs a model that is no encoder-decoder. Choose another.")
        for name, shape in kept.items():
            if name not in shapes:
                raise ShardlineError(f"model.name has a trained `{name}` part, which this task would lose. Add it.")
            if other := [key for key, value in shape.items() if shapes[name][key] != value and key != "size"]:
                raise ShardlineError(f"model.name has a trained `{name}` part with another {other[0]}. Use the same.")
        if not trains and (untrained := sorted(shapes.keys() - kept.keys())):
            raise ShardlineError(f"The model has no trained `{untrained[0]}` part. Train it for some steps.")
        return Head(labels=[], inherited=True, details={"towers": shapes, "kept": sorted(kept)})


_NAMELESS = {"model": None, "revision": None}
