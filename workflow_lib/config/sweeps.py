"""Expands a run's `sweep` block into separate runs, so that later code sees only ordinary runs."""

import copy
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, model_validator

from workflow_lib.batching.mixing import normalize_mixture
from workflow_lib.config.problems import KeyPath
from workflow_lib.config.yaml_documents import ConfigDocument
from workflow_lib.core.digests import canonical_json, digest_value
from workflow_lib.core.formatting import format_setting
from workflow_lib.core.nested_dicts import deep_update, set_dotted_key, unflatten_dict
from workflow_lib.core.settings import Name, Settings, raise_validation_errors

MAX_SWEEP_RUNS = 1000
"""The most runs that one sweep may expand into, counting every seed."""
MAX_SLUG_LENGTH = 32
"""The most characters of a grid value that go into a run's name."""

RunsByVariant = dict[str, list[str]]
"""Maps each variant of a sweep, one combination of its changes, to the names of its runs, one for each seed."""
SweepOverride = tuple[KeyPath, Any, KeyPath]
"""Holds a key path in the run, its new value, and the key path in the `sweep` block where that value is written."""


class SweepSettings(Settings):
    """Describes the variations of a run that a sweep trains: every combination of `variants`, `grid` and `seeds`."""

    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    """Keys of the run, each with its values: `training.learning_rate: [1e-4, 3e-4]`. All combinations are run."""
    variants: dict[Name, dict[str, Any] | None] = Field(default_factory=dict)
    """Named sets of changes to the run: `crf: {task: {decode_type: crf}}`. Each is combined with the whole grid."""
    seeds: list[NonNegativeInt] = Field(default_factory=list)
    """The seeds that every variant is trained with. By default, the run's own seed."""

    @model_validator(mode="before")
    @classmethod
    def _accept_nested_grid(cls, block: Any) -> Any:
        if isinstance(block, dict) and isinstance(block.get("grid"), dict):
            return block | {"grid": {".".join(keys): values for keys, values in _iter_overrides(block["grid"])}}
        return block

    @model_validator(mode="after")
    def _check_sweep(self) -> Self:
        if not (self.grid or self.variants or self.seeds):
            raise ValueError("is empty. Give it a `grid`, `variants` or `seeds`")
        for keys, values in [(("seeds",), self.seeds), *((("grid", key), axis) for key, axis in self.grid.items())]:
            if len(set(map(canonical_json, values))) < len(values):
                raise_validation_errors({keys: "lists a value twice. Keep one."})
        varied = [".".join(keys) for variant in self.variants.values() for keys, _ in _iter_overrides(variant or {})]
        if "training.seed" in self.grid or (self.seeds and "training.seed" in varied):
            raise ValueError("varies `training.seed`. List the seeds under `seeds` alone, which are averaged over")
        if clashes := [key for key in varied if key in self.grid]:
            raise ValueError(f"sets `{clashes[0]}` in a variant and in the grid, which would override it. Keep one")
        if any(key.split(".")[0] == "sweep" for key in [*self.grid, *varied]):
            raise ValueError("holds another sweep. Put all keys in one `grid`")
        num_runs = max(len(self.variants), 1) * max(len(self.seeds), 1) * math.prod(map(len, self.grid.values()))
        if num_runs > MAX_SWEEP_RUNS:
            raise ValueError(f"has {num_runs:,} cells, and {MAX_SWEEP_RUNS:,} is the most. Take out some values")
        return self

    def iter_variants(self) -> Iterator[tuple[str, list[SweepOverride]]]:
        """Yields the name and the overrides of each combination of a named variant with the grid's values."""
        named: list[tuple[str, list[SweepOverride]]] = [
            (name, [(keys, value, ("variants", name, *keys)) for keys, value in _iter_overrides(changes or {})])
            for name, changes in self.variants.items()
        ]
        axes, short_keys = [named] if named else [], [key.rpartition(".")[2] for key in self.grid]
        for short, (key, values) in zip(short_keys, self.grid.items(), strict=True):
            label, keys = short if short_keys.count(short) == 1 else key, tuple(key.split("."))
            slugs = zip(_slugify_values(values), values, strict=True)
            axes.append([(f"{label}-{slug}", [(keys, value, ("grid", key))]) for slug, value in slugs])
        for choice in product(*axes):
            yield ".".join(name for name, _ in choice), [change for _, changes in choice for change in changes]


def expand_sweep(document: ConfigDocument, run: str, sweep: SweepSettings) -> RunsByVariant:
    """Replaces `run` in the document by the runs of its sweep, and returns their names.

    Each new run's keys keep the lines that they were written on, so that errors point there.
    """
    runs, names, blocks = document.content["runs"], RunsByVariant(), {}
    locations = {keys[2:]: location for keys, location in document.locations.items() if keys[:2] == ("runs", run)}
    seeds: list[int | None] = [*sweep.seeds] or [None]
    for (variant, changes), seed in product(sweep.iter_variants(), seeds):
        name = ".".join(filter(None, [run, variant, "" if seed is None else f"seed-{seed}"]))
        if name in runs or name in blocks:
            raise_validation_errors({(): f"makes the run '{name}', which exists already. Rename one."})
        blocks[name] = block = copy.deepcopy({key: value for key, value in runs[run].items() if key != "sweep"})
        document.locations |= {("runs", name, *keys): location for keys, location in locations.items()}
        seeding: list[SweepOverride] = [] if seed is None else [(("training", "seed"), seed, ("seeds",))]
        for keys, value, written_at in changes + seeding:
            _apply_override(block, ".".join(keys), copy.deepcopy(value))
            location = document.locate(("runs", run, "sweep", *written_at)) or "config"
            for depth in range(1, len(keys)):
                document.locations.setdefault(("runs", name, *keys[:depth]), location)
            document.locations["runs", name, *keys] = location
        names.setdefault(variant or run, []).append(name)
    in_order = (blocks if name == run else {name: runs[name]} for name in runs)
    document.content["runs"] = {name: block for part in in_order for name, block in part.items()}
    return names


def _apply_override(run: dict[str, Any], key: str, value: Any) -> None:
    """Sets a dotted key in a run. A block is merged into the run's block, but a dataset mixture is replaced."""
    if key == "data.datasets":
        set_dotted_key(run, key, value)
        return
    if key.startswith("data.datasets.") and isinstance(data := run.get("data"), dict):
        with suppress(ValueError):  # validation reports a bad mixture
            data["datasets"] = normalize_mixture(data.get("datasets"))  # so that a list keeps its other datasets
    deep_update(run, unflatten_dict({key: value}))


def _iter_overrides(block: dict[str, Any], prefix: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yields each key path and value, whether keys are dotted or nested. A dataset mixture counts as one value."""
    for key, value in block.items():
        keys = (*prefix, *str(key).split("."))
        is_block = isinstance(value, dict) and value and keys != ("data", "datasets")
        yield from _iter_overrides(value, keys) if is_block else [(keys, value)]


def _slugify_values(values: list[Any]) -> list[str]:
    """Returns each value's part of a run's name. That depends on the value alone, unless two parts would be equal."""
    texts = (format_setting(value).rstrip("/").rpartition("/")[2] for value in values)
    slugs = [re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip("-.")[:MAX_SLUG_LENGTH] or "none" for text in texts]
    pairs = zip(slugs, values, strict=True)
    return [slug if slugs.count(slug) == 1 else f"{slug}-{digest_value(value)[:6]}" for slug, value in pairs]
