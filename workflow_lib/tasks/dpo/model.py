"""The sigmoid loss, against the starting model's stored log-probabilities."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import logsigmoid
from transformers import PreTrainedModel

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array
from workflow_lib.core.records import Record
from workflow_lib.models.dropout import turn_dropout_off
from workflow_lib.models.loading import Pretrained
from workflow_lib.models.rows import Rows
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.dpo import DpoSettings
from workflow_lib.tasks.language.chat import sides_of
from workflow_lib.tasks.language.model import LOSS, Decoder, collate_lessons
from workflow_lib.tasks.language.replying import ChatLearner, lesson_of
from workflow_lib.tasks.learner import BASELINE, Output, TaskModel

TIE = 1e-4
"""Rewards nearer than this differ only by rounding, and count as half right."""


class DpoModel(Decoder):
    """Its scores: the chosen and the rejected reply's log-probability, their rewards, and the pair's loss."""

    def __init__(self, net: PreTrainedModel, settings: DpoSettings) -> None:
        super().__init__(net)
        self._settings = settings
        turn_dropout_off(net)  # the baseline had none, and its noise would pass for reward

    def forward(self, batch: Batch) -> Output:
        sums, outputs = self.sums(batch)
        log_probabilities = -sums[:, LOSS].view(-1, 2)
        rewards = self._settings.beta * (log_probabilities - batch[BASELINE])
        margins, doubt = rewards[:, 0] - rewards[:, 1], self._settings.label_smoothing
        losses = -(1 - doubt) * logsigmoid(margins) - doubt * logsigmoid(-margins)
        scores = torch.cat([log_probabilities, rewards, losses[:, None]], dim=1).detach()
        return self.with_router_loss(Output(losses.sum(), (scores,)), outputs, batch, len(losses))


class DpoLearner(ChatLearner):
    def __init__(self, settings: DpoSettings) -> None:
        self._settings = settings

    def build_model(self, base: Pretrained) -> TaskModel:
        return DpoModel(base.load(self.auto_class), self._settings)

    def collate(self, samples: Sequence[Sample], rows: Rows) -> Batch:
        baseline = [sample.fields.get(BASELINE, np.zeros(2))[:2] for sample in samples]  # none while it is computed
        batch = collate_lessons([[lesson_of(side)] for sample in samples for side in sides_of(sample)], rows)
        return batch | {BASELINE: np.array(baseline, dtype=np.float32).reshape(-1, 2)}

    def measure(self, samples: Sequence[Sample], results: Sequence[Array]) -> dict[str, float]:
        return {"reward_accuracy": float(np.mean(list(map(_credit, results))))}

    def prediction(self, record: Record, results: list[Array]) -> dict[str, Any]:
        names = ("chosen_log_probability", "rejected_log_probability", "chosen_reward", "rejected_reward", "loss")
        return dict(zip(names, results[0].tolist(), strict=True), correct=_credit(results[0])) if results else {}


def _credit(scores: Array) -> float:
    margin = scores[2] - scores[3]
    return 0.5 if abs(margin) < TIE else float(margin > 0)
