"""Runs a model on packed or padded rows, and checks that the two give the same result.

A packed row holds the tokens of several samples end to end, with no padding.
"""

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
"""The most that packed and padded outputs may differ, relative to their root mean square.

Rounding gives about 1e-5; samples that attend to each other give 1e-2 or more.
"""

OutputsFn = Callable[[bool], torch.Tensor]
"""Returns a model's outputs for some fixed samples: packed if the argument is True, and otherwise padded."""


def enable_packing(model: PreTrainedModel, eager: bool = False) -> None:
    """Switches the language model to packed attention, and leaves its encoders of images and other media as they are.

    From then on, the model takes only packed batches. `eager` uses explicit matrix products in place of torch's SDPA.
    """
    towers = model._modules.pop(TOWERS_MODULE_NAME, None)  # transformers would hand the setting on to a vision model
    use_packed_attention(model, eager)
    if towers:
        model.add_module(TOWERS_MODULE_NAME, towers)


def get_position_offset(model: PreTrainedModel) -> int:
    """Returns the position id of a sample's first token: 0, or just past the padding id in models like RoBERTa."""
    padding = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    return 0 if padding is None else int(padding) + 1


def build_model_inputs(model: PreTrainedModel, batch: Batch) -> dict[str, Any]:
    """Returns the keyword arguments for the model's forward pass, from a batch that `SequenceCollator` collated."""
    names = ["input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask"]
    if getattr(model.config, "type_vocab_size", 0) > 1:
        names.append("token_type_ids")
    inputs = {name: batch[name] for name in names if name in batch}
    if getattr(model.config.get_text_config(), "use_cache", False):
        inputs["use_cache"] = False
    if "lengths" not in batch:
        return inputs
    device = batch["input_ids"].device
    lengths, max_length = list(batch["lengths"]), batch.get("max_length")
    if max_length:  # the row is padded to a fixed size, and attention takes that padding for further samples
        lengths += [min(rest, max_length) for rest in range(batch["input_ids"].shape[1] - sum(lengths), 0, -max_length)]
    inputs["packed_row"] = row = PackedRow(lengths, device, max_length=max_length)
    if "decoder_lengths" in batch:
        return inputs | {"decoder_row": PackedRow(batch["decoder_lengths"], device, group_like=row)}
    return inputs | {"position_ids": batch["position_ids"] + get_position_offset(model)}


@torch.no_grad()
def check_packing(
    model: PreTrainedModel, name: str, max_length: int, pad_id: int, task_outputs: OutputsFn | None = None
) -> None:
    """Switches the model to packed attention, and raises if that changes the backbone's output or `task_outputs`.

    Most ways to pack are silently wrong on some model family. The model must come unpacked, and is left packed and in
    eval mode. The probe has samples of up to `max_length` tokens, and `name` stands for the model in errors.
    """
    # One sample has the run's greatest length, since sliding windows only show on long samples.
    lengths = [min(length, max_length) for length in (7, max_length, 12, 11, 3)]
    token_ids = np.setdiff1d(np.arange(model.config.get_text_config().vocab_size), [pad_id])
    sequences = [np.random.default_rng(seed).choice(token_ids, length) for seed, length in enumerate(lengths)]

    def hidden_states(packed: bool) -> torch.Tensor:
        collator, targets = SequenceCollator(packed, pad_id), sequences
        batch, starts = collator.collate(sequences)
        if model.config.is_encoder_decoder:
            targets = [sequence[:9] for sequence in reversed(sequences)]
            decoder_batch, starts = collator.collate(targets)
            batch |= {f"decoder_{key}": value for key, value in decoder_batch.items()}
        states = model.base_model(**build_model_inputs(model, to_device(batch, model.device)))[0].flatten(0, 1)
        return torch.cat([states[start : start + len(ids)] for start, ids in zip(starts, targets, strict=True)])

    advice = "Set batching.strategy to `bucketed` (nearly as fast) or `padded`."
    model.eval()
    padded = {run: run(False) for run in filter(None, [hidden_states, task_outputs])}
    try:
        enable_packing(model)
        errors = [_relative_error(run(True), out) for run, out in padded.items()]
        error = float(torch.stack(errors).max())  # Python's `max` would drop a NaN
    except (TypeError, ValueError, RuntimeError, IndexError, KeyError) as failure:
        raise ShardlineError(f"{name} cannot run on packed samples ({failure}). {advice}") from failure
    if not error <= TOLERANCE:
        problem = f"its packed outputs differ from its padded ones by {error:.2g} of their size"
        raise ShardlineError(f"{name} cannot pack: {problem}. {advice}")


def _relative_error(packed: torch.Tensor, padded: torch.Tensor) -> torch.Tensor:
    """Returns the greatest difference over the root mean square of `padded`, or NaN if either side has a NaN.

    Equal infinities agree, since a head may give minus infinity to what it cannot predict.
    """
    difference = (packed - padded).masked_fill(packed == padded, 0).abs().max()
    return difference / padded.masked_fill(padded.isinf(), 0).square().mean().sqrt().clamp(min=1e-12)
