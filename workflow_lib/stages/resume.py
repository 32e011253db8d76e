"""Opens the checkpoint that `training.resume_from` names, and checks for `plan` that a run can resume from it.

A training's store is its folder, which holds its checkpoints and its plan: the list of the samples of every step.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from workflow_lib.batching.continuation import VISITS_DTYPE, PlanProgress, compute_progress
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.mapped_arrays import concat_to_disk
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.spec import ParentCheckpoint, RunSpec, TokenizedDataset
from workflow_lib.training.store import RunStore, find_checkpoint_damage


class ResumeCheckpoint:
    """Represents a `step-N` folder of an earlier training, from which a new training continues."""

    def __init__(self, folder: Path) -> None:
        """Raises if the checkpoint is outside its store, is damaged, or has no optimizer state."""
        self.folder = folder
        self._store, self._place = RunStore(folder.resolve().parent), f"training.resume_from: {folder}"
        if not self._store.spec_path.exists():
            raise ShardlineError(f"{self._place} is not in its store, whose plan lists the samples trained on.")
        if damage := find_checkpoint_damage(folder):
            raise ShardlineError(f"{self._place} is damaged: {damage}. Name an earlier checkpoint.")
        provenance = Provenance.read(folder / PROVENANCE_FILE)
        if not provenance.resumable:
            fix = "Name a `step-N` folder with optimizer state, or start afresh from a finished model with model.name."
            raise ShardlineError(f"{self._place} holds weights only. {fix}")
        self.parent = ParentCheckpoint(**provenance.model_dump(include=set(ParentCheckpoint.model_fields)))
        """The checkpoint as the new training's spec records it."""
        self._num_tokens = _count_trained_tokens(provenance)
        from workflow_lib.training.checkpoints import CheckpointReader  # torch takes seconds to import

        CheckpointReader(folder).read_metadata()  # so that an unsafe checkpoint is refused before any job is queued

    def data_history(self, data: Sequence[TokenizedDataset], skip_steps: int) -> PlanProgress:
        """Returns the earlier training's progress, with how often it used each sample of `data`.

        The `skip_steps` steps after the checkpoint count as used. Datasets are matched by content, so one that has
        changed counts as new.
        """
        spec = self._store.spec
        if skip_steps > (left := spec.steps - self.parent.step):
            raise ShardlineError(f"training.skip_steps is {skip_steps}, but that run had only {left} steps left.")
        progress = compute_progress(self._store.plan, self.parent.step, skip_steps, self._num_tokens)
        old_counts = np.split(progress.visit_counts, np.cumsum([old.cache.num_samples for old in spec.data])[:-1])
        by_content = {old.content: counts for old, counts in zip(spec.data, old_counts, strict=True)}
        new_counts = [by_content.get(new.content, np.zeros(new.cache.num_samples, VISITS_DTYPE)) for new in data]
        return replace(progress, visit_counts=concat_to_disk(new_counts, VISITS_DTYPE))

    def check_same_model(self, spec: RunSpec) -> None:
        """Raises if the checkpoint's weights and optimizer state do not fit `spec`, or if no step is left to train."""
        for key, value in _model_settings(self._store.spec).items():
            if _model_settings(spec)[key] != value:
                raise ShardlineError(
                    f"{self._place} was trained with another {key}, so its weights and optimizer state do not fit. "
                    f"Use the same {key}, or start from its final model with model.name."
                )
        if spec.steps <= self.parent.step:
            problem = f"training.resume_from is at step {self.parent.step}, which leaves nothing to train."
            raise ShardlineError(f"{problem} Raise `epochs`, `max_steps` or `max_tokens`: they count from step 1.")


def _count_trained_tokens(provenance: Provenance) -> int:
    """Returns the tokens that led to a checkpoint, in its own training and in those that it resumed."""
    earlier = _count_trained_tokens(provenance.resumed_from) if provenance.resumed_from else 0
    return earlier + sum(data.consumed_tokens for data in provenance.datasets)


def _model_settings(spec: RunSpec) -> dict[str, object]:
    """Returns what must stay the same across a resume, by the name that the user knows. Dropout may change."""
    return {
        "model.name": spec.weights.files,
        "model.overrides": {key: value for key, value in spec.overrides.items() if "drop" not in key},
        "model.tokenizer": spec.tokenizer.files["tokenizer.json"],
        "task": spec.task,
        "set of labels": spec.head.labels,
        "training.freeze": spec.training.freeze,
        "training.lora": spec.training.lora,
    }
