"""Runs a model on packed or padded rows, and checks that the two give the same result."""

from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from workflow_lib.batching.generator import Batch, to_device
from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.attention import PACKED_ATTENTION, PackedRow
from workflow_lib.models.rows import Rows

TOLERANCE = 1e-3
"""Of the outputs' spread. Rounding gives about 1e-5; samples that see each other give 1e-2 or more."""


def enable_packing(model: PreTrainedModel) -> None:
    model.set_attn_implementation(PACKED_ATTENTION)


def first_position(model: PreTrainedModel) -> int:
    """RoBERTa and its kin count positions from just past their padding id."""
    padding = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    return 0 if padding is None else int(padding) + 1


def model_inputs(model: PreTrainedModel, batch: Batch) -> dict[str, Any]:
    """The keywords for a transformers model, from what `Rows` laid out."""
    inputs = {"input_ids": batch["input_ids"]}
    if getattr(model.config, "use_cache", False):
        inputs["use_cache"] = False
    if "lengths" not in batch:
        return inputs | {"attention_mask": batch["attention_mask"]}
    row = PackedRow(batch["lengths"], batch["input_ids"].device)
    return inputs | {"position_ids": batch["position_ids"] + first_position(model), "packed_row": row}


@torch.no_grad()
def check_packing(model: PreTrainedModel, name: str, longest: int, pad_id: int) -> None:
    """Most ways to pack are silently wrong on some model family. Leaves the model set to pack."""
    # The run's longest length is among them, since sliding windows only show on long samples.
    lengths = [min(length, longest) for length in (7, longest, 12, 11, 3)]
    usable = np.setdiff1d(np.arange(model.config.vocab_size), [pad_id])
    sequences = [np.random.default_rng(number).choice(usable, length) for number, length in enumerate(lengths)]

    def outputs(packed: bool) -> torch.Tensor:
        batch, starts = Rows(packed, pad_id).lay_out(sequences)
        states = model.base_model(**model_inputs(model, to_device(batch, model.device)))[0].flatten(0, 1)
        return torch.cat([states[start : start + length] for start, length in zip(starts, lengths, strict=True)])

    advice = "Set batching.strategy to `bucketed` (nearly as fast) or `padded`."
    model.eval()
    padded = outputs(packed=False)
    try:
        enable_packing(model)
        error = float((outputs(packed=True) - padded).abs().max() / padded.std())
    except (TypeError, ValueError, RuntimeError, IndexError, KeyError) as failure:
        raise ShardlineError(f"{name} cannot run on packed samples ({failure}). {advice}") from failure
    if not error <= TOLERANCE:
        raise ShardlineError(
            f"{name} cannot pack: its packed outputs differ from its padded ones by {error:.2g} of their spread. "
            f"{advice}"
        )
