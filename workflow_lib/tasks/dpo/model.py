"""Computes DPO's sigmoid loss against the stored log-probabilities of the starting model."""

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
from workflow_lib.tasks.language.chat_learner import ChatLearner, label_conversations
from workflow_lib.tasks.language.model import LOSS_COLUMN, CausalLanguageModel
from workflow_lib.tasks.learner import REFERENCE_LOG_PROBS, TaskModel, TaskOutput

TIE_TOLERANCE = 1e-4
"""Two rewards that are closer than this differ only by rounding, and their pair counts as half right."""


class DpoModel(CausalLanguageModel):
    """A causal language model with the DPO loss. Dropout is turned off.

    A reply's reward is `beta` times its log-probability's gain over the starting model.
    """

    def __init__(self, net: PreTrainedModel, settings: DpoSettings) -> None:
        super().__init__(net)
        self._settings = settings
        disable_dropout(net)  # the reference log-probs had no dropout, so its noise would count as reward

    def forward(self, batch: Batch) -> TaskOutput:
        """Returns the loss summed over the pairs. The scores are one tensor, with a row of five values for each pair.

        They are the chosen and the rejected reply's log-probability, their rewards in that order, and the pair's loss.
        """
        sums, outputs = self.compute_sample_sums(batch)
        log_probs = -sums[:, LOSS_COLUMN].view(-1, 2)
        rewards = self._settings.beta * (log_probs - batch[REFERENCE_LOG_PROBS])
        margins, smoothing = rewards[:, 0] - rewards[:, 1], self._settings.label_smoothing
        losses = -(1 - smoothing) * logsigmoid(margins) - smoothing * logsigmoid(-margins)
        scores = torch.cat([log_probs, rewards, losses[:, None]], dim=1).detach()
        return self.add_router_loss(TaskOutput(losses.sum(), (scores,)), outputs, batch, len(losses))


class DpoLearner(ChatLearner):
    """The learner of the `dpo` task."""

    def __init__(self, settings: DpoSettings) -> None:
        self._settings = settings

    def build_model(self, base: ModelLoader) -> TaskModel:
        """Loads the base model and wraps it with the DPO loss."""
        return DpoModel(base.load(self.auto_class), self._settings)

    def collate(self, samples: Sequence[Sample], rows: SequenceCollator) -> Batch:
        """Builds a micro-batch with two sequences for each pair, and with the pairs' reference log-probs."""
        # The field is missing while the reference log-probs themselves are being computed.
        reference = [sample.fields.get(REFERENCE_LOG_PROBS, np.zeros(2))[:2] for sample in samples]
        batch = self.collate_labelled([[seq] for sample in samples for seq in label_conversations(sample)], rows)
        return batch | {REFERENCE_LOG_PROBS: np.array(reference, dtype=np.float32).reshape(-1, 2)}

    def measure(self, samples: Sequence[Sample], results: Sequence[Array]) -> dict[str, float]:
        """Returns the validation reward accuracy: the share of pairs whose chosen reply has the higher reward."""
        return {"reward_accuracy": float(np.mean(list(map(_pair_accuracy, results))))}

    def prediction(self, record: Record, results: list[Array]) -> dict[str, Any]:
        """Returns a pair's line of the predictions file: its scores by name, or an empty dict for a dropped pair.

        `correct` is 1 if the chosen reply has the higher reward, 0 if it has the lower, and 0.5 for a tie.
        """
        names = ("chosen_log_probability", "rejected_log_probability", "chosen_reward", "rejected_reward", "loss")
        return dict(zip(names, results[0].tolist(), strict=True), correct=_pair_accuracy(results[0])) if results else {}


def _pair_accuracy(scores: Array) -> float:
    margin = scores[2] - scores[3]
    return 0.5 if abs(margin) < TIE_TOLERANCE else float(margin > 0)
