"""The config as the controller froze it, with the digest of every raw input. Jobs read nothing else."""

import json
import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, Self

from workflow_lib.config.loading import DEFAULT_CONFIG
from workflow_lib.config.problems import ConfigError, ConfigProblem, KeyPath
from workflow_lib.config.schema import Config
from workflow_lib.core.digests import digest_source, digest_value, stat_signature
from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.core.files import atomic_write_text, list_dir, private_umask
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.plugins import import_plugins
from workflow_lib.core.settings import FrozenModel, VersionedModel
from workflow_lib.formats.base import TRAIN_SPLIT, DatasetSettings
from workflow_lib.models.files import list_model_files
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.sources.settings import HubSplit, Source
from workflow_lib.training.spec import PlanMetadata

STATE_DIR = Path(".snakemake/shardline")
MIN_CACHEABLE_AGE_SECONDS = 2
"""A file changed more recently could change again within the same clock tick, unnoticed."""


class RawInput(FrozenModel):
    name: str
    sha256: str
    is_download: bool = False
    is_from_hub: bool = False
    """Then `sha256` is of its settings, not of its content."""

    def path(self, layout: ResultsLayout) -> Path:
        return layout.download_path(self.sha256) if self.is_download else Path(self.name)


class DigestCache:
    """Hashes a file again only when its status changes. The change time catches a restored mtime."""

    def __init__(self, path: Path = STATE_DIR / "digests.json") -> None:
        self._path = path
        self._entries: dict[str, list[Any]] = {}
        self._is_dirty = False
        with suppress(OSError, ValueError):
            self._entries = json.loads(path.read_bytes())

    def digest(
        self, file: Path, sidecar_files: Callable[[Path], Iterable[Path]] = lambda file: (), key_suffix: str = ""
    ) -> str:
        """`use` keeps apart the splits that read one source, each with other companions."""
        signature, changed = stat_signature(chain([file], sidecar_files(file)))
        if self._entries.get(key := f"{file.absolute()}{key_suffix}", [None])[0] == signature:
            return str(self._entries[key][1])
        digest = digest_source(file, sidecar_files(file))
        if time.time() - changed > MIN_CACHEABLE_AGE_SECONDS:
            self._entries[key], self._is_dirty = [signature, digest], True
        return digest

    def save(self) -> None:
        if self._is_dirty:
            atomic_write_text(self._path, json.dumps(self._entries))


class ConfigSnapshot(VersionedModel):
    config: Config
    config_name: str = str(DEFAULT_CONFIG)
    """Tells apart the configs that share one `results`."""
    raw: dict[str, dict[str, list[RawInput]]]
    """By dataset and split."""
    model_folders: dict[str, dict[str, str]]
    """The digests of the files in each model or tokenizer that is a folder."""
    resume_points: dict[str, str]
    """By run: the digest of the provenance of the checkpoint that `resume_from` names."""

    @classmethod
    def from_config(cls, config: Config, digests: DigestCache, config_name: str = str(DEFAULT_CONFIG)) -> Self:
        problems: list[ConfigProblem] = []

        def missing(name: str, kind: str, *keys: str) -> None:
            problems.append(ConfigProblem("assets", keys, _missing_path_message(name, kind)))

        raw = {
            name: {
                split: _resolve_raw_inputs(
                    dataset.for_split(split),
                    sources,
                    ("datasets", name, "splits", *[split] * (split in dataset.splits)),
                    digests,
                    problems,
                )
                for split, sources in dataset.sources.items()
            }
            for name, dataset in config.datasets.items()
        }
        folders, points = {}, {}
        for name, run in config.runs.items():
            if (point := run.training.resume_from) and (record := Path(point, PROVENANCE_FILE)).is_file():
                points[name] = digests.digest(record)
            elif point:
                missing(point, "checkpoint", "runs", name, "training", "resume_from")
            named = {"model.name": run.model.name, "model.tokenizer": run.model.tokenizer}
            for key, source in (named | {"task.image.model": getattr(run.task.vision_source, "name", None)}).items():
                if source and Path(source).is_dir():
                    folders[source] = {path.name: digests.digest(path) for path in list_model_files(Path(source))}
                elif source and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
                    missing(source, "folder", "runs", name, *key.split("."))
        if config.cluster.setup and not Path(config.cluster.setup).is_file():
            missing(config.cluster.setup, "file", "cluster", "setup")
        if problems:
            raise ConfigError(problems)
        return cls(config=config, config_name=config_name, raw=raw, model_folders=folders, resume_points=points)

    @property
    def layout(self) -> ResultsLayout:
        return self.config.layout

    def plan_fingerprint(self, run: str) -> str:
        """Of the settings and files that its identity follows from. A change to any of them reruns `plan`."""
        facts: list[Any] = []
        for settings in map(self.config.runs.__getitem__, self.config.run_lineage(run)):
            facts += [settings.training_key(), self.model_folders.get(settings.model.name)]
            for name in settings.datasets_trained_on:
                dataset = self.config.datasets[name]
                facts.append(dataset.for_split(TRAIN_SPLIT).for_conversion().model_dump(mode="json"))
                splits = (
                    self.raw[name] if dataset.leaks == "drop" else [TRAIN_SPLIT]
                )  # the others decide what is dropped
                facts.append([dataset.duplicates, *([file.sha256 for file in self.raw[name][each]] for each in splits)])
        return digest_value(facts)

    def has_current_plan(self, run: str) -> bool:
        """As it stands now."""
        plan = self.layout.run(run).plan
        return plan.exists() and PlanMetadata.read(plan).fingerprint == self.plan_fingerprint(run)

    def save(self) -> Path:
        path = STATE_DIR / "snapshots" / f"{digest_value(self.model_dump_json())[:16]}.json"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with private_umask():  # it holds whole URLs, with any credentials
                self.write(path)
        return path

    @classmethod
    def load(cls, path: Path) -> Self:
        import_plugins(json.loads(path.read_bytes())["config"]["plugins"])
        return cls.read(path)


def _resolve_raw_inputs(
    dataset: DatasetSettings, sources: list[Source], keys: KeyPath, digests: DigestCache, problems: list[ConfigProblem]
) -> list[RawInput]:
    inputs = []
    for source in sources:
        if not isinstance(source, str):
            from_hub = isinstance(source, HubSplit)
            inputs.append(
                RawInput(name=source.public_url, sha256=source.sha256, is_download=True, is_from_hub=from_hub)
            )
            continue
        try:
            for file in (file for each in dataset.expand_pattern(source) for file in _list_source_files(dataset, each)):
                use = f"#{dataset.get_source_split(source)}" if file.is_dir() else ""
                inputs.append(RawInput(name=str(file), sha256=digests.digest(file, dataset.list_sidecar_files, use)))
        except ShardlineError as error:
            problems.append(ConfigProblem("assets", keys, str(error)))
    return inputs


def _list_source_files(dataset: DatasetSettings, source: str) -> list[Path]:
    if not (path := dataset.resolve_path(source)).exists():
        raise ShardlineError(_missing_path_message(source, "file or folder"))
    if not (files := dataset.list_files(path)):
        raise ShardlineError(f"{source} holds no {dataset.format} files. Put them there, or name another place.")
    return files


def _missing_path_message(name: str, kind: str) -> str:
    path = Path(name)
    neighbours = [child.name for child in list_dir(path.parent)] if path.parent.is_dir() else []
    hint = did_you_mean(path.name, neighbours) if neighbours else ""
    return f"there is no {kind} {name}. {hint if 'mean' in hint else f'Give its path from {Path.cwd()}.'}"
