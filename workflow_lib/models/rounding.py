"""Rounds fp32 weights to half precision without losing what a training changed."""

from dataclasses import replace

import torch
from torch import Tensor

from workflow_lib.models.weight_sources import MAX_ELEMENTS_PER_CHUNK, Rows, WeightSource


def round_stochastically(source: WeightSource, dtype: torch.dtype, seed: int) -> WeightSource:
    """Returns the source in `dtype`, with each value rounded up or down at random so that its expected value is kept.

    Fine-tuning moves most weights by less than half a step of bf16. Rounding to the nearest value would put them back
    where they started. A value that `dtype` can represent never changes, and the same seed gives the same result.
    """
    if source.dtype.itemsize <= dtype.itemsize:
        return source.to(dtype)

    def read(rows: Rows) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        chunks = source.read(...).flatten().split(MAX_ELEMENTS_PER_CHUNK)
        return torch.cat([_round(chunk, dtype, generator) for chunk in chunks]).view(source.shape)[rows]

    return replace(source, dtype=dtype, read=read)


def _round(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    nearest = values.to(dtype)
    error = values - nearest
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    takes_other = torch.rand(values.shape, generator=generator) < error / (other.float() - nearest)
    return torch.where(takes_other, other, nearest)
