"""Decides when to validate during training, which steps are the best, and when to stop early.

A training's identity is the hash of its inputs. A run whose identity changes is trained again.
"""

from collections.abc import Collection, Iterable
from typing import Any

from workflow_lib.core.digests import digest_value
from workflow_lib.core.settings import VersionedModel
from workflow_lib.training.settings import ValidationSettings
from workflow_lib.training.spec import TokenizedDataset

LOSS_METRIC = "loss"
"""The name of the mean validation loss, in the log and in `validation.metric`."""


class ValidationMonitor(VersionedModel):
    """Holds a training's validation data and rule.

    Unless it affects the final model, it is not part of the training's identity, and a later plan may replace it.
    """

    settings: ValidationSettings
    metric: str
    """The name of the score that ranks the steps. Lower is better for the loss, and higher for any other metric."""
    data: list[TokenizedDataset]
    """The validation split of each dataset that has one. They are scored together, as one set."""

    @property
    def data_digest(self) -> str:
        """Returns the digest of the validation data, which is logged with each score."""
        return digest_value([data.content for data in self.data])[:16]

    @property
    def selection_digest(self) -> str | None:
        """Returns what validation adds to the training's identity, or None if it cannot affect the final model."""
        rule = self.settings.model_dump(exclude={"split", "metric"}, exclude_defaults=True)
        return digest_value([rule, self.metric, self.data_digest]) if self.settings.affects_final_model else None

    def should_validate(self, step: int, total_steps: int, epoch_ends: list[int]) -> bool:
        """Returns whether to validate after a step. `epoch_ends` lists the last step of each epoch."""
        every = self.settings.every_steps
        return step == total_steps or (step % every == 0 if every else step in epoch_ends)

    def sort_steps_by_score(self, history: Iterable[dict[str, Any]]) -> list[int]:
        """Returns the steps in a validation log, best first and then earliest. Scores on other data are ignored."""
        sign = 1 if self.metric == LOSS_METRIC else -1
        scores = {line["step"]: sign * line[self.metric] for line in history if line["data"] == self.data_digest}
        return sorted(scores, key=lambda step: (scores[step], step))

    def should_stop_early(self, best_steps: Collection[int]) -> bool:
        """Returns whether `patience` validations have followed the best. `best_steps` is sorted best first."""
        best, patience = next(iter(best_steps), 0), self.settings.patience
        return patience is not None and sum(step > best for step in best_steps) >= patience
