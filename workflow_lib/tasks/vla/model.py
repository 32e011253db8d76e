"""Regresses a robot's action at a sample's last token, with the mean squared error of the standardised action.

Poses and actions are standardised with the training data's `mean` and standard deviation (`spread`). Towers are the
modules that are added to the language model, to embed the images and the pose, and to output the action.
"""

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
from workflow_lib.tasks.media.encode import find_media_end
from workflow_lib.tasks.media.learner import MediaLearner
from workflow_lib.tasks.vla import ACTION, POSE


class VlaPolicy(TaskModel):
    """A language model with towers, whose last hidden state is projected to an action.

    `net` is the wrapped transformers model, which also holds the towers.
    """

    def forward(self, batch: Batch) -> TaskOutput:
        """Returns the sum of the samples' mean squared errors. The scores are the standardised actions."""
        states = self.net(**build_multimodal_inputs(self.net, batch))[0].flatten(0, 1)[batch["last_positions"]]
        actions = self.net.get_submodule(f"{TOWERS_MODULE_NAME}.{ACTION}")(states).float()
        return TaskOutput((actions - batch["labels"]).square().mean(dim=1).sum(), (actions.detach(),))


class VlaLearner(MediaLearner):
    """The learner of the `vla` task. `tower_configs` has the `mean` and `spread` of the pose and of the action."""

    auto_class = AutoModel
    """The transformers Auto class that loads the language model. It has no head, since no token is predicted."""

    def wrap_model(self, net: PreTrainedModel) -> TaskModel:
        """Wraps the model and its towers with the regression loss."""
        return VlaPolicy(net)

    def collate(self, samples: Sequence[Sample], rows: SequenceCollator) -> Batch:
        """Builds a micro-batch with standardised poses and actions. Raises for a sample of another kind of robot.

        A robot's kind, or `form`, is its cameras and the sizes of its vectors. `labels` has the actions, and
        `last_positions` the positions in the flattened input at which they are predicted.
        """
        for sample in samples:
            if sample.cache.form != (form := self.tower_configs[ACTION]["form"]):
                raise ShardlineError(f"'{sample.cache.dataset}' has {sample.cache.form}, but the model takes {form}.")
        sequences = [sample.fields[INPUT_IDS] for sample in samples]
        batch, starts = rows.collate(sequences)
        poses = self._standardise(samples, POSE)
        return batch | {
            **self.collate_media(samples, starts),
            "pose_values": poses if samples else np.zeros((1, poses.shape[1]), dtype=np.float32),
            "pose_positions": starts + np.array(list(map(find_media_end, samples)), dtype=np.int64),
            "last_positions": starts + np.array([len(ids) - 1 for ids in sequences], dtype=np.int64),
            "labels": self._standardise(samples, ACTION),
        }

    def split_scores(self, samples: Sequence[Sample], scores: Sequence[Tensor]) -> list[Array]:
        """Returns each sample's predicted action, converted back to the data's units."""
        return list(scores[0].cpu().numpy() * self.tower_configs[ACTION]["spread"] + self.tower_configs[ACTION]["mean"])

    def prediction(self, record: Record, results: list[Array]) -> dict[str, Any]:
        """Returns a step's line of the predictions file: the action, to six significant digits."""
        return {ACTION: [float(f"{value:.6g}") for value in results[0]]}

    def answer(self, model: InferenceContext, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Reads each text as a JSON observation, and yields the action as a list and as the text `output`."""
        for (action,) in model.predict_contents(list(map(self._parse_observation, texts))):
            yield {ACTION: action.tolist(), "output": " ".join(f"{value:.4g}" for value in action)}

    def _standardise(self, samples: Sequence[Sample], field: str) -> Array:
        mean, std = self.tower_configs[field]["mean"], self.tower_configs[field]["spread"]
        return concat_arrays(((s.fields[field][None] - mean) / std for s in samples), len(mean), dtype=np.float32)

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
