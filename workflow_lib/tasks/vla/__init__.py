"""Registers the `vla` (vision-language-action) task: from a robot's cameras, pose and instruction to an action.

`encode` builds the samples, `model` regresses the action, and `score` has the metrics.

A tower is a module that is added to the language model, to embed the images or the pose, or to output the action.
"""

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
"""The names of the robot's state, an input, and of the action to predict, both as sample fields and as towers."""


@TASKS.register("vla")
class VlaSettings(MediaTaskSettings):
    """The settings of a vision-language-action policy."""

    reads = (RobotStep,)
    """The types of record that the task accepts. A `RobotStep` is one frame of an episode, with its action."""
    encoding_keys = ("image",)
    """The settings that change the tokenized samples. Runs that agree on them can share a token cache."""

    image: ImageTowerSettings = ImageTowerSettings()
    """The tower that embeds each camera's image."""

    @property
    def modalities(self) -> list[str]:
        """The model's inputs besides text: always images."""
        return ["image"]

    def encoder(self, setup: EncoderSetup) -> SampleEncoder:
        """Returns the encoder that turns each robot step into one sample."""
        from workflow_lib.tasks.vla.encode import VlaEncoder

        return VlaEncoder(setup, self.image.tokens)

    def head(self, base_config: dict[str, Any], data: Sequence[CacheReader], tokenizer: TokenizerMetadata) -> Head:
        """Describes the towers, with the statistics that standardise poses and actions.

        The statistics are the base model's if it has them, and otherwise the training data's. Raises if the robots
        differ in `form`, which describes a step's cameras and vector sizes.
        """
        trained = base_config.get(TOWERS_CONFIG_KEY, {})
        forms = {reader.cache.form: f"'{reader.cache.dataset}'" for reader in data}
        forms |= {trained[ACTION]["form"]: "model.name"} if ACTION in trained else {}
        if len(forms) > 1:
            mismatch = "; ".join(f"{source} has {form}" for form, source in forms.items())
            raise ShardlineError(f"{mismatch}. One run takes one kind of robot.")
        configs = {"image": self.image_tower_config(base_config)}
        for name in (POSE, ACTION):
            configs[name] = trained.get(name) or (_compute_stats(data, name, next(iter(forms))) if data else {})
        return self.build_head(base_config, configs, will_train=bool(data))

    def stand_in_head(self, base_config: dict[str, Any], tokenizer: TokenizerMetadata) -> Head:
        """Returns a placeholder head for `shardline check`, in which an untrained pose or action has one dimension."""
        trained = base_config.get(TOWERS_CONFIG_KEY, {})
        vectors = {name: trained.get(name, {"mean": [0.0], "spread": [1.0]}) for name in (POSE, ACTION)}
        return self.build_head(base_config, {"image": self.image_tower_config(base_config), **vectors}, will_train=True)

    def learner(self, head: Head) -> Learner:
        """Returns the learner that regresses the standardised action."""
        from workflow_lib.tasks.vla.model import VlaLearner

        return VlaLearner(self, head)

    def scorer(self) -> Scorer:
        """Returns the scorer of the action's error."""
        from workflow_lib.tasks.vla.score import VlaScorer

        return VlaScorer()


def _compute_stats(data: Sequence[CacheReader], field: str, form: str | None) -> dict[str, Any]:
    """Returns a field's mean and standard deviation, rounded so that the order of a sum cannot change the identity."""
    values = np.concatenate([reader.read_values(field).reshape(reader.cache.num_samples, -1) for reader in data])
    mean, std = values.mean(axis=0, dtype=np.float64), values.std(axis=0, dtype=np.float64)
    std[values.min(axis=0) == values.max(axis=0)] = 1
    return {"mean": [float(f"{x:.6g}") for x in mean], "spread": [float(f"{x:.6g}") for x in std], "form": form}
