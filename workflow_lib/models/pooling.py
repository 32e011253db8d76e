"""Lets a classification head that reads a row's first token, or its mean, work on a packed row of many samples."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from workflow_lib.batching.generator import Batch
from workflow_lib.core.devices import copy_to_device


@contextmanager
def pool_first_tokens(model: PreTrainedModel, batch: Batch) -> Iterator[None]:
    """Within this context, the pooler or head gets each packed sample's first token as a separate row.

    A head that averages the tokens, as ModernBERT's does, gets their mean. It does nothing for a padded batch.

    A packed batch has its samples end to end in one row, and is known by its key `lengths`.
    """
    if "lengths" not in batch:
        yield
        return

    lengths = np.array(batch["lengths"])

    def pool(states: Tensor) -> Tensor:
        if getattr(model.config, "classifier_pooling", None) != "mean":
            return states[0, copy_to_device(lengths.cumsum() - lengths, states.device)][:, None]
        owners = copy_to_device(np.arange(len(lengths)).repeat(lengths), states.device)
        sums = states.new_zeros(len(lengths), states.shape[-1], dtype=torch.float32)
        sums = sums.index_add(0, owners, states[0, : len(owners)].float())  # the row may end in padding
        return (sums / copy_to_device(lengths, states.device)[:, None]).to(states.dtype)[:, None]

    def replace_states(module: Any, args: Any, outputs: Any) -> None:
        outputs["last_hidden_state"] = pool(outputs[0])

    if pooler := getattr(model.base_model, "pooler", None):
        hook = pooler.register_forward_pre_hook(lambda module, args: (pool(args[0]),))
    else:
        hook = model.base_model.register_forward_hook(replace_states)
    with hook:
        yield
