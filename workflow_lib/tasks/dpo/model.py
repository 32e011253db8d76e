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
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.dropout import disable_dropout
from workflow_lib.models.loading import ModelLoader
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.dpo import DpoSettings
from workflow_lib.tasks.language.chat_encoder import split_conversations
from workflow_lib.tasks.language.chat_learner import ChatLearner, to_labelled_sequence
from workflow_lib.tasks.language.model import LOSS_COLUMN, CausalLanguageModel, collate_labelled_sequences
from workflow_lib.tasks.learner import REFERENCE_LOG_PROBS, TaskModel, TaskOutput

TIE_TOLERANCE = 1e-4
"""Rewards nearer than this differ only by rounding, and count as half right."""


class DpoModel(CausalLanguageModel):
    """Its scores: the chosen and the rejected reply's log-probability, their rewards, and the pair's loss."""

    def __init__(self, net: PreTrainedModel, settings: DpoSettings) -> None:
        super().__init__(net)
        self._settings = settings
        disable_dropout(net)  # the baseline had none, and its noise would pass for reward

    def forward(self, batch: Batch) -> TaskOutput:
        sums, outputs = self.compute_sample_sums(batch)
        log_probabilities = -sums[:, LOSS_COLUMN].view(-1, 2)
        rewards = self._settings.beta * (log_probabilities - batch[REFERENCE_LOG_PROBS])
        margins, doubt = rewards[:, 0] - rewards[:, 1], self._settings.label_smoothing
        losses = -(1 - doubt) * logsigmoid(margins) - doubt * logsigmoid(-margins)
        scores = torch.cat([log_probabilities, rewards, losses[:, None]], dim=1).detach()
        return self.add_router_loss(TaskOutput(losses.sum(), (scores,)), outputs, batch, len(losses))


class DpoLearner(ChatLearner):
    def __init__(self, settings: DpoSettings) -> None:
        self._settings = settings

    def build_model(self, base: ModelLoader) -> TaskModel:
        return DpoModel(base.load(self.auto_class), self._settings)

    def collate(self, samples: Sequence[Sample], rows: SequenceCollator) -> Batch:
        baseline = [
            sample.fields.get(REFERENCE_LOG_PROBS, np.zeros(2))[:2] for sample in samples
        ]  # none while it is computed
        batch = collate_labelled_sequences(
            [[to_labelled_sequence(side)] for sample in samples for side in split_conversations(sample)], rows
        )
        return batch | {REFERENCE_LOG_PROBS: np.array(baseline, dtype=np.float32).reshape(-1, 2)}

    def measure(self, samples: Sequence[Sample], results: Sequence[Array]) -> dict[str, float]:
        return {"reward_accuracy": float(np.mean(list(map(_pair_accuracy, results))))}

    def prediction(self, record: Record, results: list[Array]) -> dict[str, Any]:
        names = ("chosen_log_probability", "rejected_log_probability", "chosen_reward", "rejected_reward", "loss")
        return dict(zip(names, results[0].tolist(), strict=True), correct=_pair_accuracy(results[0])) if results else {}


def _pair_accuracy(scores: Array) -> float:
    margin = scores[2] - scores[3]
    return 0.5 if abs(margin) < TIE_TOLERANCE else float(margin > 0)
