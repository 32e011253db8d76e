"""Holds the state of one migration: the source's settings, the Shardline config, and the mapping between the two.

The source is the other tool's config or launch script. The mapping table is the report with a row for each setting.
"""

import os
import re
from collections.abc import Container
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import chain, count
from pathlib import Path
from typing import Any, Literal, NamedTuple

from workflow_lib.config.yaml_documents import ConfigDocument, parse_yaml_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.formatting import format_setting
from workflow_lib.core.nested_dicts import iter_leaves, set_dotted_key
from workflow_lib.formats.detection import guess_format
from workflow_lib.formats.source_splits import KNOWN_SPLIT_NAMES
from workflow_lib.migrate.converters import UnsupportedValueError, ValueConverter, to_float, to_int, to_str
from workflow_lib.migrate.request import MigrationRequest
from workflow_lib.migrate.shell.expansion import has_unresolved_expansion

MappingStatus = Literal["mapped", "not needed", "unsupported"]
"""Says whether a setting was carried over, is safe to leave out, or is lost because Shardline has no equivalent."""
UNSET: Any = object()
"""Stands for "no value" where None is a valid value."""
MAX_RANKS_PER_NODE = 8
"""The most ranks that are put on one node when only the total number of ranks is known."""
KEEP_ALL_CHECKPOINTS = 1_000_000
"""A value of `checkpoint.keep_last` so large that no checkpoint is deleted."""
ALL_LAYERS_PATTERN = "*.{*}"
"""A module pattern that matches every numbered layer of any model."""

# Reasons that several modules give in the mapping table.
UNKNOWN_RANKS_WARNING = (
    "one rank is assumed: the source gives no number of ranks, which the global batch depends on, so give --ranks"
)
"""The reason for a guess of one rank. It also goes into `ConfigTranslation.assumptions`."""
UNKNOWN_SETTING_REASON = "`migrate` does not know this setting"
"""The reason why a setting that no translator gave a status is unsupported."""
PERFORMANCE_ONLY_REASON = "only speed or memory is affected, not the result"
REMOTE_CODE_REASON = "a model's custom code is never run; an architecture that transformers has needs none"
"""The reason why `trust_remote_code: true` is unsupported."""

_MUTUALLY_EXCLUSIVE_KEYS = [
    {"training.max_steps", "training.epochs", "training.max_tokens"},
    {"training.warmup_steps", "training.warmup_ratio"},
    {"batching.global_batch_size", "batching.global_batch_tokens"},
]


class SourceSetting(NamedTuple):
    """Holds one flag or config key of the source, with its name as the source spells it and its `file:line`."""

    name: str
    value: Any
    """The value before any conversion. A script's flag has a string, a list of strings, or True if it stands alone."""
    location: str


class MappingOutcome(NamedTuple):
    """Says what became of one setting: its status, the dotted keys that it was written to, and the reason.

    `targets` are keys of the config that is being written, Shardline's or MindSpeed-MM's. `why` may be empty.
    """

    status: MappingStatus
    targets: list[str]
    why: str


class MappingRow(NamedTuple):
    """Holds one row of the mapping table. `place` is a `file:line`, or "default" for a source tool's default.

    `name` is the setting as the source spells it, and `value` is its value there, formatted for display. `targets` are
    the dotted keys that the setting was written to, and `why` explains its status. A value from the command line, such
    as `--set`, may also get a row whose `place` is "default".
    """

    name: str
    value: str
    place: str
    status: MappingStatus
    targets: list[str]
    why: str


class ConfigTranslation:
    """Builds a Shardline config from a source's settings, and records what became of each setting.

    A "target" is a dotted key of the Shardline run. Parameters named `keys`, `*_keys` or `patterns` list keys of
    `settings`, separated by spaces; patterns may use `*`. Keys that the source lacks are skipped. The `mark_*` methods
    keep the first status that a setting got. A setting that never gets a status is reported as unsupported, so no
    setting is dropped silently.
    """

    def __init__(self, request: MigrationRequest) -> None:
        self.request = request
        """The user's options. Reading a launch script replaces them by a copy that has `script_cwd` set."""
        self.run_name = sanitize_name(request.source.stem)
        """The name that `run` gets in the written config: the source file's stem, or the name of an exported run."""
        self.settings: dict[str, SourceSetting] = {}
        """The source's settings by normalised key, such as `max_epochs` or `sbatch.nodes`."""
        self.config: dict[str, Any] = {"datasets": {}}
        """The Shardline config's top-level blocks, such as `datasets`. `run` is added under `runs` at the end."""
        self.run: dict[str, Any] = {}
        """The settings of the one run that is being built, as nested blocks."""
        self.errors: list[str] = []
        """Problems that fail the migration, and that the user cannot accept with `--without`."""
        self.keys_with_errors: set[str] = set()
        """The keys in `settings` that `errors` already reports, so that they are not also reported as lost."""
        self.assumptions: list[str] = []
        """Guesses, and lost defaults of the source's tool, that the user is warned about."""
        self.sequence_parallel_size = 1
        """The number of ranks that shared each sample in the source, and so added nothing to the global batch."""
        self.mindspeed_keys: dict[str, str] = {}
        """Maps a key of `settings` to the same setting's dotted key in MindSpeed-MM's YAML, if it has one.

        An export to MindSpeed-MM copies such a setting from the source, even if Shardline does not support it.
        """
        self._outcomes: dict[str, MappingOutcome] = {}
        self._default_rows: list[MappingRow] = []
        self._used_dataset_overrides: set[str] = set()

    # Reading the source

    def add_setting(self, key: str, value: Any, location: str, name: str | None = None) -> None:
        """Adds a setting of the source. If a key is added twice, the last value wins, as in argparse and YAML."""
        if earlier := self.settings.get(key):
            shadowed_key = f"{key}#{len(self.settings)}"
            self.settings[shadowed_key] = earlier
            self.mark_not_needed(shadowed_key, why=f"given again at {location}")
            self._outcomes.pop(key, None)
        self.settings[key] = SourceSetting(name or key, value, location)

    def add_document(self, document: ConfigDocument, prefix: str = "") -> None:
        """Adds every leaf of a YAML or JSON document as a setting, under `prefix` plus the leaf's dotted key."""
        for keys, value in iter_leaves(document.content):
            self.add_setting(prefix + ".".join(keys), value, document.locate(keys) or "")
        for problem in document.problems:  # duplicate keys
            name = prefix + ".".join(problem.keys)
            key = f"{name}#{len(self.settings)}"
            self.add_setting(key, "an earlier value", str(problem.location), name)
            self.mark_not_needed(key, why=f"the key {problem.message.partition('. ')[0]}, and the last counts")

    def has_any(self, keys: str) -> bool:
        """Returns whether the source has at least one of the keys."""
        return any(key in self.settings for key in keys.split())

    def match_keys(self, *patterns: str) -> list[str]:
        """Returns the keys that match a pattern, in the source's order. A key with spaces can be passed whole."""
        globs = [*patterns, *" ".join(patterns).split()]
        return [key for key in self.settings if any(key == glob or fnmatchcase(key, glob) for glob in globs)]

    def unhandled_keys(self, patterns: str) -> list[str]:
        """Returns the matching keys that have no status yet."""
        return [key for key in self.match_keys(patterns) if key not in self._outcomes]

    def get_value(self, keys: str, convert: ValueConverter = to_str, default: Any = None) -> Any:
        """Returns the converted value of the first key that has a usable value, or else `default`.

        A null value is marked as not needed, and so is "auto" unless `convert` is `to_str`. A key that `convert`
        rejects is marked as unsupported, and is also added to `errors` unless `convert` raised `UnsupportedValueError`.
        A usable key gets no status here.
        """
        for key in (key for key in keys.split() if key in self.settings):
            name, value, location = self.settings[key]
            if value is None or (value == "auto" and convert is not to_str):
                self.mark_not_needed(key, why="the source leaves the value to the default")
                continue
            try:
                if has_unresolved_expansion(str(value)):
                    raise ValueError("only a running shell would know the value")
                return convert(value)
            except ValueError as error:
                self._outcomes[key] = MappingOutcome("unsupported", [], str(error))
                if not isinstance(error, UnsupportedValueError):
                    shown = format_setting(value)[:80]
                    self.errors.append(f"{location}: {name} is {shown}: {error}. Write a valid literal value there.")
                    self.keys_with_errors.add(key)
        return default

    # Writing the run, and recording the mapping

    def set_target(self, target: str, value: Any, source_keys: str = "", why: str = "") -> None:
        """Sets a key of the run, and marks `source_keys` as mapped to that key.

        If none of `source_keys` can be marked, the mapping table lists the value as the source tool's default.
        """
        previous = dict(iter_leaves(self.run)).get(tuple(target.split(".")), UNSET)
        if previous is not UNSET and previous != value:
            self._mark_overridden(target, source_keys)
        set_dotted_key(self.run, target, value)
        if not self.mark_mapped(source_keys, target, why):
            name = source_keys.split()[0] if source_keys else target
            why = why or "the tool's default"
            self._default_rows.append(MappingRow(name, format_setting(value), "default", "mapped", [target], why))

    def map_setting(self, keys: str, target: str, convert: ValueConverter, default: Any = UNSET, why: str = "") -> Any:
        """Sets `target` to the first usable value of `keys`, or else to `default`, and returns that value.

        If there is neither a value nor a default, nothing is set and None is returned.
        """
        if (value := self.get_value(keys, convert, default)) is not UNSET:
            self.set_target(target, value, keys, why)
        return None if value is UNSET else value

    def remove_target(self, target: str, replaced_by: str) -> None:
        """Removes a `block.key` from the run, and marks the settings behind it as overridden by `replaced_by`."""
        block, key = target.split(".")
        if self.run.get(block, {}).pop(key, None) is not None:
            self._mark_overridden(target, replaced_by)

    def rename_target(self, old: str, new: str) -> None:
        """Renames a target in the mapping table only. The run is not changed."""
        for targets in [row.targets for row in self.mapping_rows()]:
            targets[:] = [new if target == old else target for target in targets]

    def mark_mapped(self, source_keys: str, target: str, why: str = "") -> bool:
        """Marks the keys as mapped to `target`, except those with another status. Returns whether any was marked."""
        is_marked = False
        for key in source_keys.split():
            status, targets, old_why = self._outcomes.get(key, MappingOutcome("mapped", [], ""))
            if key in self.settings and status == "mapped":
                self._outcomes[key] = MappingOutcome("mapped", list(dict.fromkeys([*targets, target])), why or old_why)
                is_marked = True
        return is_marked

    def mark_not_needed(self, *patterns: str, why: str) -> None:
        """Marks the matching settings as safe to leave out."""
        for key in self.match_keys(*patterns):
            self._outcomes.setdefault(key, MappingOutcome("not needed", [], why))

    def mark_unsupported(self, *patterns: str, why: str) -> None:
        """Marks the matching settings as lost, because Shardline has no equivalent."""
        for key in self.match_keys(*patterns):
            self._outcomes.setdefault(key, MappingOutcome("unsupported", [], why))

    def support_only(self, patterns: str, allowed: tuple[Any, ...], why: str) -> None:
        """Marks each matching setting as not needed if its value is null or in `allowed`, and else as unsupported."""
        for key in self.match_keys(patterns):
            value = self.settings[key].value
            if (parse_yaml_value(value) if isinstance(value, str) else value) in (*allowed, None):
                self.mark_not_needed(key, why="the setting is switched off, or Shardline behaves this way already")
            else:
                self.mark_unsupported(key, why=why)

    def require_supported(self, keys: str, fix: str) -> None:
        """Adds an error, ending in `fix`, for each key marked as unsupported: the experiment would be another one."""
        for key in self.match_keys(keys):
            if (outcome := self._outcomes.get(key)) and outcome.status == "unsupported":
                name, value, location = self.settings[key]
                self.errors.append(f"{location}: {name} is {format_setting(value)}, but {outcome.why}. {fix}")
                self.keys_with_errors.add(key)

    def mapping_rows(self) -> list[MappingRow]:
        """Returns one row per setting, in the order of `settings`, and then one per default that was written out."""
        unknown, rows = MappingOutcome("unsupported", [], UNKNOWN_SETTING_REASON), []
        for key, (name, value, location) in self.settings.items():
            rows.append(MappingRow(name, format_setting(value), location, *self._outcomes.get(key, unknown)))
        return rows + self._default_rows

    def _mark_overridden(self, target: str, winning_keys: str) -> None:
        """Takes `target` away from every setting but `winning_keys`. One that has no target left is not needed."""
        keys = winning_keys.split()
        winner = next((self.settings[key].name for key in keys if key in self.settings), winning_keys)
        overridden = MappingOutcome("not needed", [], f"overridden by {winner or 'another setting'}")
        self._default_rows = [row for row in self._default_rows if row.targets != [target]]
        for key, (status, targets, why) in self._outcomes.items():
            if status == "mapped" and target in targets and key not in keys:
                others = [other for other in targets if other != target]
                self._outcomes[key] = MappingOutcome("mapped", others, why) if others else overridden

    # Settings that most sources have

    def set_model(self, keys: str) -> None:
        """Sets `model.name` from `--model`, or else from `keys`, which may be empty. With neither, nothing is set."""
        if self.request.model:  # a script's `cd` does not apply to the user's path
            path = replace(self.request, script_cwd="").resolve_path(self.request.model)
            self.set_target("model.name", path, keys if self.has_any(keys) else "--model", "--model is used")
        elif model := self.get_value(keys):
            self.set_target("model.name", self.request.resolve_path(model), keys)

    def infer_ranks(self, num_source_ranks: int | None = None, source_keys: str = "") -> None:
        """Sets the nodes and ranks per node, for a source that leaves the number of GPUs to its launcher.

        `--ranks` wins, then a `parallel.nodes` that is already set, then `num_source_ranks`: the total over all nodes
        that the settings `source_keys` give. Otherwise one rank is assumed.
        """
        if "nodes" in self.run.get("parallel", {}) and not self.request.ranks:
            return
        ranks = self.request.ranks or num_source_ranks or 1
        per_node = next(size for size in range(MAX_RANKS_PER_NODE, 0, -1) if ranks % size == 0)
        keys = source_keys if num_source_ranks and not self.request.ranks else "--ranks"
        why = "" if self.request.ranks or num_source_ranks else UNKNOWN_RANKS_WARNING
        if why:
            self.assumptions.append(why)
        self.set_target("parallel.nodes", ranks // per_node, keys, why)
        self.set_target("parallel.ranks_per_node", per_node, keys, why)

    @property
    def data_parallel_size(self) -> int:
        """Returns the number of model replicas, given the parallel settings that have been translated so far."""
        sizes = self.run.get("parallel", {})
        model_ranks = sizes.get("tensor_parallel_size", 1) * sizes.get("pipeline_parallel_size", 1)
        world_size = sizes.get("nodes", 1) * sizes.get("ranks_per_node", 1)
        return max(1, int(world_size // max(model_ranks * self.sequence_parallel_size, 1)))

    def set_batch_sizes(self, micro_keys: str, micro_default: int, accum_keys: str, global_keys: str = "") -> int:
        """Sets the micro-batch and global batch sizes. Returns the number of gradient accumulation steps.

        The global batch is the value of `global_keys`, or else micro-batch x `data_parallel_size` x accumulation steps,
        so the parallel settings must be translated first.
        """
        micro = self.map_setting(micro_keys, "batching.micro_batch_size", to_int, micro_default)
        accum, ranks = self.get_value(accum_keys, to_int, 1), self.data_parallel_size
        if total := self.get_value(global_keys, to_int):
            self.set_target("batching.global_batch_size", total, f"{global_keys} {accum_keys}")
            return max(1, int(total // max(1, micro * ranks)))
        why = f"{micro} a rank x {ranks} data-parallel ranks x {accum} accumulated"
        self.set_target("batching.global_batch_size", micro * ranks * accum, f"{micro_keys} {accum_keys}", why)
        return int(accum)

    def set_adam_betas(self, prefix: str = "") -> None:
        """Sets `training.betas` from `adam_beta1` and `adam_beta2` under `prefix`, by default 0.9 and 0.999."""
        first, second = f"{prefix}adam_beta1", f"{prefix}adam_beta2"
        betas = [self.get_value(first, to_float, 0.9), self.get_value(second, to_float, 0.999)]
        self.set_target("training.betas", betas, f"{first} {second}")

    def use_dataset_override(self, name: str, or_unnamed: bool = False) -> str | None:
        """Returns the absolute path from `--dataset name=PATH`, or None, and notes that the option was used.

        A bare `--dataset PATH` has the name "". With `or_unnamed`, that path is the fallback.
        """
        if or_unnamed and name not in self.request.datasets:
            name = ""
        if name not in self.request.datasets:
            return None
        self._used_dataset_overrides.add(name)
        return os.path.abspath(os.path.expanduser(self.request.datasets[name]))

    def add_dataset(
        self, name: str, splits: dict[str, Any], source_keys: str, is_only_dataset: bool = True, **settings: Any
    ) -> str:
        """Adds a dataset to the config, and returns its name there: `name`, sanitised, and numbered if it is taken.

        `--dataset name=PATH` replaces the train split. If this is the only dataset, a bare `--dataset PATH` and
        `--dataset SPLIT=PATH` apply too. Without a `format` in `settings`, the format is guessed from the first file.
        Empty splits and settings are left out.

        `splits` maps a split's name to a path, a list of paths or a hub reference. `settings` are the dataset's other
        keys in the Shardline config.
        """
        takes_unnamed = is_only_dataset and "" not in self._used_dataset_overrides
        source_name, name = name, make_unique_name(name, self.config["datasets"])
        is_named_as_in_source = source_name in self.request.datasets.keys() - self._used_dataset_overrides
        overrides = {"train": self.use_dataset_override(source_name if is_named_as_in_source else name, takes_unnamed)}
        if is_only_dataset:
            for split in sorted(KNOWN_SPLIT_NAMES & self.request.datasets.keys()):
                overrides[split] = self.use_dataset_override(split)
        resolve = self.request.resolve_path
        splits = {split: resolve(path) if isinstance(path, str) else path for split, path in splits.items() if path}
        splits |= {split: path for split, path in overrides.items() if path}
        format = settings.pop("format", None) or _guess_split_format(next(iter(splits.values()), None))
        self.config["datasets"][name] = {"format": format, "splits": splits} | {k: v for k, v in settings.items() if v}
        self.mark_mapped(source_keys, f"datasets.{name}", "--dataset is used" if any(overrides.values()) else "")
        return name

    def has_validation_split(self, name: str) -> bool:
        """Returns whether the added dataset `name` has a validation split, from files or from `divide`."""
        dataset = self.config["datasets"][name]
        return "validation" in dataset.get("divide", dataset["splits"])

    def apply_cli_overrides(self) -> None:
        """Applies `--dataset`, `--model`, `--task` and `--set`. Raises if a `--dataset` matches no dataset or split."""
        request = self.request
        if not self.config["datasets"] and request.datasets:
            self.set_target("data.datasets", [self.add_dataset("data", {}, "")], "--dataset", "as given")
        if unused := sorted(request.datasets.keys() - self._used_dataset_overrides):
            option = f"--dataset {unused[0] or request.datasets['']}"
            names = ", ".join([*self.config["datasets"], "train", "validation", "test"])
            raise ShardlineError(f"{option} matches no dataset or split. Write NAME=PATH, with one of: {names}.")
        if request.model and "model" not in self.run:
            self.set_model("")
        if request.task:
            self.set_target("task.kind", request.task, "--task", "as given")
        for target, value in request.overrides.items():
            for excluded in (key for pair in _MUTUALLY_EXCLUSIVE_KEYS if target in pair for key in pair - {target}):
                self.remove_target(excluded, "--set")
            self.set_target(target, value, "--set", "as given")


def _guess_split_format(source: Any) -> str:
    """Returns the format of a path, list of paths or hub reference. A missing file is judged by its name."""
    source = source[0] if isinstance(source, list) else source
    if isinstance(source, dict):
        return "hf"
    if isinstance(source, str) and os.path.exists(source):
        return guess_format(Path(source))
    ending = re.search(r"(bmes|conll|csv|tsv|parquet)(\.gz|\.zstd?)?$", str(source))
    return ending[1] if ending else "jsonl"


def prefix_keys(prefix: str, keys: str) -> str:
    """Returns the space-separated keys, each under `prefix`: ("a", "b c") gives "a.b a.c"."""
    return " ".join(f"{prefix}.{key}" for key in keys.split())


def sanitize_name(name: str) -> str:
    """Returns a valid name for a run or dataset: at most 80 letters, digits and `_.-`, or else "migrated"."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-._")[:80] or "migrated"


def make_unique_name(name: str, taken: Container[str]) -> str:
    """Returns the sanitised name, with `-2`, `-3` and so on added if it is in `taken`."""
    name = sanitize_name(name)
    return next(free for free in chain([name], (f"{name}-{number}" for number in count(2))) if free not in taken)
