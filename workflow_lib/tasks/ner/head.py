"""Which tags a run's model predicts."""

from typing import Any

from workflow_lib.core.errors import ShardlineError
from workflow_lib.tagging.schemes import OUTSIDE, is_tag
from workflow_lib.tasks.base import Head


def choose_head(base_config: dict[str, Any], labels: list[str] | None) -> Head:
    """Keeps the base model's head, in its own order, where it has exactly the tags that are needed."""
    id2label = base_config.get("id2label") or {}
    own = [id2label[number] for number in sorted(id2label, key=int)]
    if labels is None:
        if not own or not all(map(is_tag, own)):
            raise ShardlineError(
                "training.max_steps is 0, but the model has no trained NER head to score: its labels are "
                f"{own[:5]}, not tags such as B-PER. Name a trained tagger, or train for some steps."
            )
        return Head(labels=own, inherited=True)
    if not labels:
        raise ShardlineError("The training data holds no entity. Check the dataset's `tag_column`.")
    needed = [OUTSIDE, *(f"{prefix}-{label}" for label in labels for prefix in "BI")]
    return Head(labels=own, inherited=True) if set(own) == set(needed) else Head(labels=needed, inherited=False)
