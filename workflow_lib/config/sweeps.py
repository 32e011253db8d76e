"""Expands a run's `sweep` block into runs of their own, so that later code sees runs alone."""

import copy
import re
from collections.abc import Iterator
from itertools import product
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, model_validator

from workflow_lib.config.documents import Document
from workflow_lib.config.problems import Keys
from workflow_lib.core.digests import canonical_json, digest_value
from workflow_lib.core.nested import assign, merge_into, unflattened
from workflow_lib.core.settings import Name, Settings, refuse
from workflow_lib.core.units import as_typed

MOST_CELLS = 1000
LONGEST_VALUE = 32

Cells = dict[str, list[str]]
"""A sweep's runs by variant, one for each seed."""
Change = tuple[Keys, Any, Keys]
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
            return block | {"grid": {".".join(keys): values for keys, values in _leaves(block["grid"])}}
        return block

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if not (self.grid or self.variants or self.seeds):
            raise ValueError("is empty. Give it a `grid`, `variants` or `seeds`")
        for keys, values in [(("seeds",), self.seeds), *((("grid", key), each) for key, each in self.grid.items())]:
            if len(set(map(canonical_json, values))) < len(values):
                refuse({keys: "lists a value twice. Keep one."})
        changed = [*self.grid, *(".".join(keys) for each in self.variants.values() for keys, _ in _leaves(each or {}))]
        if "training.seed" in self.grid or (self.seeds and "training.seed" in changed):
            raise ValueError("varies `training.seed`. List those under `seeds` alone, which are averaged over")
        if both := [key for key in changed[len(self.grid) :] if key in self.grid]:
            raise ValueError(f"sets `{both[0]}` in a variant and in the grid, which would override it. Keep one")
        if any(key.split(".")[0] == "sweep" for key in changed):
            raise ValueError("holds another sweep. Put all keys in one `grid`")
        cells = max(len(self.variants), 1) * max(len(self.seeds), 1)
        for values in self.grid.values():
            cells *= len(values)
        if cells > MOST_CELLS:
            raise ValueError(f"has {cells:,} cells, and {MOST_CELLS:,} is the most. Take out some values")
        return self

    def crossed(self) -> Iterator[tuple[str, list[Change]]]:
        """Each variant's name and changes."""
        named = [
            (name, [(keys, value, ("variants", name, *keys)) for keys, value in _leaves(changes or {})])
            for name, changes in self.variants.items()
        ]
        last_names = [key.rpartition(".")[2] for key in self.grid]
        axes = [
            [
                (f"{last if last_names.count(last) == 1 else key}-{word}", [(_keys(key), value, ("grid", key))])
                for word, value in zip(_words(values), values, strict=True)
            ]
            for last, (key, values) in zip(last_names, self.grid.items(), strict=True)
        ]
        for choice in product(*([named] if named else []), *axes):
            yield ".".join(name for name, _ in choice), [change for _, changes in choice for change in changes]


def expand_sweep(document: Document, run: str, sweep: SweepSettings) -> Cells:
    """Each cell's keys keep the lines that they were written on, so errors point there."""
    runs, cells, blocks = document.content["runs"], Cells(), {}
    places = {keys[2:]: place for keys, place in document.places.items() if keys[:2] == ("runs", run)}
    seeds: list[tuple[str, list[Change]]] = [
        (f"seed-{seed}", [(("training", "seed"), seed, ("seeds",))]) for seed in sweep.seeds
    ]
    for (variant, changes), (seed, seeded) in product(sweep.crossed(), seeds or [("", [])]):
        name = ".".join(filter(None, [run, variant, seed]))
        if name in runs or name in blocks:
            refuse({(): f"makes the run '{name}', which exists already. Rename one."})
        blocks[name] = block = copy.deepcopy({key: value for key, value in runs[run].items() if key != "sweep"})
        document.places |= {("runs", name, *keys): place for keys, place in places.items()}
        for keys, value, written_at in [*changes, *seeded]:
            _change(block, ".".join(keys), copy.deepcopy(value))
            place = document.place(("runs", run, "sweep", *written_at)) or "config"
            for depth in range(1, len(keys)):
                document.places.setdefault(("runs", name, *keys[:depth]), place)
            document.places["runs", name, *keys] = place
        cells.setdefault(variant or run, []).append(name)
    document.content["runs"] = {
        new: block for old in runs for new, block in (blocks if old == run else {old: runs[old]}).items()
    }
    return cells


def _change(run: dict[str, Any], key: str, value: Any) -> None:
    """A block is merged into the run's own, but a mixture replaces it."""
    if key == "data.datasets":
        assign(run, key, value)
    else:
        merge_into(run, unflattened({key: value}))


def _keys(dotted: str) -> Keys:
    return tuple(dotted.split("."))


def _leaves(block: dict[str, Any], above: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Keys may be dotted or nested. A mixture is one value: it replaces the run's, and is not added to it."""
    for key, value in block.items():
        keys = (*above, *_keys(str(key)))
        is_block = isinstance(value, dict) and value and keys != ("data", "datasets")
        yield from _leaves(value, keys) if is_block else [(keys, value)]


def _words(values: list[Any]) -> list[str]:
    """For run names. Each depends on its value alone, unless two would be the same."""

    def word(value: Any) -> str:
        typed = as_typed(value).rstrip("/").rpartition("/")[2]
        return re.sub(r"[^A-Za-z0-9_.-]+", "-", typed).strip("-.")[:LONGEST_VALUE] or "none"

    words = list(map(word, values))
    return [
        each if words.count(each) == 1 else f"{each}-{digest_value(value)[:6]}"
        for each, value in zip(words, values, strict=True)
    ]
