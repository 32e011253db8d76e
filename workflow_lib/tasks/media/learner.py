"""Builds a transformers model with towers, and collates the media for them."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from transformers import PreTrainedModel

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.towers import TOWERS_CONFIG_KEY
from workflow_lib.models.towers.inputs import MediaCollator, MediaSpan
from workflow_lib.models.towers.modules import add_towers, freeze_parts
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.base import Head
from workflow_lib.tasks.learner import Learner, TaskModel
from workflow_lib.tasks.media import MediaTaskSettings, get_modality
from workflow_lib.tasks.media.encode import get_media_slots


class MediaLearner(Learner):
    auto_class: ClassVar[Any]

    def __init__(self, settings: MediaTaskSettings, head: Head) -> None:
        self.tower_configs, self._inherited_towers, self._frozen_parts = (
            head.details["towers"],
            head.details["kept"],
            settings.frozen,
        )
        self._tower_inputs = MediaCollator(self.tower_configs)

    @abstractmethod
    def wrap_model(self, net: PreTrainedModel) -> TaskModel: ...

    def build_model(self, base: ModelLoader) -> TaskModel:
        return self._load_with_towers(base, self._inherited_towers)

    def load_model(self, trained: ModelLoader) -> TaskModel:
        return self._load_with_towers(trained, self.tower_configs)

    def collate_media(self, samples: Sequence[Sample], starts: Array) -> Batch:
        """`starts` are those of the samples, in the flattened input."""
        media: dict[str, list[MediaSpan]] = defaultdict(list)
        for sample, first in zip(samples, starts.tolist(), strict=True):
            for payload, (start, tokens, time_axis) in zip(sample.media, get_media_slots(sample), strict=True):
                media[str(get_modality(sample.cache))].append(
                    MediaSpan(payload.tobytes(), first + start, tokens, time_axis)
                )
        return self._tower_inputs.collate(media)

    def _load_with_towers(self, source: ModelLoader, kept: Collection[str]) -> TaskModel:
        net = source.load(self.auto_class, **{TOWERS_CONFIG_KEY: self.tower_configs})
        add_towers(net, self.tower_configs, source, kept)
        freeze_parts(net, self._frozen_parts)
        return self.wrap_model(net)
