"""What is validated during training, and what follows from its scores: the best steps, and early stopping."""

from collections.abc import Collection, Iterable
from typing import Any

from workflow_lib.core.digests import digest_value
from workflow_lib.core.settings import VersionedModel
from workflow_lib.training.settings import ValidationSettings
from workflow_lib.training.spec import TokenizedDataset

LOSS_METRIC = "loss"


class ValidationMonitor(VersionedModel):
    """Unless it picks the model it is no part of the identity, and a later plan may replace it."""

    settings: ValidationSettings
    metric: str
    data: list[TokenizedDataset]

    @property
    def data_digest(self) -> str:
        return digest_value([data.content for data in self.data])[:16]

    @property
    def selection_digest(self) -> str | None:
        """Its part in the identity."""
        rule = self.settings.model_dump(exclude={"split", "metric"}, exclude_defaults=True)
        return digest_value([rule, self.metric, self.data_digest]) if self.settings.affects_final_model else None

    def should_validate(self, step: int, total_steps: int, epoch_ends: list[int]) -> bool:
        every = self.settings.every_steps
        return step == total_steps or (step % every == 0 if every else step in epoch_ends)

    def sort_steps_by_score(self, history: Iterable[dict[str, Any]]) -> list[int]:
        """The validated steps, best first. Of two equal ones the earlier is better."""
        sign = 1 if self.metric == LOSS_METRIC else -1
        scores = {line["step"]: sign * line[self.metric] for line in history if line["data"] == self.data_digest}
        return sorted(scores, key=lambda step: (scores[step], step))

    def should_stop_early(self, best_steps: Collection[int]) -> bool:
        best, patience = next(iter(best_steps), 0), self.settings.patience
        return patience is not None and sum(step > best for step in best_steps) >= patience
