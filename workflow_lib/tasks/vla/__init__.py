"""From a robot's cameras, its pose and an instruction to its next action."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.media import RobotStep
from workflow_lib.models.settings import TokenizerMetadata
from workflow_lib.models.towers import TOWERS_CONFIG_KEY, ImageTowerSettings
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.tasks.base import TASKS, Head, Scorer
from workflow_lib.tasks.media import MediaTaskSettings

if TYPE_CHECKING:
    from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder
    from workflow_lib.tasks.learner import Learner

POSE, ACTION = "pose", "action"


@TASKS.register("vla")
class VlaSettings(MediaTaskSettings):
    reads = (RobotStep,)
    encoding_keys = ("image",)

    image: ImageTowerSettings = ImageTowerSettings()

    @property
    def modalities(self) -> list[str]:
        return ["image"]

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        from workflow_lib.tasks.vla.encode import VlaEncoder

        return VlaEncoder(setup, self.image.tokens)

    def head(self, base_config: dict[str, Any], data: Sequence[CacheReader], tokenizer: TokenizerMetadata) -> Head:
        """Poses and actions are standardised as the training data has them, or as a trained model had them."""
        kept = base_config.get(TOWERS_CONFIG_KEY, {})
        forms = {reader.cache.form: f"'{reader.cache.dataset}'" for reader in data}
        forms |= {kept[ACTION]["form"]: "model.name"} if ACTION in kept else {}
        if len(forms) > 1:
            found = "; ".join(f"{owner} has {form}" for form, owner in forms.items())
            raise ShardlineError(f"{found}. One run takes one kind of robot.")
        shapes = {"image": self.image_tower_config(base_config)}
        for name in (POSE, ACTION):
            shapes[name] = kept.get(name) or (
                _compute_mean_std(data, name) | {"form": next(iter(forms))} if data else {}
            )
        return self.build_head(base_config, shapes, bool(data))

    def stand_in_head(self, base_config: dict[str, Any], tokenizer: TokenizerMetadata) -> Head:
        kept, one = base_config.get(TOWERS_CONFIG_KEY, {}), {"mean": [0.0], "spread": [1.0]}
        shapes = {
            "image": self.image_tower_config(base_config),
            **{name: kept.get(name, one) for name in (POSE, ACTION)},
        }
        return self.build_head(base_config, shapes, will_train=True)

    def learner(self, head: Head) -> Learner:
        from workflow_lib.tasks.vla.model import VlaLearner

        return VlaLearner(self, head)

    def scorer(self) -> Scorer:
        from workflow_lib.tasks.vla.score import VlaScorer

        return VlaScorer()


def _compute_mean_std(data: Sequence[CacheReader], field: str) -> dict[str, Any]:
    """Rounded, so that the order of a sum cannot change the run's identity."""
    values = np.concatenate([reader.read_values(field).reshape(reader.cache.num_samples, -1) for reader in data])
    mean, spread = values.mean(axis=0, dtype=np.float64), values.std(axis=0, dtype=np.float64)
    spread[values.min(axis=0) == values.max(axis=0)] = 1
    return {"mean": [float(f"{each:.6g}") for each in mean], "spread": [float(f"{each:.6g}") for each in spread]}
