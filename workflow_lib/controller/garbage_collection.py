"""What `shardline gc` may free: all that no current run, live job or kept checkpoint needs."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.config.schema import Config
from workflow_lib.config.snapshot import ConfigSnapshot
from workflow_lib.controller import recovery
from workflow_lib.controller.protected_trainings import find_protected_trainings
from workflow_lib.core.files import iter_visible_files, list_dir, remove_folder
from workflow_lib.core.formatting import format_count
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.models.settings import METADATA_FILE, PROVENANCE_FILE, ModelSource
from workflow_lib.sources.settings import HubSplit, get_download_urls
from workflow_lib.stages.jobs.data import EncodingSpec
from workflow_lib.training.attempts import Attempt
from workflow_lib.training.spec import PartialRunSpec
from workflow_lib.training.store import RunStore

_OWNERSHIP_MARKERS = {
    "runs": ("lengths.json", "plan.json"),
    "datasets": (".converted.json",),
    "tokens": (".encoded.json",),
    "models": (METADATA_FILE, "commit"),
}
"""Files that only Shardline writes."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GarbageItem:
    path: Path
    reason: str
    freed_bytes: int
    """What deleting it, and all listed before it, frees. A file that is linked from what stays frees nothing."""

    def delete(self) -> None:
        if self.path.is_symlink() or not self.path.is_dir():
            self.path.unlink(missing_ok=True)
        else:
            remove_folder(self.path)


class RetainedPaths:
    """Paths that stay, with all below them."""

    def __init__(self, layout: ResultsLayout) -> None:
        self.layout = layout
        self.paths: set[Path] = set()
        self.checkpoints: set[Path] = set()
        """Those that a run goes on from, or that the user keeps. Resolved."""

    def add_config(self, config: Config) -> None:
        layout = self.layout
        for name, dataset in config.datasets.items():
            self.paths |= {layout.shards_dir(name, split) for split in dataset.sources}
            for download in (each for split in dataset.splits.values() for each in split if not isinstance(each, str)):
                self._add_download(download.sha256)
        for name, run in config.runs.items():
            self.paths.add(layout.run(name).root)
            encoding = EncodingSpec.for_run(config, name).slug
            for data in run.data.all_datasets:
                self.paths |= {layout.token_cache_dir(data, encoding, split) for split in config.datasets[data].sources}
            sources: list[ModelSource | None] = [config.weights_source(name), config.tokenizer_source(name)]
            for source in filter(None, [*sources, run.task.vision_source]):
                self.paths |= {
                    layout.model_commit_file(source.slug).parent,
                    layout.model_commit_file(source.revision_slug).parent,
                }
            if store := RunStore.for_run_if_planned(layout, name):
                self.add_store(store)
            for folder in filter(None, [run.training.resume_from, run.model.name, run.model.tokenizer]):
                self.add_checkpoint(Path(folder))

    def add_other_run(self, run: str, store: RunStore) -> None:
        """Keeps a run of another config whole. Its store records which datasets that config gave it."""
        layout = self.layout
        self.add_store(store)
        self.paths |= {layout.run(run).root, *list_dir(layout.root / "models")}  # those hold its pinned commits
        for name in (datasets := PartialRunSpec.read(store.spec_path).config["datasets"]):
            self.paths |= {layout.dataset_dir(name), layout.root / "tokens" / name}
        for sha256 in get_download_urls(datasets):
            self._add_download(sha256)

    def add_inputs(self, snapshot: ConfigSnapshot) -> None:
        """Raw files and models may lie under `results`, such as an old dataset's shards."""
        raw = (file.name for splits in snapshot.raw.values() for files in splits.values() for file in files)
        root = self.layout.root.resolve()
        for path in (Path(name).resolve() for name in [*raw, *snapshot.model_folders]):
            if path.is_relative_to(root):
                self.paths.add(self.layout.root / (path if path.is_dir() else path.parent).relative_to(root))

    def add_checkpoint(self, folder: Path) -> None:
        """A checkpoint or model, which may lie in the store or in a run's folder."""
        if (folder / PROVENANCE_FILE).is_file():
            self.checkpoints.add(folder.resolve())
            self.paths |= {
                run for run in list_dir(self.layout.root / "runs") if run.resolve() == folder.resolve().parent
            }
            self.add_store(
                RunStore(self.layout.store_dir(AuditedCheckpoint.find(str(folder), self.layout).provenance.identity))
            )

    def add_store(self, store: RunStore) -> None:
        """With its lineage: its parents, and the shards and downloads that it was trained on."""
        if store.root in self.paths:
            return
        self.paths.add(store.root)
        if not store.spec_path.exists():
            return
        spec = PartialRunSpec.read(store.spec_path)
        for data in [*spec.data, *(store.monitor.data if store.monitor else ())]:
            self.paths.add(self.layout.shards_dir(data.cache.dataset, data.cache.split))
            for file in data.cache.sources:
                self._add_download(file.sha256)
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
    """With `checkpoints`, it also lists the `step-N` folders of the config's trainings that have their final model."""
    layout, controllers = snapshot.layout, recovery.read_controller_records()
    needs = RetainedPaths(layout)
    for each in [snapshot, *(ConfigSnapshot.load(controller.snapshot) for controller in controllers.values())]:
        needs.add_config(each.config)
        needs.add_inputs(each)
    # Only a plan says which identity a run has, so until then it may be any.
    if unplanned := [run for run in snapshot.config.runs if not snapshot.has_current_plan(run)]:
        log.warning("Every training stays, since %s has no current plan. Run `snakemake prepare` first.", unplanned[0])
    if shared := sum(_is_shared(RunStore(root), layout) for root in layout.list_store_dirs()):
        log.warning("Left alone, as planned from another `results` folder: %s.", format_count(shared, "training"))
    own = set(needs.paths)
    for training in find_protected_trainings(snapshot, drop):
        if training.run:
            needs.add_other_run(training.run, training.store)
        else:
            needs.add_store(training.store)
        if training.store.root not in own:
            log.info("Left alone: %s. To delete it, give --drop %s.", training, training.drop_name)
    # Another config may go on from one of its checkpoints.
    foreign = (RunStore(root) for root in layout.list_store_dirs() if root in needs.paths - own)
    needs.checkpoints |= {
        store.checkpoint_dir(step).resolve() for store in foreign for step in store.checkpoint_steps()
    }
    for name in keep:
        needs.add_checkpoint(AuditedCheckpoint.find(name, layout).folder)
    # A workflow that runs now may be writing something that it has not yet named.
    since = min((path.stat().st_mtime for path in controllers), default=float("inf"))
    for store in map(RunStore, layout.list_store_dirs()):
        if unplanned or _has_running_attempt(store) or _is_shared(store, layout) or store.root.stat().st_mtime >= since:
            needs.add_store(store)
    found = [*_unneeded_results(needs, since), *_unneeded_in_store(needs, include_checkpoints)]
    links = Counter[tuple[int, int]]()
    return [GarbageItem(path, why, _count_freed_bytes(path, links)) for path, why in found]


def _unneeded_results(needs: RetainedPaths, since: float) -> Iterator[tuple[Path, str]]:
    above = {parent for path in needs.paths for parent in path.parents}

    def below(folder: Path) -> Iterator[Path]:
        for path in list_dir(folder):
            if path in above and path not in needs.paths:
                yield from filter(Path.is_dir, below(path))  # the files beside splits are their dataset's
            elif path not in needs.paths and path.lstat().st_mtime < since:
                yield path

    kinds = {
        "runs": "the results of a run that is not in the config",
        "datasets": "shards that nothing uses",
        "tokens": "a token cache that no run uses",
        "models": "a model or tokenizer that no run uses",
        "downloads": "a download that nothing uses",
    }
    for folder, why in kinds.items():
        yield from ((path, why) for path in below(needs.layout.root / folder) if _is_shardline_output(path, folder))


def _is_shardline_output(path: Path, kind: str) -> bool:
    """`results` may be a folder that also holds the user's own `datasets` or `models`."""
    if kind == "downloads":
        return bool(re.match("[0-9a-f]{64}", path.name))
    return path.is_dir() and any(file.name.endswith(_OWNERSHIP_MARKERS[kind]) for file in iter_visible_files(path))


def _unneeded_in_store(needs: RetainedPaths, checkpoints: bool) -> Iterator[tuple[Path, str]]:
    for store in map(RunStore, needs.layout.list_store_dirs()):
        if store.root not in needs.paths:
            run = PartialRunSpec.read(store.spec_path).run if store.spec_path.exists() else "a run"
            yield store.root, f"an earlier {'finished' if store.is_finished else 'unfinished'} training of {run}"
        elif not _has_running_attempt(store) and not _is_shared(store, needs.layout):
            for path in list_dir(store.root, lambda name: ".damaged-" in name):
                yield path, "a damaged checkpoint"
            for step in store.checkpoint_steps() if checkpoints and store.is_finished else ():
                if store.checkpoint_dir(step).resolve() not in needs.checkpoints:
                    yield store.checkpoint_dir(step), "a checkpoint of a finished training"


def _is_shared(store: RunStore, layout: ResultsLayout) -> bool:
    """Whether another project has planned it too, in a store root that they share."""
    return bool(layout.separate_store and set(store.registered_results_dirs()) - {layout.root.resolve()})


def _has_running_attempt(store: RunStore) -> bool:
    return any(
        last.lease_holder()
        for folder in (store.attempts_dir, store.trials_dir)
        for last in Attempt.list_all(folder)[-1:]
    )


def _count_freed_bytes(path: Path, links: Counter[tuple[int, int]]) -> int:
    files = [Path(folder, name) for folder, _, names in os.walk(path) for name in names] if path.is_dir() else [path]
    total = 0
    for file in files:
        with suppress(FileNotFoundError):
            status = file.lstat()
            links[inode := (status.st_dev, status.st_ino)] += 1
            total += status.st_size * (links[inode] == status.st_nlink)
    return total
