"""Expands a run's `sweep` block into runs of their own, so that later code sees runs alone."""

import copy
import re
from collections.abc import Iterator
from itertools import product
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, model_validator

from workflow_lib.config.problems import KeyPath
from workflow_lib.config.yaml_documents import ConfigDocument
from workflow_lib.core.digests import canonical_json, digest_value
from workflow_lib.core.formatting import format_setting
from workflow_lib.core.nested_dicts import deep_update, set_dotted_key, unflatten_dict
from workflow_lib.core.settings import Name, Settings, raise_validation_errors

MAX_SWEEP_RUNS = 1000
MAX_SLUG_LENGTH = 32

RunsByVariant = dict[str, list[str]]
"""A sweep's runs by variant, one for each seed."""
SweepOverride = tuple[KeyPath, Any, KeyPath]
"""A key of the run, its value, and where in the `sweep` block that is written."""


class SweepSettings(Settings):
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    """Keys of the run, each with its values: `training.learning_rate: [1e-4, 3e-4]`. All combinations are run."""
    variants: dict[Name, dict[str, Any] | None] = Field(default_factory=dict)
    """Changes with a name: `crf: {task: {decode_type: crf}}`. They are crossed with the grid."""
    seeds: list[NonNegativeInt] = Field(default_factory=list)
    """Each variant is trained with each. By default, the run's own."""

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
        for keys, values in [(("seeds",), self.seeds), *((("grid", key), each) for key, each in self.grid.items())]:
            if len(set(map(canonical_json, values))) < len(values):
                raise_validation_errors({keys: "lists a value twice. Keep one."})
        changed = [
            *self.grid,
            *(".".join(keys) for each in self.variants.values() for keys, _ in _iter_overrides(each or {})),
        ]
        if "training.seed" in self.grid or (self.seeds and "training.seed" in changed):
            raise ValueError("varies `training.seed`. List those under `seeds` alone, which are averaged over")
        if both := [key for key in changed[len(self.grid) :] if key in self.grid]:
            raise ValueError(f"sets `{both[0]}` in a variant and in the grid, which would override it. Keep one")
        if any(key.split(".")[0] == "sweep" for key in changed):
            raise ValueError("holds another sweep. Put all keys in one `grid`")
        cells = max(len(self.variants), 1) * max(len(self.seeds), 1)
        for values in self.grid.values():
            cells *= len(values)
        if cells > MAX_SWEEP_RUNS:
            raise ValueError(f"has {cells:,} cells, and {MAX_SWEEP_RUNS:,} is the most. Take out some values")
        return self

    def iter_variants(self) -> Iterator[tuple[str, list[SweepOverride]]]:
        """Each variant's name and changes."""
        named = [
            (name, [(keys, value, ("variants", name, *keys)) for keys, value in _iter_overrides(changes or {})])
            for name, changes in self.variants.items()
        ]
        last_names = [key.rpartition(".")[2] for key in self.grid]
        axes = [
            [
                (f"{last if last_names.count(last) == 1 else key}-{word}", [(_split_key(key), value, ("grid", key))])
                for word, value in zip(_slugify_values(values), values, strict=True)
            ]
            for last, (key, values) in zip(last_names, self.grid.items(), strict=True)
        ]
        for choice in product(*([named] if named else []), *axes):
            yield ".".join(name for name, _ in choice), [change for _, changes in choice for change in changes]


def expand_sweep(document: ConfigDocument, run: str, sweep: SweepSettings) -> RunsByVariant:
    """Each cell's keys keep the lines that they were written on, so errors point there."""
    runs, cells, blocks = document.content["runs"], RunsByVariant(), {}
    places = {keys[2:]: place for keys, place in document.locations.items() if keys[:2] == ("runs", run)}
    seeds: list[tuple[str, list[SweepOverride]]] = [
        (f"seed-{seed}", [(("training", "seed"), seed, ("seeds",))]) for seed in sweep.seeds
    ]
    for (variant, changes), (seed, seeded) in product(sweep.iter_variants(), seeds or [("", [])]):
        name = ".".join(filter(None, [run, variant, seed]))
        if name in runs or name in blocks:
            raise_validation_errors({(): f"makes the run '{name}', which exists already. Rename one."})
        blocks[name] = block = copy.deepcopy({key: value for key, value in runs[run].items() if key != "sweep"})
        document.locations |= {("runs", name, *keys): place for keys, place in places.items()}
        for keys, value, written_at in [*changes, *seeded]:
            _apply_override(block, ".".join(keys), copy.deepcopy(value))
            place = document.locate(("runs", run, "sweep", *written_at)) or "config"
            for depth in range(1, len(keys)):
                document.locations.setdefault(("runs", name, *keys[:depth]), place)
            document.locations["runs", name, *keys] = place
        cells.setdefault(variant or run, []).append(name)
    document.content["runs"] = {
        new: block for old in runs for new, block in (blocks if old == run else {old: runs[old]}).items()
    }
    return cells


def _apply_override(run: dict[str, Any], key: str, value: Any) -> None:
    """A block is merged into the run's own, but a mixture replaces it."""
    if key == "data.datasets":
        set_dotted_key(run, key, value)
    else:
        deep_update(run, unflatten_dict({key: value}))


def _split_key(dotted: str) -> KeyPath:
    return tuple(dotted.split("."))


def _iter_overrides(block: dict[str, Any], above: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Keys may be dotted or nested. A mixture is one value: it replaces the run's, and is not added to it."""
    for key, value in block.items():
        keys = (*above, *_split_key(str(key)))
        is_block = isinstance(value, dict) and value and keys != ("data", "datasets")
        yield from _iter_overrides(value, keys) if is_block else [(keys, value)]


def _slugify_values(values: list[Any]) -> list[str]:
    """For run names. Each depends on its value alone, unless two would be the same."""

    def word(value: Any) -> str:
        typed = format_setting(value).rstrip("/").rpartition("/")[2]
        return re.sub(r"[^A-Za-z0-9_.-]+", "-", typed).strip("-.")[:MAX_SLUG_LENGTH] or "none"

    words = list(map(word, values))
    return [
        each if words.count(each) == 1 else f"{each}-{digest_value(value)[:6]}"
        for each, value in zip(words, values, strict=True)
    ]
