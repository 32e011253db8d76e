"""Builds a transformers model with towers, the modules that embed media, and collates the media for those towers."""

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
    """The base learner of the tasks whose model has towers.

    `head` is no layer, but the run's record of its towers, and of which of them the base model already has. The
    attribute `tower_configs` has the JSON config that each tower is built from, by a name such as `image` or `action`.
    """

    auto_class: ClassVar[Any]
    """The transformers Auto class that loads the language model."""

    def __init__(self, settings: MediaTaskSettings, head: Head) -> None:
        self.tower_configs, self._inherited_towers = head.details["towers"], head.details["kept"]
        self._frozen_parts = settings.frozen
        self._media_collator = MediaCollator(self.tower_configs)

    @abstractmethod
    def wrap_model(self, net: PreTrainedModel) -> TaskModel:
        """Wraps the transformers model, which has its towers by now, with the task's loss."""

    def build_model(self, base: ModelLoader) -> TaskModel:
        """Loads the base model with the towers that it has, adds the missing towers, and applies `task.frozen`."""
        return self._load_with_towers(base, self._inherited_towers)

    def load_model(self, trained: ModelLoader) -> TaskModel:
        """Loads a trained model with the saved weights of all its towers."""
        return self._load_with_towers(trained, self.tower_configs)

    def collate_media(self, samples: Sequence[Sample], starts: Array) -> Batch:
        """Returns the batch entries for the towers: the samples' decoded media, and the positions that they fill.

        Each key starts with its tower's name, as in `image_positions`. `starts` is the position of each sample's first
        token in the batch's flattened ids.
        """
        media: dict[str, list[MediaSpan]] = defaultdict(list)
        for sample, offset in zip(samples, starts.tolist(), strict=True):
            modality = str(get_modality(sample.cache))
            for payload, (start, count, time_axis) in zip(sample.media, get_media_slots(sample), strict=True):
                media[modality].append(MediaSpan(payload.tobytes(), offset + start, count, time_axis))
        return self._media_collator.collate(media)

    def _load_with_towers(self, source: ModelLoader, saved_towers: Collection[str]) -> TaskModel:
        net = source.load(self.auto_class, **{TOWERS_CONFIG_KEY: self.tower_configs})
        add_towers(net, self.tower_configs, source, saved_towers)
        freeze_parts(net, self._frozen_parts)
        return self.wrap_model(net)
