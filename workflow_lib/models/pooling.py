"""Heads that read a sample's first token, in a row that holds many samples."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from workflow_lib.batching.generator import Batch


@contextmanager
def pool_first_tokens(net: PreTrainedModel, batch: Batch) -> Iterator[None]:
    """The head sees each packed sample's first token as a row of its own."""
    if "lengths" not in batch:
        yield
        return

    def firsts(states: Tensor) -> Tensor:
        return states[0, batch["position_ids"][0] == 0][:, None]

    def replace_states(module: Any, arguments: Any, outputs: Any) -> None:
        outputs["last_hidden_state"] = firsts(outputs[0])

    if pooler := getattr(net.base_model, "pooler", None):
        hook = pooler.register_forward_pre_hook(lambda module, arguments: (firsts(arguments[0]),))
    else:
        hook = net.base_model.register_forward_hook(replace_states)
    with hook:
        yield
