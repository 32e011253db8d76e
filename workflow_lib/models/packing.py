"""Runs a model on packed or padded rows, and checks that the two give the same result."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from workflow_lib.batching.generator import Batch, to_device
from workflow_lib.core.errors import ShardlineError
from workflow_lib.kernels.attention.packed_row import PackedRow
from workflow_lib.models.attention import use_packed_attention
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.towers import TOWERS_MODULE_NAME

TOLERANCE = 1e-3
"""Of the outputs' size. Rounding gives about 1e-5; samples that see each other give 1e-2 or more."""

OutputsFn = Callable[[bool], torch.Tensor]
"""Of some samples, packed or padded."""


def enable_packing(model: PreTrainedModel, eager: bool = False) -> None:
    towers = model._modules.pop(TOWERS_MODULE_NAME, None)  # transformers would hand the setting on to a vision model
    use_packed_attention(model, eager)
    if towers:
        model.add_module(TOWERS_MODULE_NAME, towers)


def get_position_offset(model: PreTrainedModel) -> int:
    """RoBERTa and its kin count positions from just past their padding id."""
    padding = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    return 0 if padding is None else int(padding) + 1


def build_model_inputs(model: PreTrainedModel, batch: Batch) -> dict[str, Any]:
    """The keywords for a transformers model, from what `Rows` laid out."""
    names = ["input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask"]
    names += ["token_type_ids"] * (getattr(model.config, "type_vocab_size", 0) > 1)
    inputs = {name: batch[name] for name in names if name in batch}
    if getattr(model.config, "use_cache", False):
        inputs["use_cache"] = False
    if "lengths" not in batch:
        return inputs
    inputs["packed_row"] = row = PackedRow(batch["lengths"], device := batch["input_ids"].device)
    if "decoder_lengths" in batch:
        return inputs | {"decoder_row": PackedRow(batch["decoder_lengths"], device, group_like=row)}
    return inputs | {"position_ids": batch["position_ids"] + get_position_offset(model)}


@torch.no_grad()
def check_packing(
    model: PreTrainedModel, name: str, max_length: int, pad_id: int, task_outputs: OutputsFn | None = None
) -> None:
    """Most ways to pack are silently wrong on some model family. Leaves the model set to pack."""
    # The run's longest length is among them, since sliding windows only show on long samples.
    lengths = [min(length, max_length) for length in (7, max_length, 12, 11, 3)]
    usable = np.setdiff1d(np.arange(model.config.vocab_size), [pad_id])
    sequences = [np.random.default_rng(number).choice(usable, length) for number, length in enumerate(lengths)]

    def states(packed: bool) -> torch.Tensor:
        rows, backbone, given = SequenceCollator(packed, pad_id), model.base_model, sequences
        batch, starts = rows.collate(given)
        if model.config.is_encoder_decoder:
            decoder, starts = rows.collate(given := [sequence[:9] for sequence in reversed(sequences)])
            batch |= {f"decoder_{key}": value for key, value in decoder.items()}
        found = backbone(**build_model_inputs(model, to_device(batch, model.device)))[0].flatten(0, 1)
        return torch.cat([found[start : start + len(ids)] for start, ids in zip(starts, given, strict=True)])

    advice = "Set batching.strategy to `bucketed` (nearly as fast) or `padded`."
    model.eval()
    padded = {outputs: outputs(False) for outputs in filter(None, [states, task_outputs])}
    try:
        enable_packing(model)
        error = max(
            float((run(True) - plain).abs().max() / plain.square().mean().sqrt()) for run, plain in padded.items()
        )
    except (TypeError, ValueError, RuntimeError, IndexError, KeyError) as failure:
        raise ShardlineError(f"{name} cannot run on packed samples ({failure}). {advice}") from failure
    if not error <= TOLERANCE:
        raise ShardlineError(
            f"{name} cannot pack: its packed outputs differ from its padded ones by {error:.2g} of their size. {advice}"
        )
