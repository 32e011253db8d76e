"""Runs a language model on preference pairs, and gives their losses, rewards and predictions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array
from workflow_lib.core.records import Record
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.dropout import disable_dropout
from workflow_lib.models.loading import ModelLoader
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.dpo import DpoSettings
from workflow_lib.tasks.dpo.losses import chosen_minus_rejected, compute_pair_losses
from workflow_lib.tasks.language.chat_learner import ChatLearner
from workflow_lib.tasks.language.model import LOSS_COLUMN, CausalLanguageModel
from workflow_lib.tasks.learner import REFERENCE_LOG_PROBS, TaskModel, TaskOutput

TIE_TOLERANCE = 1e-4
"""Two rewards that are closer than this differ only by rounding, and their pair counts as half right."""


class DpoModel(CausalLanguageModel):
    """A causal language model with the preference loss that the settings name. Dropout is turned off."""

    def __init__(self, net: PreTrainedModel, settings: DpoSettings) -> None:
        super().__init__(net)
        self._settings = settings
        disable_dropout(net)  # its noise would count as reward

    def forward(self, batch: Batch) -> TaskOutput:
        """Returns the loss summed over the pairs. The scores are one tensor, with a row of five values for each pair.

        They are the chosen and the rejected reply's log-probability, their rewards in that order, and the pair's loss.
        The logged sums have the names that TRL gives them.
        """
        sums, outputs = self.compute_sample_sums(batch)
        log_probs = -sums[:, LOSS_COLUMN].view(-1, 2)
        # A token counts by its reply's weight, as it does in the log-probability.
        lengths = sums.new_zeros(len(sums)).index_add(0, batch["label_owners"], batch["label_weights"].to(sums.dtype))
        pairs = compute_pair_losses(self._settings, log_probs, batch[REFERENCE_LOG_PROBS], lengths.view(-1, 2))
        scores = torch.cat([log_probs, pairs.rewards, pairs.losses[:, None]], dim=1).detach()
        logged = {
            "rewards/chosen": pairs.rewards[:, 0],
            "rewards/rejected": pairs.rewards[:, 1],
            "rewards/margins": chosen_minus_rejected(pairs.rewards),
            "rewards/accuracies": _pair_accuracies(scores),
            "logps/chosen": pairs.log_probs[:, 0],
            "logps/rejected": pairs.log_probs[:, 1],
        }
        logged_sums = {name: values.detach().sum() for name, values in logged.items()}
        output = TaskOutput(pairs.losses.sum(), (scores,), logged_sums=logged_sums)
        return self.add_router_loss(output, outputs, batch, len(scores))


class DpoLearner(ChatLearner):
    """The learner of the `dpo` task."""

    def __init__(self, settings: DpoSettings) -> None:
        self._settings = settings

    def build_model(self, base: ModelLoader) -> TaskModel:
        """Loads the base model and wraps it with the preference loss."""
        return DpoModel(base.load(self.auto_class), self._settings)

    def collate(self, samples: Sequence[Sample], rows: SequenceCollator) -> Batch:
        """Builds a micro-batch with each pair's chosen and rejected conversation, and their reference log-probs."""
        # The field is missing if the loss needs no reference, and while the reference itself is being computed.
        reference = [sample.fields.get(REFERENCE_LOG_PROBS, np.zeros(2))[:2] for sample in samples]
        batch = super().collate(samples, rows)
        return batch | {REFERENCE_LOG_PROBS: np.array(reference, dtype=np.float32).reshape(-1, 2)}

    def measure(self, samples: Sequence[Sample], results: Sequence[Array]) -> dict[str, float]:
        """Returns the validation reward accuracy: the share of pairs whose chosen reply has the higher reward."""
        return {"reward_accuracy": _mean_accuracy(results)}

    def prediction(self, record: Record, results: list[Array]) -> dict[str, Any]:
        """Returns a pair's line of the predictions file: its scores by name, or an empty dict for a dropped pair.

        `correct` is 1 if the chosen reply has the higher reward, 0 if it has the lower, and 0.5 for a tie.
        """
        names = ("chosen_log_probability", "rejected_log_probability", "chosen_reward", "rejected_reward", "loss")
        return dict(zip(names, results[0].tolist(), strict=True), correct=_mean_accuracy(results)) if results else {}


def _pair_accuracies(scores: Tensor) -> Tensor:
    margins = chosen_minus_rejected(scores[:, 2:4])
    return torch.where(margins.abs() < TIE_TOLERANCE, 0.5, (margins > 0).float())


def _mean_accuracy(scores: Sequence[Array]) -> float:
    return float(_pair_accuracies(torch.from_numpy(np.stack(scores))).double().mean())
