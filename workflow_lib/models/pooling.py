"""Lets a classification head that reads a row's first token work on a packed row of many samples."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from workflow_lib.batching.generator import Batch


@contextmanager
def pool_first_tokens(model: PreTrainedModel, batch: Batch) -> Iterator[None]:
    """Within this context, the pooler or head gets each packed sample's first token as a separate row.

    It does nothing for a padded batch.

    A packed batch has its samples end to end in one row, and is known by its key `lengths`.
    """
    if "lengths" not in batch:
        yield
        return

    def first_tokens(states: Tensor) -> Tensor:
        return states[0, batch["position_ids"][0] == 0][:, None]

    def replace_states(module: Any, args: Any, outputs: Any) -> None:
        outputs["last_hidden_state"] = first_tokens(outputs[0])

    if pooler := getattr(model.base_model, "pooler", None):
        hook = pooler.register_forward_pre_hook(lambda module, args: (first_tokens(args[0]),))
    else:
        hook = model.base_model.register_forward_hook(replace_states)
    with hook:
        yield
