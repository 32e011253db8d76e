"""`divide`: generated splits, by a hash of each record, so that adding data moves no old record."""

from bisect import bisect_right
from itertools import accumulate
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat

from workflow_lib.core.digests import derive_seed
from workflow_lib.sources.settings import SplitName

DEFAULT_SPLITS = ("train", "validation", "test")
_HASH_RANGE = 16**15


def _parse_ratios(value: Any) -> Any:
    if not isinstance(value, str | list):
        return value
    try:
        shares = [float(share) for share in (value.replace("/", ",").split(",") if isinstance(value, str) else value)]
    except (TypeError, ValueError):
        shares = []
    if len(shares) > len(DEFAULT_SPLITS) or sum(share > 0 for share in shares) < 2:
        raise ValueError('give shares for two or all of train, validation and test, such as "8,1,1" in quotes')
    return {name: share for name, share in zip(DEFAULT_SPLITS, shares, strict=False) if share}


SplitRatios = Annotated[dict[SplitName, PositiveFloat], BeforeValidator(_parse_ratios), Field(min_length=2)]


def assign_split(key: str, ratios: dict[str, float]) -> str:
    point = derive_seed("divide", key) / _HASH_RANGE * sum(ratios.values())
    return list(ratios)[bisect_right(list(accumulate(ratios.values()))[:-1], point)]
