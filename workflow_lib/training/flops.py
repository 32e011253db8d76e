"""Counts a model's floating-point operations, and gives a device's peak rate. Their ratio over time is the MFU.

The count follows the PaLM paper, as torchtitan and llm-foundry do: matrix products and attention, forward and backward,
without padding, without recomputed activations, and with no discount for a causal mask.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
from torch import nn

from workflow_lib.batching.generator import Batch
from workflow_lib.models.modules import get_language_modules
from workflow_lib.training.device_timing import Timestamp

_HALF_PRECISION_TFLOPS = {
    r"GB200": 2500,
    r"B200": 2250,
    r"H[12]00 NVL": 835,
    r"H[18]00 PCIe": 756,
    r"G?H[128]00": 989,
    r"A[18]00": 312,
    r"A40": 150,
    r"A30": 165,
    r"L40S": 362,
    r"L40": 181,
    r"L4": 121,
    r"V100-SXM\d": 125,
    r"MI300X": 1307,
}
"""The makers' figures for dense products in bf16 or fp16, by a pattern of the GPU's name. The first match counts."""


def get_peak_flops(device_name: str, precision: str) -> float | None:
    """Returns the maker's peak FLOP/s, or None for fp32, for a part of a GPU (MIG) and for an unknown device."""
    if precision == "fp32" or "MIG" in device_name:
        return None
    rates = (rate for name, rate in _HALF_PRECISION_TFLOPS.items() if re.search(rf"\b{name}\b", device_name))
    return next((1e12 * rate for rate in rates), None)


@cache
def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Returns the best FLOP/s of products of square matrices, which double in size until one takes 10 ms."""
    best = 0.0
    for size in (128 << doublings for doublings in range(7)):
        square, times = torch.ones(size, size, device=device, dtype=dtype), []
        for _ in range(4):
            began = Timestamp(device)
            nn.functional.linear(square, square)
            (ended := Timestamp(device)).wait()
            times.append(ended.seconds_since(began))
        best = max(best, 2 * size**3 / min(times))
        if min(times) > 0.01:
            break
    return best


@dataclass(frozen=True)
class FlopsEstimator:
    """Counts the operations of a training step. Those of the encoders of images and other media are left out."""

    per_token: float
    per_decoder_token: float
    """The products of an encoder-decoder's decoder, for which `per_token` has only those of the encoder."""
    per_label: float
    """The products of the LM head, which runs only at the positions that have a label."""
    per_token_pair: float
    """The attention of all layers, for one query and one key."""

    @classmethod
    def from_model(cls, net: Any) -> Self:
        """Reads the sizes from a model that has not been sharded yet. It may be on the meta device."""
        config, lm_head = net.config.get_text_config(), net.get_output_embeddings()
        decoder = set(net.get_decoder().modules()) if net.config.is_encoder_decoder else set()
        totals, needs_input_grad = dict.fromkeys(("token", "decoder", "label"), 0.0), False
        for module in get_language_modules(net).values():
            for weight in module.parameters(recurse=False):
                if weight.ndim > 1 and not isinstance(module, nn.Embedding):
                    kind = "label" if module is lm_head else "decoder" if module in decoder else "token"
                    passes = 1 + needs_input_grad + weight.requires_grad
                    totals[kind] += 2 * passes * _count_active_weights(module, weight, config)
                needs_input_grad |= weight.requires_grad
        heads = getattr(config, "num_attention_heads", 0)
        width = heads * (getattr(config, "head_dim", None) or 0) or getattr(config, "hidden_size", 0)
        return cls(
            totals["token"], totals["decoder"], totals["label"], 12 * getattr(config, "num_hidden_layers", 0) * width
        )

    def count(
        self, lengths: Sequence[int], num_labels: int | None = None, decoder_lengths: Sequence[int] = ()
    ) -> float:
        """Returns the operations for sequences of these lengths. By default, every token has a label."""
        pairs = sum(length**2 for length in lengths)
        pairs += sum(target * (target + source) for source, target in zip(lengths, decoder_lengths, strict=False))
        products = self.per_token * sum(lengths) + self.per_decoder_token * sum(decoder_lengths)
        labels = sum(decoder_lengths or lengths) if num_labels is None else num_labels
        return products + self.per_label * labels + self.per_token_pair * pairs

    def count_batch(self, batch: Batch) -> float:
        """Returns the operations for a micro-batch that is still on the host."""
        num_labels = len(batch["label_positions"]) if "label_positions" in batch else None
        return self.count(_get_lengths(batch, ""), num_labels, _get_lengths(batch, "decoder_"))


def _count_active_weights(module: Any, weight: nn.Parameter, config: Any) -> float:
    """Returns how many of a matrix's weights one token is multiplied with."""
    if weight.ndim == 3 and (top_k := getattr(config, "num_experts_per_tok", None)):  # a matrix for each expert
        return float(weight[0].numel() * top_k)
    if not weight.is_floating_point():  # quantised, with several weights in a byte
        return float(module.in_features * module.out_features)
    return weight.numel()


def _get_lengths(batch: Batch, prefix: str) -> Sequence[int]:
    mask = batch.get(f"{prefix}attention_mask")
    lengths: Sequence[int] = batch.get(f"{prefix}lengths", ()) if mask is None else mask.sum(1).tolist()
    return lengths
