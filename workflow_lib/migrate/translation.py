"""A source's settings, the config that is made of them, and the account of each. None can go unaccounted."""

import os
import re
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, NamedTuple

from workflow_lib.config.yaml_documents import ConfigDocument, parse_yaml_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.formatting import format_setting
from workflow_lib.core.nested_dicts import iter_leaves, set_dotted_key
from workflow_lib.formats.detection import guess_format
from workflow_lib.formats.source_splits import KNOWN_SPLIT_NAMES
from workflow_lib.migrate.converters import ValueConverter, to_float, to_int, to_str
from workflow_lib.migrate.request import MigrationRequest
from workflow_lib.migrate.shell.expansion import has_unresolved_expansion

MappingStatus = Literal["mapped", "not needed", "unsupported"]
UNSET: Any = object()
MAX_RANKS_PER_NODE = 8
UNKNOWN_RANKS_WARNING = (
    "one rank is assumed: the source does not say, and the global batch depends on it, so give --ranks"
)
UNKNOWN_SETTING_REASON = "`migrate` does not know it"
KEEP_ALL_CHECKPOINTS = 1_000_000
ALL_LAYERS_PATTERN = "*.{*}"
_MUTUALLY_EXCLUSIVE_KEYS = [
    {"training.max_steps", "training.epochs"},
    {"training.warmup_steps", "training.warmup_ratio"},
    {"batching.global_batch_size", "batching.global_batch_tokens"},
]


class SourceSetting(NamedTuple):
    name: str
    """As the source writes it."""
    value: Any
    location: str


class MappingRow(NamedTuple):
    name: str
    value: str
    place: str
    status: MappingStatus
    targets: list[str]
    why: str


class ConfigTranslation:
    def __init__(self, request: MigrationRequest) -> None:
        self.request = request
        self.run_name = sanitize_name(request.source.stem)
        """Of the run."""
        self.settings: dict[str, SourceSetting] = {}
        self.config: dict[str, Any] = {"datasets": {}}
        self.run: dict[str, Any] = {}
        self.errors: list[str] = []
        """What the meaning depends on, and could not be read."""
        self.assumptions: list[str] = []
        self.sequence_parallel_size = 1
        """Ranks that shared each sample in the source, and so added nothing to its batch."""
        self.mindspeed_keys: dict[str, str] = {}
        """Keys of `given` that MindSpeed itself has, with their place in its YAML."""
        self._statuses: dict[str, tuple[MappingStatus, list[str], str]] = {}
        self._default_rows: list[MappingRow] = []
        self._used_dataset_overrides: set[str] = set()

    # The source

    def add_setting(self, key: str, value: Any, location: str, name: str | None = None) -> None:
        """Of a setting that is given twice the last counts, as in argparse and YAML."""
        if earlier := self.settings.get(key):
            self.settings[shadowed := f"{key}#{len(self.settings)}"] = earlier
            self.mark_not_needed(shadowed, why=f"given again at {location}")
            self._statuses.pop(key, None)
        self.settings[key] = SourceSetting(name or key, value, location)

    def add_document(self, document: ConfigDocument, prefix: str = "") -> None:
        for keys, value in iter_leaves(document.content):
            self.add_setting(prefix + ".".join(keys), value, document.locate(keys) or "")
        for problem in document.problems:
            key = f"{prefix}{'.'.join(problem.keys)}#{len(self.settings)}"
            self.add_setting(key, "an earlier value", str(problem.location), prefix + ".".join(problem.keys))
            self.mark_not_needed(key, why=f"it {problem.message.partition('. ')[0]}, and the last counts")

    def has_any(self, *keys: str) -> bool:
        return any(key in self.settings for key in keys)

    def match_keys(self, *patterns: str) -> list[str]:
        return [key for key in self.settings if any(key == each or fnmatchcase(key, each) for each in patterns)]

    def unhandled_keys(self, *patterns: str, prefix: str = "") -> list[str]:
        """Those that are not accounted for yet."""
        return [
            key for key in self.match_keys(*(prefix + pattern for pattern in patterns)) if key not in self._statuses
        ]

    def get_value(self, keys: str, convert: ValueConverter = to_str, default: Any = None) -> Any:
        """Of the first of these names that has one. A value that cannot be read is accounted for as such."""
        for key in (key for key in keys.split() if key in self.settings):
            value = self.settings[key].value
            if value is None or (value == "auto" and convert is not to_str):
                self.mark_not_needed(key, why="it leaves the value to the default")
                continue
            try:
                if has_unresolved_expansion(str(value)):
                    raise ValueError("only a running shell would know its value")
                return convert(value)
            except ValueError as error:
                self._statuses[key] = ("unsupported", [], str(error))
                if not str(error).startswith("only ") or has_unresolved_expansion(str(value)):
                    given = self.settings[key]
                    self.errors.append(
                        f"{given.location}: {given.name} is {format_setting(value)[:80]}: {error}. Write it out."
                    )
        return default

    # The account

    def set_target(self, target: str, value: Any, source_keys: str = "", why: str = "") -> None:
        """Sets a key of the run. Where no source is given, it is the source tool's default."""
        if (
            before := dict(iter_leaves(self.run)).get(tuple(target.split(".")), UNSET)
        ) is not UNSET and before != value:
            self._mark_overridden(target, source_keys)
        set_dotted_key(self.run, target, value)
        if not self.mark_mapped(source_keys, target, why):
            name = source_keys.split()[0] if source_keys else target
            self._default_rows.append(
                MappingRow(name, format_setting(value), "default", "mapped", [target], why or "the tool's default")
            )

    def map_setting(self, keys: str, target: str, convert: ValueConverter, default: Any = UNSET, why: str = "") -> Any:
        if (value := self.get_value(keys, convert, default)) is not UNSET:
            self.set_target(target, value, keys, why)
        return None if value is UNSET else value

    def remove_target(self, target: str, replaced_by: str) -> None:
        """Takes back a key of the run, for which another now stands."""
        block, key = target.split(".")
        if self.run.get(block, {}).pop(key, None) is not None:
            self._mark_overridden(target, replaced_by)

    def rename_target(self, old: str, new: str) -> None:
        for targets in [
            *(targets for _, targets, _ in self._statuses.values()),
            *(row.targets for row in self._default_rows),
        ]:
            targets[:] = [new if target == old else target for target in targets]

    def mark_mapped(self, source_keys: str, target: str, why: str = "") -> bool:
        """Whether any of them was given, and could be read."""
        found = [
            key
            for key in source_keys.split()
            if key in self.settings and self._statuses.get(key, ("mapped",))[0] == "mapped"
        ]
        for key in found:
            _, targets, before = self._statuses.get(key, ("mapped", [], ""))
            self._statuses[key] = ("mapped", list(dict.fromkeys([*targets, target])), why or before)
        return bool(found)

    def mark_not_needed(self, *patterns: str, why: str) -> None:
        for key in self.match_keys(*(each for pattern in patterns for each in [pattern, *pattern.split()])):
            self._statuses.setdefault(key, ("not needed", [], why))

    def mark_unsupported(self, *patterns: str, why: str) -> None:
        for key in self.match_keys(*(each for pattern in patterns for each in [pattern, *pattern.split()])):
            self._statuses.setdefault(key, ("unsupported", [], why))

    def require_supported(self, keys: str, fix: str) -> None:
        """Without these it is another experiment, so one that is unsupported fails a gate."""
        for key in self.match_keys(*keys.split()):
            if (verdict := self._statuses.get(key)) and verdict[0] == "unsupported":
                name, value, place = self.settings[key]
                self.errors.append(f"{place}: {name} is {format_setting(value)}, but {verdict[2]}. {fix}")

    def mark_unsupported_unless(self, patterns: str, allowed: tuple[Any, ...], why: str) -> None:
        """For features that Shardline lacks, which a source may also switch off."""
        for key in self.match_keys(*patterns.split()):
            value = self.settings[key].value
            is_off = (parse_yaml_value(value) if isinstance(value, str) else value) in (*allowed, None)
            self.mark_not_needed(
                key, why="it is switched off, or as Shardline has it"
            ) if is_off else self.mark_unsupported(key, why=why)

    def mapping_rows(self) -> list[MappingRow]:
        unknown: tuple[MappingStatus, list[str], str] = ("unsupported", [], UNKNOWN_SETTING_REASON)
        given = (
            MappingRow(name, format_setting(value), place, *self._statuses.get(key, unknown))
            for key, (name, value, place) in self.settings.items()
        )
        return [*given, *self._default_rows]

    def _mark_overridden(self, target: str, by: str) -> None:
        winner = next((self.settings[key].name for key in by.split() if key in self.settings), by or "another setting")
        self._default_rows = [row for row in self._default_rows if row.targets != [target]]
        for key, (status, targets, why) in self._statuses.items():
            if status == "mapped" and target in targets and key not in by.split():
                rest = [each for each in targets if each != target]
                self._statuses[key] = ("mapped", rest, why) if rest else ("not needed", [], f"{winner} overrides it")

    # What every source has

    def set_model(self, keys: str) -> None:
        named = None if self.request.model else self.get_value(keys)
        if model := self.request.model or named:
            request = replace(self.request, script_cwd="") if self.request.model else self.request
            why = "--model takes its place" if self.request.model else ""
            self.set_target(
                "model.name", request.resolve_path(model), keys if self.has_any(*keys.split()) else "--model", why
            )

    def set_ranks(self, num_nodes: int, ranks_per_node: int, source_keys: str, why: str = "") -> None:
        self.set_target("parallel.nodes", num_nodes, source_keys, why)
        self.set_target("parallel.ranks_per_node", ranks_per_node, source_keys, why)

    def infer_ranks(self, num_source_ranks: int | None = None, source_keys: str = "") -> None:
        """For a source that leaves the number of GPUs to its launcher."""
        if "nodes" not in self.run.get("parallel", {}) or self.request.ranks:
            ranks = self.request.ranks or num_source_ranks or 1
            per_node = next(size for size in range(MAX_RANKS_PER_NODE, 0, -1) if ranks % size == 0)
            why = "" if self.request.ranks or num_source_ranks else UNKNOWN_RANKS_WARNING
            self.assumptions += filter(None, [why])
            self.set_ranks(
                ranks // per_node,
                per_node,
                "--ranks" if self.request.ranks or not num_source_ranks else source_keys,
                why,
            )

    @property
    def data_parallel_size(self) -> int:
        sizes = self.run.get("parallel", {})
        split = (
            sizes.get("tensor_parallel_size", 1) * sizes.get("pipeline_parallel_size", 1) * self.sequence_parallel_size
        )
        return max(1, int(sizes.get("nodes", 1) * sizes.get("ranks_per_node", 1) // max(split, 1)))

    def set_batch_sizes(
        self, micro_keys: str, micro_default: int, accumulation_keys: str, global_keys: str = ""
    ) -> int:
        """Returns the micro-batches in a step."""
        micro = self.map_setting(micro_keys, "batching.micro_batch_size", to_int, micro_default)
        accumulation = self.get_value(accumulation_keys, to_int, 1)
        if total := self.get_value(global_keys, to_int):
            self.set_target("batching.global_batch_size", total, f"{global_keys} {accumulation_keys}")
            return max(1, int(total // max(1, micro * self.data_parallel_size)))
        why = f"{micro} a rank x {self.data_parallel_size} data-parallel ranks x {accumulation} accumulated"
        self.set_target(
            "batching.global_batch_size",
            micro * self.data_parallel_size * accumulation,
            f"{micro_keys} {accumulation_keys}",
            why,
        )
        return int(accumulation)

    def set_adam_betas(self, prefix: str = "") -> None:
        first, second = f"{prefix}adam_beta1", f"{prefix}adam_beta2"
        self.set_target(
            "training.betas",
            [self.get_value(first, to_float, 0.9), self.get_value(second, to_float, 0.999)],
            f"{first} {second}",
        )

    def use_dataset_override(self, *keys: str) -> str | None:
        """What `--dataset` gives under one of these names."""
        key = next((key for key in keys if key in self.request.datasets), None)
        self._used_dataset_overrides |= set() if key is None else {key}
        return None if key is None else os.path.abspath(os.path.expanduser(self.request.datasets[key]))

    def add_dataset(
        self, name: str, splits: dict[str, Any], source_keys: str, is_only_dataset: bool = True, **settings: Any
    ) -> str:
        """Returns its name in the config. With no `format`, the files say."""
        given = {
            "train": self.use_dataset_override(
                name, *[""] * (is_only_dataset and "" not in self._used_dataset_overrides)
            )
        }
        given |= {
            split: self.use_dataset_override(split)
            for split in sorted(KNOWN_SPLIT_NAMES & self.request.datasets.keys())
            if is_only_dataset
        }
        splits = {
            split: self.request.resolve_path(at) if isinstance(at, str) else at for split, at in splits.items() if at
        }
        splits |= {split: path for split, path in given.items() if path}
        first = next(iter(splits.values()), None)
        first = first[0] if isinstance(first, list) else first
        if not settings.get("format"):
            is_here = isinstance(first, str) and os.path.exists(first)
            settings["format"] = (
                guess_format(Path(str(first)))
                if is_here
                else "hf"
                if isinstance(first, dict)
                else _guess_format_from_suffix(str(first))
            )
        name = sanitize_name(name)
        self.config["datasets"][name] = {"format": settings.pop("format"), "splits": splits}
        self.config["datasets"][name] |= {key: value for key, value in settings.items() if value}
        self.mark_mapped(source_keys, f"datasets.{name}", "--dataset takes its place" * any(given.values()))
        return name

    def apply_cli_overrides(self) -> None:
        """Adds what the user gave in place of the source's."""
        request = self.request
        if not self.config["datasets"] and request.datasets:
            self.set_target("data.datasets", [self.add_dataset("data", {}, "")], "--dataset", "as given")
        if unused := sorted(request.datasets.keys() - self._used_dataset_overrides):
            known = ", ".join([*self.config["datasets"], "train", "validation", "test"])
            raise ShardlineError(
                f"--dataset {unused[0] or request.datasets['']} fits nothing. Write NAME=PATH, with one of: {known}."
            )
        if request.model and "model" not in self.run:
            self.set_model("")
        if request.task:
            self.set_target("task.kind", request.task, "--task", "as given")
        for target, value in request.overrides.items():
            for rival in (other for pair in _MUTUALLY_EXCLUSIVE_KEYS if target in pair for other in pair - {target}):
                self.remove_target(rival, "--set")
            self.set_target(target, value, "--set", "as given")


def _guess_format_from_suffix(path: str) -> str:
    """The format of a file that is not here."""
    return next((format for format in ("bmes", "conll", "csv", "tsv", "parquet") if path.endswith(format)), "jsonl")


def sanitize_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-._")[:80] or "migrated"
