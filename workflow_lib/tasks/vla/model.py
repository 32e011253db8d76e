"""Regresses the action at a sample's last token. The loss is the mean squared error of its standardised numbers."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from transformers import AutoModel, PreTrainedModel

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array, join
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.findings import Findings
from workflow_lib.core.limits import parse_json
from workflow_lib.core.media import RobotStep
from workflow_lib.core.records import Record
from workflow_lib.formats.rows.media import StepShape
from workflow_lib.formats.rows.shape import RowError
from workflow_lib.models.rows import Rows
from workflow_lib.models.towers import TOWERS
from workflow_lib.models.towers.modules import inputs_with_media
from workflow_lib.shards.cache import INPUT_IDS, Sample
from workflow_lib.tasks.learner import Loaded, Output, TaskModel
from workflow_lib.tasks.media.learner import MediaLearner
from workflow_lib.tasks.vla import ACTION, POSE
from workflow_lib.tasks.vla.encode import pose_position


class Policy(TaskModel):
    def forward(self, batch: Batch) -> Output:
        states = self.net(**inputs_with_media(self.net, batch))[0].flatten(0, 1)[batch["last_positions"]]
        actions = self.net.get_submodule(f"{TOWERS}.{ACTION}")(states).float()
        return Output((actions - batch["labels"]).square().mean(dim=1).sum(), (actions.detach(),))


class ActionLearner(MediaLearner):
    auto_class = AutoModel

    def wrap(self, net: PreTrainedModel) -> TaskModel:
        return Policy(net)

    def collate(self, samples: Sequence[Sample], rows: Rows) -> Batch:
        for sample in samples:
            if sample.cache.form != (form := self.shapes[ACTION]["form"]):
                raise ShardlineError(f"'{sample.cache.dataset}' has {sample.cache.form}, but the model takes {form}.")
        batch, starts = rows.lay_out(sequences := [sample.fields[INPUT_IDS] for sample in samples])
        poses = self._standardised(samples, POSE)
        return batch | {
            **self.collate_media(samples, starts),
            "pose_values": poses if samples else np.zeros((1, poses.shape[1]), dtype=np.float32),
            "pose_positions": starts + np.array(list(map(pose_position, samples)), dtype=np.int64),
            "last_positions": starts + np.array([len(ids) - 1 for ids in sequences], dtype=np.int64),
            "labels": self._standardised(samples, ACTION),
        }

    def split_scores(self, samples: Sequence[Sample], scores: Sequence[Tensor]) -> list[Array]:
        """In the data's own units."""
        return list(scores[0].cpu().numpy() * self.shapes[ACTION]["spread"] + self.shapes[ACTION]["mean"])

    def prediction(self, record: Record, results: list[Array]) -> dict[str, Any]:
        return {ACTION: [float(f"{value:.6g}") for value in results[0]]}

    def answer(self, model: Loaded, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        for (action,) in model.run(list(map(self._observation, texts))):
            yield {ACTION: action.tolist(), "output": " ".join(f"{value:.4g}" for value in action)}

    def _standardised(self, samples: Sequence[Sample], field: str) -> Array:
        mean, spread = self.shapes[field]["mean"], self.shapes[field]["spread"]
        return join(((each.fields[field][None] - mean) / spread for each in samples), len(mean), dtype=np.float32)

    def _observation(self, text: str) -> RobotStep:
        expected = self.shapes[ACTION]
        try:
            row = parse_json(text) | {ACTION: expected["mean"], "episode": "", "step": 0}
            step = StepShape([row], Path()).read(row, "", Findings())
        except RowError as error:
            raise ShardlineError(f"{text[:60]}: {error}") from None
        except (ValueError, TypeError, KeyError, AttributeError):
            example = '{"cameras": {"head": "a.png"}, "pose": [0.1, 0.2], "instruction": "..."}'
            raise ShardlineError(f"Give each observation as JSON: {example}") from None
        if step.form != expected["form"]:
            raise ShardlineError(f"{text[:60]} has {step.form}, but the model takes {expected['form']}.")
        return step
