"""Captures a config with the digests of its input files. Jobs read this snapshot, and never the config's files.

A run's plan is the output of the `plan` stage, which fixes the order of its samples and its identity: the digest of all
that determines the trained model.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from workflow_lib.config.loading import DEFAULT_CONFIG, load_config, make_config_name
from workflow_lib.config.pieces import Piece, list_pieces
from workflow_lib.config.problems import ConfigError, ConfigProblem, KeyPath
from workflow_lib.config.raw_inputs import STATE_DIR, UNHASHED, DigestCache, RawInput
from workflow_lib.config.schema import Config
from workflow_lib.core.digests import digest_value
from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.core.extras import missing_extra_message
from workflow_lib.core.files import list_dir, private_umask
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.plugins import import_plugins
from workflow_lib.core.settings import VersionedModel
from workflow_lib.formats.base import TRAIN_SPLIT, DatasetSettings
from workflow_lib.models.files import CONFIG_FILES, TOKENIZER_FILES, list_model_files, list_weight_names
from workflow_lib.models.settings import PROVENANCE_FILE, is_checkpoint
from workflow_lib.sources.object_storage import list_objects
from workflow_lib.sources.patterns import expand_pattern, is_pattern
from workflow_lib.sources.settings import HubSplit, ObjectSource, Source, UrlSource, digest_object_name
from workflow_lib.training.spec import PlanMetadata
from workflow_lib.training.store import RunStore


class ConfigSnapshot(VersionedModel):
    """Holds a validated config, and the digests that its input files had when the workflow started."""

    config: Config
    config_name: str = str(DEFAULT_CONFIG)
    """The config's file names and `--config` keys, which tell it from others that share its `results` folder."""
    raw: dict[str, dict[str, list[RawInput]]]
    """The raw inputs, by dataset and split."""
    model_folders: dict[str, dict[str, str]]
    """The digests of the files in each model or tokenizer that is a local folder, by folder and file name."""
    resume_points: dict[str, str]
    """Maps each run that sets `resume_from` to the digest of the provenance file in the checkpoint that it names."""
    baseline_files: dict[str, str] = Field(default_factory=dict)
    """The digest of each file that `baselines` names, by its path."""

    @classmethod
    def from_config(cls, config: Config, digests: DigestCache, config_name: str = str(DEFAULT_CONFIG)) -> Self:
        """Finds and hashes the config's input files. Raises a `ConfigError` that lists every missing one."""
        problems: list[ConfigProblem] = []

        def missing(name: str, kind: str, *keys: str) -> None:
            problems.append(ConfigProblem("assets", keys, _missing_path_message(name, kind)))

        raw: dict[str, dict[str, list[RawInput]]] = {name: {} for name in config.datasets}
        for name, dataset in config.datasets.items():
            for split, sources in dataset.sources.items():
                keys = ("datasets", name, "splits", split) if split in dataset.splits else ("datasets", name, "splits")
                raw[name][split] = _resolve_raw_inputs(dataset.for_split(split), sources, keys, digests, problems)
        folders, points = {}, {}
        for name, run in config.runs.items():
            if (point := run.training.resume_from) and Path(point, PROVENANCE_FILE).is_file():
                points[name] = digests.digest(Path(point, PROVENANCE_FILE))
            elif point:
                missing(point, "checkpoint", "runs", name, "training", "resume_from")
            named = {"model.name": run.model.name, "model.tokenizer": run.model.tokenizer}
            for key, source in (named | {"task.image.model": getattr(run.task.vision_source, "name", None)}).items():
                if source and is_checkpoint(Path(source)):
                    folders[source] = {PROVENANCE_FILE: digests.digest(Path(source, PROVENANCE_FILE))}
                    try:
                        RunStore.for_checkpoint(Path(source))
                    except ShardlineError as error:
                        problems.append(ConfigProblem("assets", ("runs", name, *key.split(".")), str(error)))
                elif source and Path(source).is_dir():
                    folders[source] = {path.name: digests.digest(path) for path in _list_model_inputs(Path(source))}
                elif source and not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
                    missing(source, "folder", "runs", name, *key.split("."))
        baselines = {}
        for name, datasets in config.baselines.items():
            for data, split, file in ((data, *item) for data, files in datasets.items() for item in files.items()):
                if (path := Path(file.path).expanduser()).is_file():
                    baselines[file.path] = digests.digest(path)
                else:
                    missing(file.path, "file", "baselines", name, data, split)
        if config.cluster.setup and not Path(config.cluster.setup).is_file():
            missing(config.cluster.setup, "file", "cluster", "setup")
        if image := config.cluster.image:
            digests.digest(Path(image))  # now, so that no GPU waits while a training hashes it for its provenance
        for tracker in filter(lambda name: not find_spec(name), config.tracking):
            problems.append(ConfigProblem("assets", ("tracking",), f"{missing_extra_message(tracker, tracker)}."))
        if problems:
            raise ConfigError(problems)
        found = {"raw": raw, "model_folders": folders, "resume_points": points, "baseline_files": baselines}
        return cls.model_validate({"config": config, "config_name": config_name, **found})

    @classmethod
    def from_files(cls, configfiles: Sequence[Path], digests: DigestCache) -> Self:
        """Loads the config from its files, and returns its snapshot."""
        return cls.from_config(load_config(configfiles), digests, make_config_name(configfiles))

    @property
    def layout(self) -> ResultsLayout:
        """Returns the paths of the config's results."""
        return self.config.layout

    def list_unhashed(self) -> list[tuple[str, str, RawInput]]:
        """Returns each raw file that the `DigestCache` left unhashed, after its dataset and split."""
        splits = ((name, split, files) for name, raw in self.raw.items() for split, files in raw.items())
        return [(name, split, file) for name, split, files in splits for file in files if file.sha256 == UNHASHED]

    @cached_property
    def downloads(self) -> dict[str, tuple[DatasetSettings, UrlSource | HubSplit | ObjectSource]]:
        """The first dataset and source that name each download, by the download's `sha256`."""
        found: dict[str, tuple[DatasetSettings, UrlSource | HubSplit | ObjectSource]] = {}
        for name, dataset in self.config.datasets.items():
            for split, sources in dataset.sources.items():
                for source in (source for source in sources if isinstance(source, UrlSource | HubSplit)):
                    found.setdefault(source.sha256, (dataset, source))
                for file in (file for file in self.raw[name][split] if file.version):
                    stored = ObjectSource(uri=file.name, anonymous=file.is_public, version=file.version)
                    found.setdefault(file.sha256, (dataset, stored))
        return found

    @cached_property
    def pieces(self) -> dict[tuple[str, str], list[Piece]]:
        """The pieces of each dataset and split, which are the units in which raw files are converted."""
        return {
            (name, split): list_pieces(self.raw[name][split], {_name_source(dataset, source) for source in sources})
            for name, dataset in self.config.datasets.items()
            for split, sources in dataset.sources.items()
        }

    @cached_property
    def dealt_pieces(self) -> dict[tuple[str, str], list[list[Piece]]]:
        """Holds the results of `deal_split`, which each of a split's many jobs asks for."""
        return {}

    def plan_fingerprint(self, run: str) -> str:
        """Returns a digest of the training settings, training data and local models of a run and those it starts from.

        A change reruns `plan`. The fingerprint is not the run's identity: it is known before any job has run.
        """
        facts: list[Any] = []
        for settings in map(self.config.runs.__getitem__, self.config.run_lineage(run)):
            facts += [settings.training_key(), self.model_folders.get(settings.model.name)]
            for name in settings.datasets_trained_on:
                dataset = self.config.datasets[name]
                facts.append(dataset.for_split(TRAIN_SPLIT).for_conversion().model_dump(mode="json"))
                # With `leaks: drop`, the held-out splits decide which training records are dropped.
                splits = self.raw[name].values() if dataset.leaks == "drop" else [self.raw[name][TRAIN_SPLIT]]
                facts.append([dataset.duplicates, *([file.sha256 for file in files] for files in splits)])
                facts += [dataset.similarity] if dataset.checks.drops_records else []
        return digest_value(facts)

    def has_current_plan(self, run: str) -> bool:
        """Returns whether the run has a plan that was made from the present settings and files."""
        plan = self.layout.run(run).plan
        return plan.exists() and PlanMetadata.read(plan).fingerprint == self.plan_fingerprint(run)

    def save(self) -> Path:
        """Writes the snapshot under `STATE_DIR`, named by its digest, and returns the path."""
        path = STATE_DIR / "snapshots" / f"{digest_value(self.model_dump_json())[:16]}.json"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with private_umask():  # the snapshot holds whole URLs, with any credentials
                self.write(path)
        return path

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads a saved snapshot, after importing the plugins that its config names."""
        import_plugins(json.loads(path.read_bytes())["config"]["plugins"])
        return cls.read(path)


def _name_source(dataset: DatasetSettings, source: Source) -> str:
    """Returns the `RawInput.name` that a source has if it is one file."""
    if isinstance(source, str):
        return str(dataset.resolve_path(source))
    return source.uri if isinstance(source, ObjectSource) else source.public_url


def _list_model_inputs(folder: Path) -> list[Path]:
    """Lists the files that `fetch` may read from a model's or tokenizer's folder."""
    paths = list_model_files(folder, CONFIG_FILES + TOKENIZER_FILES)
    with suppress(ShardlineError):  # `fetch` and `check` report a bad index, if the run needs the weights
        paths += filter(Path.is_file, (folder / name for name in list_weight_names(folder)))
    return sorted(paths)


def _resolve_raw_inputs(
    dataset: DatasetSettings, sources: list[Source], keys: KeyPath, digests: DigestCache, problems: list[ConfigProblem]
) -> list[RawInput]:
    """Returns a split's downloads and its hashed local files. A missing file is added to `problems`, at `keys`."""
    inputs, named, matched = list[RawInput](), set[Path](), set[Path]()
    for source in sources:
        if isinstance(source, UrlSource | HubSplit):
            is_hub = isinstance(source, HubSplit)
            inputs.append(RawInput(name=source.public_url, sha256=source.sha256, is_download=True, is_from_hub=is_hub))
            continue
        try:
            if isinstance(source, ObjectSource):
                inputs += _list_stored_inputs(source, skip={file.name for file in inputs})
                continue
            files = dict.fromkeys(file for name in expand_pattern(source) for file in _list_source_files(dataset, name))
            # A file that a pattern matches is read once. Only one that the user names twice is read twice.
            repeated = named | matched if is_pattern(source) else matched
            new = [file for file in files if file.absolute() not in repeated]
            (matched if is_pattern(source) else named).update(file.absolute() for file in new)
            inputs += digests.describe(new, dataset)
        except ShardlineError as error:
            problems.append(ConfigProblem("assets", keys, str(error)))
    return inputs


def _list_stored_inputs(source: ObjectSource, skip: set[str]) -> list[RawInput]:
    stored = partial(RawInput, is_download=True, is_public=source.anonymous)
    return [
        stored(name=uri, sha256=digest_object_name(uri, version), size=size, version=version)
        for uri, version, size in list_objects(source, STATE_DIR / "listings")
        if uri not in skip
    ]


def _list_source_files(dataset: DatasetSettings, source: str) -> list[Path]:
    if not (path := dataset.resolve_path(source)).exists():
        raise ShardlineError(_missing_path_message(source, "file or folder"))
    if not (files := [path] if dataset.unpacks(path, source) else dataset.list_files(path)):
        raise ShardlineError(f"{source} holds no {dataset.format} files. Put them there, or name another place.")
    return files


def _missing_path_message(name: str, kind: str) -> str:
    path = Path(name)
    neighbours = [child.name for child in list_dir(path.parent)] if path.parent.is_dir() else []
    hint = did_you_mean(path.name, neighbours) if neighbours else ""
    return f"there is no {kind} {name}. {hint if 'mean' in hint else f'Give its path from {Path.cwd()}.'}"
