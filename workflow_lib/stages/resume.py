"""For `plan`: finds the checkpoint that `resume_from` names, and checks that this run can go on from it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from workflow_lib.batching.continuation import PlanProgress, compute_progress
from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.spec import ParentCheckpoint, RunSpec, TokenizedDataset
from workflow_lib.training.store import RunStore, find_checkpoint_damage


class ResumeCheckpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.store = RunStore(folder.resolve().parent)
        if not self.store.spec_path.exists():
            raise ShardlineError(
                f"training.resume_from: {folder} is not in its store, whose plan says what it has seen."
            )
        if damage := find_checkpoint_damage(folder):
            raise ShardlineError(f"training.resume_from: {folder} is damaged: {damage}. Name an earlier checkpoint.")
        self._provenance = Provenance.read(folder / PROVENANCE_FILE)
        if not self._provenance.resumable:
            raise ShardlineError(
                f"training.resume_from: {folder} holds weights only. Name a `step-N` folder with optimizer state, "
                "or start afresh from a finished model with model.name."
            )
        from workflow_lib.training.checkpoints import CheckpointReader  # torch takes seconds to import

        CheckpointReader(folder).read_metadata()  # a refusal comes before the queue

    @property
    def parent(self) -> ParentCheckpoint:
        made = self._provenance
        return ParentCheckpoint(
            identity=made.identity, step=made.step, consumed_samples=made.consumed_samples, files=made.files
        )

    def data_history(self, data: Sequence[TokenizedDataset], skip_steps: int) -> PlanProgress:
        """Datasets are matched by content, so one that has changed counts as new."""
        spec = self.store.spec
        if skip_steps > (left := spec.steps - self._provenance.step):
            raise ShardlineError(f"training.skip_steps is {skip_steps}, but that run had only {left} steps left.")
        past = compute_progress(self.store.plan, self._provenance.step, skip_steps)
        visits = np.split(past.visit_counts, np.cumsum([old.cache.num_samples for old in spec.data])[:-1])
        known = {old.content: seen for old, seen in zip(spec.data, visits, strict=True)}
        matched = [known.get(new.content, np.zeros(new.cache.num_samples, dtype=np.int64)) for new in data]
        return replace(past, visit_counts=np.concatenate(matched))

    def check_same_model(self, spec: RunSpec) -> None:
        def shape(run: RunSpec) -> dict[str, object]:
            return {
                "model.name": run.weights.files,
                "model.overrides": {key: value for key, value in run.overrides.items() if "drop" not in key},
                "model.tokenizer": run.tokenizer.files["tokenizer.json"],
                "task": run.task,
                "set of labels": run.head.labels,
                "training.freeze": run.training.freeze,
                "training.lora": run.training.lora,
            }

        for what, theirs in shape(self.store.spec).items():
            if shape(spec)[what] != theirs:
                raise ShardlineError(
                    f"training.resume_from: {self.folder} was trained with another {what}, so its weights and "
                    "optimizer state do not fit. Use the same, or start from its final model with model.name."
                )
        if spec.steps <= self._provenance.step:
            raise ShardlineError(
                f"training.resume_from is at step {self._provenance.step}, which leaves nothing to train. "
                "Raise `epochs` or `max_steps`: they count from the very start."
            )
