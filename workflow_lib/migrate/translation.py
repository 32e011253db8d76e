"""A source's settings, the config that is made of them, and the account of each. None can go unaccounted."""

import os
import re
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NamedTuple

from workflow_lib.config.documents import Document, read_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.nested import assign, leaves
from workflow_lib.core.units import as_typed
from workflow_lib.formats.guessing import guess_format
from workflow_lib.formats.subsets import SPLIT_NAMES
from workflow_lib.migrate.request import Request
from workflow_lib.migrate.shell.words import is_unresolved
from workflow_lib.migrate.values import Convert, real, text, whole

Status = Literal["mapped", "not needed", "unsupported"]
NOTHING: Any = object()
MOST_RANKS_ON_A_NODE = 8
UNKNOWN_RANKS = "one rank is assumed: the source does not say, and the global batch depends on it, so give --ranks"
UNKNOWN_SETTING = "`migrate` does not know it"
ALL_CHECKPOINTS = 1_000_000
EVERY_LAYER = "*.{*}"
_RIVALS = [
    {"training.max_steps", "training.epochs"},
    {"training.warmup_steps", "training.warmup_ratio"},
    {"batching.global_batch_size", "batching.global_batch_tokens"},
]


class Given(NamedTuple):
    name: str
    """As the source writes it."""
    value: Any
    place: str


class Row(NamedTuple):
    name: str
    value: str
    place: str
    status: Status
    targets: list[str]
    why: str


class Translation:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.name = usable_name(request.source.stem)
        """Of the run."""
        self.given: dict[str, Given] = {}
        self.config: dict[str, Any] = {"datasets": {}}
        self.run: dict[str, Any] = {}
        self.blockers: list[str] = []
        """What the meaning depends on, and could not be read."""
        self.assumptions: list[str] = []
        self.sequence_ranks = 1
        """Ranks that shared each sample in the source, and so added nothing to its batch."""
        self.native: dict[str, str] = {}
        """Keys of `given` that MindSpeed itself has, with their place in its YAML."""
        self._verdicts: dict[str, tuple[Status, list[str], str]] = {}
        self._implied: list[Row] = []
        self._used_assets: set[str] = set()

    # The source

    def add(self, key: str, value: Any, place: str, name: str | None = None) -> None:
        """Of a setting that is given twice the last counts, as in argparse and YAML."""
        if earlier := self.given.get(key):
            self.given[shadowed := f"{key}#{len(self.given)}"] = earlier
            self.ignore(shadowed, why=f"given again at {place}")
            self._verdicts.pop(key, None)
        self.given[key] = Given(name or key, value, place)

    def add_document(self, document: Document, prefix: str = "") -> None:
        for keys, value in leaves(document.content):
            self.add(prefix + ".".join(keys), value, document.place(keys) or "")
        for problem in document.problems:
            key = f"{prefix}{'.'.join(problem.keys)}#{len(self.given)}"
            self.add(key, "an earlier value", str(problem.place), prefix + ".".join(problem.keys))
            self.ignore(key, why=f"it {problem.message.partition('. ')[0]}, and the last counts")

    def has(self, *keys: str) -> bool:
        return any(key in self.given for key in keys)

    def keys(self, *patterns: str) -> list[str]:
        return [key for key in self.given if any(key == each or fnmatchcase(key, each) for each in patterns)]

    def open_keys(self, *patterns: str, prefix: str = "") -> list[str]:
        """Those that are not accounted for yet."""
        return [key for key in self.keys(*(prefix + pattern for pattern in patterns)) if key not in self._verdicts]

    def value(self, keys: str, convert: Convert = text, default: Any = None) -> Any:
        """Of the first of these names that has one. A value that cannot be read is accounted for as such."""
        for key in (key for key in keys.split() if key in self.given):
            value = self.given[key].value
            if value is None or (value == "auto" and convert is not text):
                self.ignore(key, why="it leaves the value to the default")
                continue
            try:
                if is_unresolved(str(value)):
                    raise ValueError("only a running shell would know its value")
                return convert(value)
            except ValueError as error:
                self._verdicts[key] = ("unsupported", [], str(error))
                if not str(error).startswith("only ") or is_unresolved(str(value)):
                    given = self.given[key]
                    self.blockers.append(
                        f"{given.place}: {given.name} is {as_typed(value)[:80]}: {error}. Write it out."
                    )
        return default

    # The account

    def put(self, target: str, value: Any, sources: str = "", why: str = "") -> None:
        """Sets a key of the run. Where no source is given, it is the source tool's default."""
        if (before := dict(leaves(self.run)).get(tuple(target.split(".")), NOTHING)) is not NOTHING and before != value:
            self._supersede(target, sources)
        assign(self.run, target, value)
        if not self.account(sources, target, why):
            name = sources.split()[0] if sources else target
            self._implied.append(Row(name, as_typed(value), "default", "mapped", [target], why or "the tool's default"))

    def copy(self, keys: str, target: str, convert: Convert, default: Any = NOTHING, why: str = "") -> Any:
        if (value := self.value(keys, convert, default)) is not NOTHING:
            self.put(target, value, keys, why)
        return None if value is NOTHING else value

    def drop(self, target: str, by: str) -> None:
        """Takes back a key of the run, for which another now stands."""
        block, key = target.split(".")
        if self.run.get(block, {}).pop(key, None) is not None:
            self._supersede(target, by)

    def retarget(self, old: str, new: str) -> None:
        for targets in [
            *(targets for _, targets, _ in self._verdicts.values()),
            *(row.targets for row in self._implied),
        ]:
            targets[:] = [new if target == old else target for target in targets]

    def account(self, sources: str, target: str, why: str = "") -> bool:
        """Whether any of them was given, and could be read."""
        found = [
            key for key in sources.split() if key in self.given and self._verdicts.get(key, ("mapped",))[0] == "mapped"
        ]
        for key in found:
            _, targets, before = self._verdicts.get(key, ("mapped", [], ""))
            self._verdicts[key] = ("mapped", list(dict.fromkeys([*targets, target])), why or before)
        return bool(found)

    def ignore(self, *patterns: str, why: str) -> None:
        for key in self.keys(*(each for pattern in patterns for each in [pattern, *pattern.split()])):
            self._verdicts.setdefault(key, ("not needed", [], why))

    def refuse(self, *patterns: str, why: str) -> None:
        for key in self.keys(*(each for pattern in patterns for each in [pattern, *pattern.split()])):
            self._verdicts.setdefault(key, ("unsupported", [], why))

    def insist(self, keys: str, fix: str) -> None:
        """Without these it is another experiment, so one that is unsupported fails a gate."""
        for key in self.keys(*keys.split()):
            if (verdict := self._verdicts.get(key)) and verdict[0] == "unsupported":
                name, value, place = self.given[key]
                self.blockers.append(f"{place}: {name} is {as_typed(value)}, but {verdict[2]}. {fix}")

    def unless(self, patterns: str, harmless: tuple[Any, ...], why: str) -> None:
        """For features that Shardline lacks, which a source may also switch off."""
        for key in self.keys(*patterns.split()):
            value = self.given[key].value
            is_off = (read_value(value) if isinstance(value, str) else value) in (*harmless, None)
            self.ignore(key, why="it is switched off, or as Shardline has it") if is_off else self.refuse(key, why=why)

    def rows(self) -> list[Row]:
        unknown: tuple[Status, list[str], str] = ("unsupported", [], UNKNOWN_SETTING)
        given = (
            Row(name, as_typed(value), place, *self._verdicts.get(key, unknown))
            for key, (name, value, place) in self.given.items()
        )
        return [*given, *self._implied]

    def _supersede(self, target: str, by: str) -> None:
        winner = next((self.given[key].name for key in by.split() if key in self.given), by or "another setting")
        self._implied = [row for row in self._implied if row.targets != [target]]
        for key, (status, targets, why) in self._verdicts.items():
            if status == "mapped" and target in targets and key not in by.split():
                rest = [each for each in targets if each != target]
                self._verdicts[key] = ("mapped", rest, why) if rest else ("not needed", [], f"{winner} overrides it")

    # What every source has

    def set_model(self, keys: str) -> None:
        named = None if self.request.model else self.value(keys)
        if model := self.request.model or named:
            request = replace(self.request, entered="") if self.request.model else self.request
            why = "--model takes its place" if self.request.model else ""
            self.put("model.name", request.locate(model), keys if self.has(*keys.split()) else "--model", why)

    def set_ranks(self, nodes: int, per_node: int, sources: str, why: str = "") -> None:
        self.put("parallel.nodes", nodes, sources, why)
        self.put("parallel.ranks_per_node", per_node, sources, why)

    def assume_ranks(self, stated: int | None = None, sources: str = "") -> None:
        """For a source that leaves the number of GPUs to its launcher."""
        if "nodes" not in self.run.get("parallel", {}) or self.request.ranks:
            ranks = self.request.ranks or stated or 1
            per_node = next(size for size in range(MOST_RANKS_ON_A_NODE, 0, -1) if ranks % size == 0)
            why = "" if self.request.ranks or stated else UNKNOWN_RANKS
            self.assumptions += filter(None, [why])
            self.set_ranks(ranks // per_node, per_node, "--ranks" if self.request.ranks or not stated else sources, why)

    @property
    def data_ranks(self) -> int:
        sizes = self.run.get("parallel", {})
        split = sizes.get("tensor_parallel_size", 1) * sizes.get("pipeline_parallel_size", 1) * self.sequence_ranks
        return max(1, int(sizes.get("nodes", 1) * sizes.get("ranks_per_node", 1) // max(split, 1)))

    def set_batch(self, micro_keys: str, micro_default: int, accumulation_keys: str, global_keys: str = "") -> int:
        """Returns the micro-batches in a step."""
        micro = self.copy(micro_keys, "batching.micro_batch_size", whole, micro_default)
        accumulation = self.value(accumulation_keys, whole, 1)
        if total := self.value(global_keys, whole):
            self.put("batching.global_batch_size", total, f"{global_keys} {accumulation_keys}")
            return max(1, int(total // max(1, micro * self.data_ranks)))
        why = f"{micro} a rank x {self.data_ranks} data-parallel ranks x {accumulation} accumulated"
        self.put(
            "batching.global_batch_size",
            micro * self.data_ranks * accumulation,
            f"{micro_keys} {accumulation_keys}",
            why,
        )
        return int(accumulation)

    def set_betas(self, prefix: str = "") -> None:
        first, second = f"{prefix}adam_beta1", f"{prefix}adam_beta2"
        self.put("training.betas", [self.value(first, real, 0.9), self.value(second, real, 0.999)], f"{first} {second}")

    def asset(self, *keys: str) -> str | None:
        """What `--dataset` gives under one of these names."""
        key = next((key for key in keys if key in self.request.datasets), None)
        self._used_assets |= set() if key is None else {key}
        return None if key is None else os.path.abspath(os.path.expanduser(self.request.datasets[key]))

    def add_dataset(
        self, name: str, splits: dict[str, Any], sources: str, is_alone: bool = True, **settings: Any
    ) -> str:
        """Returns its name in the config. With no `format`, the files say."""
        given = {"train": self.asset(name, *[""] * (is_alone and "" not in self._used_assets))}
        given |= {split: self.asset(split) for split in sorted(SPLIT_NAMES & self.request.datasets.keys()) if is_alone}
        splits = {split: self.request.locate(at) if isinstance(at, str) else at for split, at in splits.items() if at}
        splits |= {split: path for split, path in given.items() if path}
        first = next(iter(splits.values()), None)
        first = first[0] if isinstance(first, list) else first
        if not settings.get("format"):
            is_here = isinstance(first, str) and os.path.exists(first)
            settings["format"] = (
                guess_format(Path(str(first))) if is_here else "hf" if isinstance(first, dict) else _by_name(str(first))
            )
        name = usable_name(name)
        self.config["datasets"][name] = {"format": settings.pop("format"), "splits": splits}
        self.config["datasets"][name] |= {key: value for key, value in settings.items() if value}
        self.account(sources, f"datasets.{name}", "--dataset takes its place" * any(given.values()))
        return name

    def finish(self) -> None:
        """Adds what the user gave in place of the source's."""
        request = self.request
        if not self.config["datasets"] and request.datasets:
            self.put("data.datasets", [self.add_dataset("data", {}, "")], "--dataset", "as given")
        if unused := sorted(request.datasets.keys() - self._used_assets):
            known = ", ".join([*self.config["datasets"], "train", "validation", "test"])
            raise ShardlineError(
                f"--dataset {unused[0] or request.datasets['']} fits nothing. Write NAME=PATH, with one of: {known}."
            )
        if request.model and "model" not in self.run:
            self.set_model("")
        if request.task:
            self.put("task.kind", request.task, "--task", "as given")
        for target, value in request.changes.items():
            for rival in (other for pair in _RIVALS if target in pair for other in pair - {target}):
                self.drop(rival, "--set")
            self.put(target, value, "--set", "as given")


def _by_name(path: str) -> str:
    """The format of a file that is not here."""
    return next((format for format in ("bmes", "conll", "csv", "tsv", "parquet") if path.endswith(format)), "jsonl")


def usable_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-._")[:80] or "migrated"
