"""Implements `divide`, which assigns each record to a split by its hash, so that adding data moves no old record."""

from bisect import bisect_right
from itertools import accumulate
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat

from workflow_lib.core.digests import derive_seed
from workflow_lib.sources.settings import SplitName

DEFAULT_SPLITS = ("train", "validation", "test")
"""The splits that unnamed ratios such as "8,1,1" stand for."""
_HASH_RANGE = 16**15


def _parse_ratios(value: Any) -> Any:
    if not isinstance(value, str | list):
        return value
    try:
        ratios = [float(ratio) for ratio in (value.replace("/", ",").split(",") if isinstance(value, str) else value)]
    except (TypeError, ValueError):
        ratios = []
    if len(ratios) > len(DEFAULT_SPLITS) or sum(ratio > 0 for ratio in ratios) < 2:
        raise ValueError('give shares for two or all of train, validation and test, such as "8,1,1" in quotes')
    return {name: ratio for name, ratio in zip(DEFAULT_SPLITS, ratios, strict=False) if ratio}


SplitRatios = Annotated[dict[SplitName, PositiveFloat], BeforeValidator(_parse_ratios), Field(min_length=2)]
"""A pydantic field type for each split's relative size. It also accepts "8,1,1", "8/1/1" and a list."""


def assign_split(key: str, ratios: dict[str, float]) -> str:
    """Returns the split that `key` hashes to. Each split's probability is proportional to its ratio.

    `key` is a record's group or else its input, so records that share it get the same split.
    """
    point = derive_seed("divide", key) / _HASH_RANGE * sum(ratios.values())
    return list(ratios)[bisect_right(list(accumulate(ratios.values()))[:-1], point)]
