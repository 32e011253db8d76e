"""How many samples each dataset gives to an epoch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.settings import Settings, raise_validation_errors


class MixtureEntry(Settings):
    weight: PositiveFloat | None = None
    """Its share of the samples, beside the other weights. A bare number means this."""
    proportion: PositiveFloat | None = None
    """In place of a weight: how much of it an epoch has. 0.5 is a fixed half, and 2 is all of it twice."""
    max_samples: PositiveInt | None = None
    """Trains on a fixed subset of this many samples, and gives an epoch no more."""
    datasets: "MixtureSpec | None" = None
    """For a group: its members."""

    @model_validator(mode="after")
    def _check_weight_or_proportion(self) -> Self:
        if self.weight and self.proportion:
            raise_validation_errors({("proportion",): "give `weight` or `proportion`, not both."})
        return self


def normalize_mixture(value: Any) -> Any:
    """From a name, a list of names, or names with weights."""
    listed = [value] if isinstance(value, str) else value
    if isinstance(listed, list):
        if len(set(map(str, listed))) < len(listed):
            raise ValueError("names a dataset twice. To see one more often, give weights: {a: 2, b: 1}")
        listed = dict.fromkeys(map(str, listed))
    if not isinstance(listed, dict):
        return listed
    return {
        name: given if isinstance(given, dict | MixtureEntry) else {"weight": given} for name, given in listed.items()
    }


def _validate_mixture(blend: dict[str, MixtureEntry]) -> dict[str, MixtureEntry]:
    if len({portion.weight is None for portion in blend.values()}) > 1:
        raise ValueError("give every dataset a weight, or none")
    names = [name for name, _ in iter_leaf_datasets(blend)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"reaches '{twice[0]}' twice, through its groups. Keep it in one")
    return blend


MixtureSpec = Annotated[
    dict[str, MixtureEntry], BeforeValidator(normalize_mixture), Field(min_length=1), AfterValidator(_validate_mixture)
]


def iter_leaf_datasets(mixture: Mapping[str, MixtureEntry]) -> Iterator[tuple[str, MixtureEntry]]:
    for name, portion in mixture.items():
        yield from iter_leaf_datasets(portion.datasets) if portion.datasets else [(name, portion)]


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    bounds = np.rint(np.cumsum(weights) / (sum(weights) or 1) * total).astype(int)
    return [int(quota) for quota in np.diff(bounds, prepend=0)]


def apportion_subset(total: int, sizes: Sequence[int]) -> list[int]:
    """Shares a subset out by Webster's method, under which no member's share shrinks as the total grows."""
    shares = [max(0, total - len(sizes)) * size // (sum(sizes) or 1) for size in sizes]
    for _ in range(total - sum(shares)):
        shares[max(range(len(sizes)), key=lambda member: sizes[member] / (shares[member] + 0.5))] += 1
    return shares


def compute_nonzero_quotas(mixture: Mapping[str, MixtureEntry], sizes: Mapping[str, int]) -> dict[str, int]:
    """A dataset that would never be drawn from is an error."""
    quotas = compute_epoch_quotas(mixture, sizes)
    if starved := [name for name, quota in quotas.items() if not quota]:
        raise ShardlineError(f"The weight or proportion of '{starved[0]}' gives it no sample in an epoch. Raise it.")
    return quotas


def compute_epoch_quotas(mixture: Mapping[str, MixtureEntry], sizes: Mapping[str, int]) -> dict[str, int]:
    """Weights share out an epoch as long as the datasets together. A cap then shortens it."""
    members = [
        compute_epoch_quotas(portion.datasets, sizes) if portion.datasets else {name: sizes[name]}
        for name, portion in mixture.items()
    ]
    natural = [sum(each.values()) for each in members]
    if weights := [portion.weight for portion in mixture.values() if portion.weight]:
        totals = apportion(sum(natural), weights)
    else:
        totals = [
            round(size * (portion.proportion or 1)) for size, portion in zip(natural, mixture.values(), strict=True)
        ]
    quotas: dict[str, int] = {}
    for portion, each, total in zip(mixture.values(), members, totals, strict=True):
        total, whole = min(total, portion.max_samples or total), sum(each.values())
        share_out = apportion_subset if total == _subset_limit(portion, whole) < whole else apportion
        quotas |= zip(each, share_out(total, list(each.values())), strict=True)
    return {
        name: min(quotas[name], portion.max_samples or quotas[name]) for name, portion in iter_leaf_datasets(mixture)
    }


def compute_subset_sizes(mixture: Mapping[str, MixtureEntry], sizes: Mapping[str, int]) -> dict[str, int]:
    """Returns how many distinct samples of each dataset may ever be trained on. Weights leave that as it is."""
    subsets: dict[str, int] = {}
    for name, portion in mixture.items():
        own = compute_subset_sizes(portion.datasets, sizes) if portion.datasets else {name: sizes[name]}
        quotas = compute_epoch_quotas(portion.datasets, sizes) if portion.datasets else own
        whole = sum(quotas.values())
        if (limit := _subset_limit(portion, whole)) < whole:
            shares = apportion_subset(limit, list(quotas.values()))
            own = {member: min(own[member], share) for member, share in zip(quotas, shares, strict=True)}
        subsets |= own
    return subsets


def _subset_limit(portion: MixtureEntry, whole: int) -> int:
    return min(round(whole * (portion.proportion or 1)), portion.max_samples or whole)
