"""Regresses the action at a sample's last token. The loss is the mean squared error of its standardised numbers."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from transformers import AutoModel, PreTrainedModel

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array, concat_arrays
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.findings import Findings
from workflow_lib.core.limits import parse_json
from workflow_lib.core.media import RobotStep
from workflow_lib.core.records import Record
from workflow_lib.formats.rows.media import RobotStepSchema
from workflow_lib.formats.rows.schema import RowError
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.towers import TOWERS_MODULE_NAME
from workflow_lib.models.towers.modules import build_multimodal_inputs
from workflow_lib.shards.cache import INPUT_IDS, Sample
from workflow_lib.tasks.learner import InferenceContext, TaskModel, TaskOutput
from workflow_lib.tasks.media.learner import MediaLearner
from workflow_lib.tasks.vla import ACTION, POSE
from workflow_lib.tasks.vla.encode import pose_position


class VlaPolicy(TaskModel):
    def forward(self, batch: Batch) -> TaskOutput:
        states = self.net(**build_multimodal_inputs(self.net, batch))[0].flatten(0, 1)[batch["last_positions"]]
        actions = self.net.get_submodule(f"{TOWERS_MODULE_NAME}.{ACTION}")(states).float()
        return TaskOutput((actions - batch["labels"]).square().mean(dim=1).sum(), (actions.detach(),))


class VlaLearner(MediaLearner):
    auto_class = AutoModel

    def wrap_model(self, net: PreTrainedModel) -> TaskModel:
        return VlaPolicy(net)

    def collate(self, samples: Sequence[Sample], rows: SequenceCollator) -> Batch:
        for sample in samples:
            if sample.cache.form != (form := self.tower_configs[ACTION]["form"]):
                raise ShardlineError(f"'{sample.cache.dataset}' has {sample.cache.form}, but the model takes {form}.")
        batch, starts = rows.collate(sequences := [sample.fields[INPUT_IDS] for sample in samples])
        poses = self._standardise(samples, POSE)
        return batch | {
            **self.collate_media(samples, starts),
            "pose_values": poses if samples else np.zeros((1, poses.shape[1]), dtype=np.float32),
            "pose_positions": starts + np.array(list(map(pose_position, samples)), dtype=np.int64),
            "last_positions": starts + np.array([len(ids) - 1 for ids in sequences], dtype=np.int64),
            "labels": self._standardise(samples, ACTION),
        }

    def split_scores(self, samples: Sequence[Sample], scores: Sequence[Tensor]) -> list[Array]:
        """In the data's own units."""
        return list(scores[0].cpu().numpy() * self.tower_configs[ACTION]["spread"] + self.tower_configs[ACTION]["mean"])

    def prediction(self, record: Record, results: list[Array]) -> dict[str, Any]:
        return {ACTION: [float(f"{value:.6g}") for value in results[0]]}

    def answer(self, model: InferenceContext, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        for (action,) in model.predict_contents(list(map(self._parse_observation, texts))):
            yield {ACTION: action.tolist(), "output": " ".join(f"{value:.4g}" for value in action)}

    def _standardise(self, samples: Sequence[Sample], field: str) -> Array:
        mean, spread = self.tower_configs[field]["mean"], self.tower_configs[field]["spread"]
        return concat_arrays(
            ((each.fields[field][None] - mean) / spread for each in samples), len(mean), dtype=np.float32
        )

    def _parse_observation(self, text: str) -> RobotStep:
        expected = self.tower_configs[ACTION]
        try:
            row = parse_json(text) | {ACTION: expected["mean"], "episode": "", "step": 0}
            step = RobotStepSchema([row], Path()).parse_row(row, "", Findings())
        except RowError as error:
            raise ShardlineError(f"{text[:60]}: {error}") from None
        except (ValueError, TypeError, KeyError, AttributeError):
            example = '{"cameras": {"head": "a.png"}, "pose": [0.1, 0.2], "instruction": "..."}'
            raise ShardlineError(f"Give each observation as JSON: {example}") from None
        if step.shape_description != expected["form"]:
            raise ShardlineError(f"{text[:60]} has {step.shape_description}, but the model takes {expected['form']}.")
        return step
