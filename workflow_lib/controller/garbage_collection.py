"""Finds what `shardline gc` may delete: everything that no current run, live job or kept checkpoint needs.

A training is one folder of checkpoints in the store, named by its identity: the digest of its settings and data.
A `RunStore` opens one such folder. A run's plan says which training the run uses.
"""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.config.schema import Config
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.controller import recovery
from workflow_lib.controller.protected_trainings import find_protected_trainings
from workflow_lib.core.files import iter_visible_files, list_dir, remove_folder
from workflow_lib.core.formatting import format_count
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.models.settings import METADATA_FILE, PROVENANCE_FILE, ModelSource
from workflow_lib.sources.settings import HubSplit, digest_object_name, get_download_urls
from workflow_lib.stages.jobs.tokens import EncodingSpec
from workflow_lib.training.attempts import Attempt
from workflow_lib.training.spec import PartialRunSpec
from workflow_lib.training.store import RunStore

_RESULT_KINDS: dict[str, tuple[str, tuple[str, ...]]] = {
    "runs": ("the results of a run that is not in the config", ("lengths.json", "plan.json")),
    "datasets": ("shards that nothing uses", (".converted.json",)),
    "tokens": ("a token cache that no run uses", (".encoded.json",)),
    "models": ("a model or tokenizer that no run uses", (METADATA_FILE, "commit")),
    "downloads": ("a download that nothing uses", ()),
}
"""Gives, for each folder of `results`, the reason that `gc` prints and the file names that only Shardline writes."""

log = logging.getLogger(__name__)


class GarbageItem(NamedTuple):
    """Describes a file or folder that can be deleted, and why."""

    path: Path
    reason: str
    freed_bytes: int
    """The bytes freed by deleting this item after all earlier items. A file with another hard link frees none."""

    def delete(self) -> None:
        """Deletes the file or folder. For a symbolic link, only the link is deleted."""
        if self.path.is_symlink() or not self.path.is_dir():
            self.path.unlink(missing_ok=True)
        else:
            remove_folder(self.path)


class RetainedPaths:
    """Collects the paths that `gc` must keep. A kept folder is kept with all of its content.

    A kept training is the exception: its damaged checkpoints can go, and on request those that `checkpoints` lacks.
    """

    def __init__(self, layout: ResultsLayout) -> None:
        self.layout = layout
        self.paths: set[Path] = set()
        """The files and folders to keep, under `results` and in the store."""
        self.checkpoints: set[Path] = set()
        """The resolved paths of the checkpoints that stay even with `gc --checkpoints`.

        They are those that a run starts or resumes from, that the user keeps, or that another config's training has.
        """

    def add_config(self, config: Config) -> None:
        """Keeps the shards, token caches, models and trainings that a config uses."""
        layout = self.layout
        for name, dataset in config.datasets.items():
            self.paths |= {layout.shards_dir(name, split) for split in dataset.sources}
        for name, run in config.runs.items():
            self.paths.add(layout.run(name).root)
            encoding = EncodingSpec.for_run(config, name).slug
            for data in run.data.all_datasets:
                self.paths |= {layout.token_cache_dir(data, encoding, split) for split in config.datasets[data].sources}
            sources: list[ModelSource | None] = [config.weights_source(name), config.tokenizer_source(name)]
            for source in filter(None, [*sources, run.task.vision_source]):
                self.paths |= {layout.model_commit_file(slug).parent for slug in (source.slug, source.revision_slug)}
            if store := RunStore.for_run_if_planned(layout, name):
                self.add_store(store)
            for folder in filter(None, [run.training.resume_from, run.model.name, run.model.tokenizer]):
                self.add_checkpoint(Path(folder))

    def add_other_run(self, run: str, store: RunStore) -> None:
        """Keeps everything of a run in another config. The run's store records which datasets it uses."""
        layout = self.layout
        self.add_store(store)
        self.paths |= {layout.run(run).root, *list_dir(layout.root / "models")}  # models hold pinned commits
        datasets = PartialRunSpec.read(store.spec_path).config["datasets"]
        for name in datasets:
            self.paths |= {layout.dataset_dir(name), layout.root / "tokens" / name}
        for sha256 in get_download_urls(datasets):
            self._add_download(sha256)

    def add_inputs(self, snapshot: ConfigSnapshot) -> None:
        """Keeps a config's downloads, and its raw files and models that lie under `results`, as old shards may."""
        for sha256 in snapshot.downloads:
            self._add_download(sha256)
        raw = (file.name for splits in snapshot.raw.values() for files in splits.values() for file in files)
        root = self.layout.root.resolve()
        for path in (Path(name).resolve() for name in [*raw, *snapshot.model_folders]):
            if path.is_relative_to(root):
                self.paths.add(self.layout.root / (path if path.is_dir() else path.parent).relative_to(root))

    def add_checkpoint(self, folder: Path) -> None:
        """Keeps a checkpoint or model, in the store or in a run's folder, with its training. Ignores other folders."""
        if (folder / PROVENANCE_FILE).is_file():
            layout, resolved = self.layout, folder.resolve()
            self.checkpoints.add(resolved)
            self.paths |= {run for run in list_dir(layout.root / "runs") if run.resolve() == resolved.parent}
            self.add_store(RunStore(layout.store_dir(AuditedCheckpoint.find(str(folder), layout).provenance.identity)))

    def add_store(self, store: RunStore) -> None:
        """Keeps a training, the trainings that it started from, and the shards and downloads that they used."""
        if store.root in self.paths:
            return
        self.paths.add(store.root)
        if not store.spec_path.exists():
            return
        spec = PartialRunSpec.read(store.spec_path)
        for data in [*spec.data, *(store.monitor.data if store.monitor else ())]:
            self.paths.add(self.layout.shards_dir(data.cache.dataset, data.cache.split))
            for file in (file.archive or file for file in data.cache.sources):
                self._add_download(digest_object_name(file.name, file.commit) if file.commit else file.sha256)
        splits = (split for dataset in spec.config["datasets"].values() for split in dataset["splits"].values())
        for source in (source for split in splits for source in split if isinstance(source, dict) and "hub" in source):
            self._add_download(HubSplit(**source).sha256)
        if spec.parent:
            self.checkpoints.add((self.layout.store_dir(spec.parent.identity) / f"step-{spec.parent.step}").resolve())
        for parent in filter(None, [spec.parent.identity if spec.parent else None, spec.weights.identity]):
            self.add_store(RunStore(self.layout.store_dir(parent)))

    def _add_download(self, sha256: str) -> None:
        layout = self.layout
        self.paths |= {layout.download_path(sha256), layout.download_dir(sha256), layout.download_commit_file(sha256)}


def find_garbage(
    snapshot: ConfigSnapshot, keep: Sequence[str] = (), drop: Sequence[str] = (), include_checkpoints: bool = False
) -> list[GarbageItem]:
    """Lists what nothing needs any more, without deleting it.

    `keep` names further runs, identities or checkpoints to keep. `drop` names trainings of other configs that may go.
    With `include_checkpoints`, the `step-N` folders of this config's finished trainings are listed too.
    """
    layout, controllers = snapshot.layout, recovery.read_controller_records()
    retained = RetainedPaths(layout)
    for active in [snapshot, *(ConfigSnapshot.load(controller.snapshot) for controller in controllers.values())]:
        retained.add_config(active.config)
        retained.add_inputs(active)
    # Only a plan says which identity a run has, so an unplanned run may need any training.
    if unplanned := [run for run in snapshot.config.runs if not snapshot.has_current_plan(run)]:
        log.warning("Every training stays, since %s has no current plan. Run `snakemake prepare` first.", unplanned[0])
    if shared := sum(_is_shared(RunStore(root), layout) for root in layout.list_store_dirs()):
        log.warning("Left alone, as planned from another `results` folder: %s.", format_count(shared, "training"))
    config_paths = set(retained.paths)
    for training in find_protected_trainings(snapshot, drop):
        if training.run:
            retained.add_other_run(training.run, training.store)
        else:
            retained.add_store(training.store)
        if training.store.root not in config_paths:
            log.info("Left alone: %s. To delete it, give --drop %s.", training, training.drop_name)
    # Another config may resume from any checkpoint of its trainings.
    for store in (RunStore(root) for root in layout.list_store_dirs() if root in retained.paths - config_paths):
        retained.checkpoints |= {store.checkpoint_dir(step).resolve() for step in store.checkpoint_steps()}
    for name in keep:
        retained.add_checkpoint(AuditedCheckpoint.find(name, layout).folder)
    # A running workflow may be writing something that no plan names yet, so all that is newer than its start stays.
    since = min((path.stat().st_mtime for path in controllers), default=float("inf"))
    for store in map(RunStore, layout.list_store_dirs()):
        if unplanned or has_running_attempt(store) or _is_shared(store, layout) or store.root.stat().st_mtime >= since:
            retained.add_store(store)
    results = [*_unneeded_results(retained, since), *(() if controllers else _unneeded_answers(snapshot.config))]
    return measure_garbage([*results, *_unneeded_in_store(retained, include_checkpoints)])


def measure_garbage(reasons: Sequence[tuple[Path, str]]) -> list[GarbageItem]:
    """Returns an item for each path and its reason, with the bytes that deleting them in this order frees."""
    links = Counter[tuple[int, int]]()
    return [GarbageItem(path, reason, _count_freed_bytes(path, links)) for path, reason in reasons]


def _unneeded_results(retained: RetainedPaths, since: float) -> Iterator[tuple[Path, str]]:
    ancestors = {parent for path in retained.paths for parent in path.parents}

    def walk(folder: Path) -> Iterator[Path]:
        for path in list_dir(folder):
            if path in ancestors and path not in retained.paths:
                yield from filter(Path.is_dir, walk(path))  # files beside the splits belong to the dataset
            elif path not in retained.paths and path.lstat().st_mtime < since:
                yield path

    for kind, (reason, _) in _RESULT_KINDS.items():
        yield from ((path, reason) for path in walk(retained.layout.root / kind) if _is_shardline_output(path, kind))


def _unneeded_answers(config: Config) -> Iterator[tuple[Path, str]]:
    for name, settings in config.runs.items():
        run = config.layout.run(name)
        for parts in list_dir(run.applied_parts_dir):
            if (dataset := parts.name) not in settings.data.applied_datasets:
                paths = filter(Path.exists, [run.applied(dataset), run.applied_manifest(dataset), parts])
                yield from ((path, "the answers to a dataset that has left `apply_to`") for path in paths)


def _is_shardline_output(path: Path, kind: str) -> bool:
    """Returns whether Shardline wrote `path`. `results` may also hold the user's own `datasets` or `models`."""
    if kind == "downloads":
        return bool(re.match("[0-9a-f]{64}", path.name))
    _, markers = _RESULT_KINDS[kind]
    return path.is_dir() and any(file.name.endswith(markers) for file in iter_visible_files(path))


def _unneeded_in_store(retained: RetainedPaths, include_checkpoints: bool) -> Iterator[tuple[Path, str]]:
    for store in map(RunStore, retained.layout.list_store_dirs()):
        if store.root not in retained.paths:
            run = PartialRunSpec.read(store.spec_path).run if store.spec_path.exists() else "a run"
            yield store.root, f"an earlier {'finished' if store.is_finished else 'unfinished'} training of {run}"
        elif not has_running_attempt(store) and not _is_shared(store, retained.layout):
            for path in list_dir(store.root, lambda name: ".damaged-" in name):
                yield path, "a damaged checkpoint"
            for step in store.checkpoint_steps() if include_checkpoints and store.is_finished else ():
                if store.checkpoint_dir(step).resolve() not in retained.checkpoints:
                    yield store.checkpoint_dir(step), "a checkpoint of a finished training"


def _is_shared(store: RunStore, layout: ResultsLayout) -> bool:
    """Returns whether another results folder that shares the store has planned this training too."""
    return bool(layout.separate_store and set(store.registered_results_dirs()) - {layout.root.resolve()})


def has_running_attempt(store: RunStore) -> bool:
    """Returns whether a job is training, or running a trial, in this store."""
    folders = (store.attempts_dir, store.trials_dir)
    return any(last.lease_holder() for folder in folders for last in Attempt.list_all(folder)[-1:])


def _count_freed_bytes(path: Path, links: Counter[tuple[int, int]]) -> int:
    """Sums the sizes of the files whose last hard link is under `path`. `links` counts the links seen so far."""
    files = [Path(folder, name) for folder, _, names in os.walk(path) for name in names] if path.is_dir() else [path]
    total = 0
    for file in files:
        with suppress(FileNotFoundError):
            status = file.lstat()
            links[status.st_dev, status.st_ino] += 1
            total += status.st_size if links[status.st_dev, status.st_ino] == status.st_nlink else 0
    return total
