"""Builds a transformers model with towers, and collates the media for them."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from transformers import PreTrainedModel

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array
from workflow_lib.models.loading import Pretrained
from workflow_lib.models.towers import CONFIG_KEY
from workflow_lib.models.towers.inputs import Placed, TowerInputs
from workflow_lib.models.towers.modules import add_towers, freeze_parts
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.base import Head
from workflow_lib.tasks.learner import Learner, TaskModel
from workflow_lib.tasks.media import MediaSettings, modality_of
from workflow_lib.tasks.media.encode import slots_of


class MediaLearner(Learner):
    auto_class: ClassVar[Any]

    def __init__(self, settings: MediaSettings, head: Head) -> None:
        self.shapes, self._kept, self._frozen = head.details["towers"], head.details["kept"], settings.frozen
        self._inputs = TowerInputs(self.shapes)

    @abstractmethod
    def wrap(self, net: PreTrainedModel) -> TaskModel: ...

    def build_model(self, base: Pretrained) -> TaskModel:
        return self._assemble(base, self._kept)

    def load_model(self, trained: Pretrained) -> TaskModel:
        return self._assemble(trained, self.shapes)

    def collate_media(self, samples: Sequence[Sample], starts: Array) -> Batch:
        """`starts` are those of the samples, in the flattened input."""
        media: dict[str, list[Placed]] = defaultdict(list)
        for sample, first in zip(samples, starts.tolist(), strict=True):
            for payload, (start, tokens, time_axis) in zip(sample.media, slots_of(sample), strict=True):
                media[str(modality_of(sample.cache))].append(
                    Placed(payload.tobytes(), first + start, tokens, time_axis)
                )
        return self._inputs.collate(media)

    def _assemble(self, source: Pretrained, kept: Collection[str]) -> TaskModel:
        net = source.load(self.auto_class, **{CONFIG_KEY: self.shapes})
        add_towers(net, self.shapes, source, kept)
        freeze_parts(net, self._frozen)
        return self.wrap(net)
