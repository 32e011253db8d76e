"""Parses a mixture of datasets, and computes how many samples each dataset gives to an epoch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.settings import Settings, raise_validation_errors


class MixtureEntry(Settings):
    """Says how much of one dataset, or of one group of datasets, a run trains on."""

    weight: PositiveFloat | None = None
    """The entry's share of an epoch's samples, relative to the weights beside it. A bare number is a weight. With no
    weight or proportion, an epoch has each sample once."""
    proportion: PositiveFloat | None = None
    """In place of a weight: how much of the dataset an epoch has. 0.5 is a fixed half, and 2 is all of it twice."""
    max_samples: PositiveInt | None = None
    """Trains on a fixed subset of this many samples, and gives an epoch no more."""
    datasets: "MixtureSpec | None" = None
    """The members of a group, as a mixture of their own. Without it, the entry names one dataset."""

    @model_validator(mode="after")
    def _check_weight_or_proportion(self) -> Self:
        if self.weight and self.proportion:
            raise_validation_errors({("proportion",): "give `weight` or `proportion`, not both."})
        return self


def normalize_mixture(value: Any) -> Any:
    """Turns a name, a list of names, or names with bare weights into a dict of each dataset's `MixtureEntry` fields."""
    value = [value] if isinstance(value, str) else value
    if isinstance(value, list):
        if len(set(map(str, value))) < len(value):
            raise ValueError("names a dataset twice. To see one more often, give weights: {a: 2, b: 1}")
        value = dict.fromkeys(map(str, value))
    if not isinstance(value, dict):
        return value
    return {name: item if isinstance(item, dict | MixtureEntry) else {"weight": item} for name, item in value.items()}


def _validate_mixture(mixture: dict[str, MixtureEntry]) -> dict[str, MixtureEntry]:
    if len({entry.weight is None for entry in mixture.values()}) > 1:
        raise ValueError("give every dataset a weight, or none")
    names = [name for name, _ in iter_leaf_datasets(mixture)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"reaches '{repeated[0]}' twice, through its groups. Keep the dataset in only one of them")
    return mixture


MixtureSpec = Annotated[
    dict[str, MixtureEntry], BeforeValidator(normalize_mixture), Field(min_length=1), AfterValidator(_validate_mixture)
]
"""The type of a setting that mixes datasets and groups: an entry for each, by name."""


def iter_leaf_datasets(mixture: Mapping[str, MixtureEntry]) -> Iterator[tuple[str, MixtureEntry]]:
    """Yields the name and entry of every dataset in the mixture, with groups replaced by their members."""
    for name, entry in mixture.items():
        yield from iter_leaf_datasets(entry.datasets) if entry.datasets else [(name, entry)]


def remove_size_limits(mixture: Mapping[str, MixtureEntry]) -> dict[str, MixtureEntry]:
    """Returns the mixture without any `proportion` or `max_samples`."""
    return {
        name: MixtureEntry(weight=entry.weight, datasets=entry.datasets and remove_size_limits(entry.datasets))
        for name, entry in mixture.items()
    }


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Divides `total` into whole numbers that are proportional to the weights and add up to `total`."""
    bounds = np.rint(np.cumsum(weights) / (sum(weights) or 1) * total).astype(int)
    return [int(quota) for quota in np.diff(bounds, prepend=0)]


def apportion_subset(total: int, sizes: Sequence[int]) -> list[int]:
    """Divides `total` in proportion to `sizes` by Webster's method, under which no share shrinks as `total` grows.

    It shares out a group's fixed subset among the members, so that a larger subset contains a smaller one.
    """
    shares = [max(0, total - len(sizes)) * size // (sum(sizes) or 1) for size in sizes]
    for _ in range(total - sum(shares)):
        shares[max(range(len(sizes)), key=lambda member: sizes[member] / (shares[member] + 0.5))] += 1
    return shares


def compute_nonzero_quotas(mixture: Mapping[str, MixtureEntry], sizes: Mapping[str, int]) -> dict[str, int]:
    """Returns `compute_epoch_quotas`, but raises if a dataset would get no samples."""
    quotas = compute_epoch_quotas(mixture, sizes)
    if starved := [name for name, quota in quotas.items() if not quota]:
        raise ShardlineError(f"The dataset '{starved[0]}' gets no sample in an epoch. Raise its weight or proportion.")
    return quotas


def compute_epoch_quotas(mixture: Mapping[str, MixtureEntry], sizes: Mapping[str, int]) -> dict[str, int]:
    """Returns each dataset's quota: how many samples it gives to an epoch. `sizes` has how many it holds.

    Weights divide up an epoch that is as long as the datasets together. `max_samples` then shortens the epoch.
    """
    members = [_member_quotas(name, entry, sizes) for name, entry in mixture.items()]
    full_sizes = [sum(member.values()) for member in members]
    if weights := [entry.weight for entry in mixture.values() if entry.weight]:
        totals = apportion(sum(full_sizes), weights)
    else:
        totals = [round(n * (entry.proportion or 1)) for n, entry in zip(full_sizes, mixture.values(), strict=True)]
    quotas: dict[str, int] = {}
    for entry, member, full_size, total in zip(mixture.values(), members, full_sizes, totals, strict=True):
        total = min(total, entry.max_samples or total)
        divide = apportion_subset if total == _subset_limit(entry, full_size) < full_size else apportion
        quotas |= zip(member, divide(total, list(member.values())), strict=True)
    return {name: min(quotas[name], entry.max_samples or quotas[name]) for name, entry in iter_leaf_datasets(mixture)}


def compute_subset_sizes(mixture: Mapping[str, MixtureEntry], sizes: Mapping[str, int]) -> dict[str, int]:
    """Returns how many distinct samples of each dataset may ever be trained on. Weights do not limit that number.

    `sizes` has how many samples each dataset holds. `max_samples` and a `proportion` below 1 are what limit it.
    """
    subsets: dict[str, int] = {}
    for name, entry in mixture.items():
        subsets |= compute_subset_sizes(entry.datasets, sizes) if entry.datasets else {name: sizes[name]}
        quotas = _member_quotas(name, entry, sizes)
        full_size = sum(quotas.values())
        if (limit := _subset_limit(entry, full_size)) < full_size:
            shares = apportion_subset(limit, list(quotas.values()))
            subsets |= {member: min(subsets[member], share) for member, share in zip(quotas, shares, strict=True)}
    return subsets


def _member_quotas(name: str, entry: MixtureEntry, sizes: Mapping[str, int]) -> dict[str, int]:
    """Returns the quotas of a group's members, or one dataset's size, before the entry's settings are applied."""
    return compute_epoch_quotas(entry.datasets, sizes) if entry.datasets else {name: sizes[name]}


def _subset_limit(entry: MixtureEntry, full_size: int) -> int:
    return min(round(full_size * (entry.proportion or 1)), entry.max_samples or full_size)
