"""What `shardline gc` may free: all that no current run, live job or kept checkpoint needs."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from workflow_lib.audit.subject import Subject
from workflow_lib.config.schema import Config
from workflow_lib.config.snapshot import Snapshot
from workflow_lib.controller import recovery
from workflow_lib.controller.other_trainings import other_trainings
from workflow_lib.core.files import children, remove_folder, walk
from workflow_lib.core.layout import Layout
from workflow_lib.core.units import plural
from workflow_lib.models.settings import PROVENANCE, RECEIPT, ModelSource
from workflow_lib.sources.settings import HubSplit, urls_in
from workflow_lib.stages.jobs.data import Encoding
from workflow_lib.training.attempts import Attempt
from workflow_lib.training.spec import RunOutline
from workflow_lib.training.store import Store

_MARKS = {
    "runs": ("lengths.json", "plan.json"),
    "datasets": (".converted.json",),
    "tokens": (".encoded.json",),
    "models": (RECEIPT, "commit"),
}
"""Files that only Shardline writes."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Garbage:
    path: Path
    why: str
    bytes: int
    """What deleting it, and all listed before it, frees. A file that is linked from what stays frees nothing."""

    def delete(self) -> None:
        if self.path.is_symlink() or not self.path.is_dir():
            self.path.unlink(missing_ok=True)
        else:
            remove_folder(self.path)


class Needs:
    """Paths that stay, with all below them."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.paths: set[Path] = set()
        self.checkpoints: set[Path] = set()
        """Those that a run goes on from, or that the user keeps. Resolved."""

    def add_config(self, config: Config) -> None:
        layout = self.layout
        for name, dataset in config.datasets.items():
            self.paths |= {layout.shards(name, split) for split in dataset.sources}
            for download in (each for split in dataset.splits.values() for each in split if not isinstance(each, str)):
                self._add_download(download.sha256)
        for name, run in config.runs.items():
            self.paths.add(layout.run(name).root)
            encoding = Encoding.of(config, name).slug
            for data in run.data.all_datasets:
                self.paths |= {layout.tokens(data, encoding, split) for split in config.datasets[data].sources}
            sources: list[ModelSource | None] = [config.weights_source(name), config.tokenizer_source(name)]
            for source in filter(None, [*sources, run.task.vision_source]):
                self.paths |= {layout.pin(source.slug).parent, layout.pin(source.origin).parent}
            if store := Store.planned(layout, name):
                self.add_store(store)
            for folder in filter(None, [run.training.resume_from, run.model.name, run.model.tokenizer]):
                self.add_folder(Path(folder))

    def add_other_run(self, run: str, store: Store) -> None:
        """Keeps a run of another config whole. Its store records which datasets that config gave it."""
        layout = self.layout
        self.add_store(store)
        self.paths |= {layout.run(run).root, *children(layout.root / "models")}  # those hold its pinned commits
        for name in (datasets := RunOutline.read(store.record).config["datasets"]):
            self.paths |= {layout.dataset(name), layout.root / "tokens" / name}
        for sha256 in urls_in(datasets):
            self._add_download(sha256)

    def add_inputs(self, snapshot: Snapshot) -> None:
        """Raw files and models may lie under `results`, such as an old dataset's shards."""
        raw = (file.name for splits in snapshot.raw.values() for files in splits.values() for file in files)
        root = self.layout.root.resolve()
        for path in (Path(name).resolve() for name in [*raw, *snapshot.model_folders]):
            if path.is_relative_to(root):
                self.paths.add(self.layout.root / (path if path.is_dir() else path.parent).relative_to(root))

    def add_folder(self, folder: Path) -> None:
        """A checkpoint or model, which may lie in the store or in a run's folder."""
        if (folder / PROVENANCE).is_file():
            self.checkpoints.add(folder.resolve())
            self.paths |= {
                run for run in children(self.layout.root / "runs") if run.resolve() == folder.resolve().parent
            }
            self.add_store(Store(self.layout.store(Subject.find(str(folder), self.layout).made.identity)))

    def add_store(self, store: Store) -> None:
        """With its lineage: its parents, and the shards and downloads that it was trained on."""
        if store.root in self.paths:
            return
        self.paths.add(store.root)
        if not store.record.exists():
            return
        spec = RunOutline.read(store.record)
        for data in [*spec.data, *(store.monitor.data if store.monitor else ())]:
            self.paths.add(self.layout.shards(data.cache.dataset, data.cache.split))
            for file in data.cache.sources:
                self._add_download(file.sha256)
        splits = (split for dataset in spec.config["datasets"].values() for split in dataset["splits"].values())
        for source in (source for split in splits for source in split if isinstance(source, dict) and "hub" in source):
            self._add_download(HubSplit(**source).sha256)
        if spec.parent:
            self.checkpoints.add((self.layout.store(spec.parent.identity) / f"step-{spec.parent.step}").resolve())
        for parent in filter(None, [spec.parent.identity if spec.parent else None, spec.weights.identity]):
            self.add_store(Store(self.layout.store(parent)))

    def _add_download(self, sha256: str) -> None:
        layout = self.layout
        self.paths |= {layout.download(sha256), layout.downloaded_folder(sha256), layout.download_pin(sha256)}


def find_garbage(
    snapshot: Snapshot, keep: Sequence[str] = (), drop: Sequence[str] = (), checkpoints: bool = False
) -> list[Garbage]:
    """With `checkpoints`, it also lists the `step-N` folders of the config's trainings that have their final model."""
    layout, controllers = snapshot.layout, recovery.controllers()
    needs = Needs(layout)
    for each in [snapshot, *(Snapshot.thaw(controller.snapshot) for controller in controllers.values())]:
        needs.add_config(each.config)
        needs.add_inputs(each)
    # Only a plan says which identity a run has, so until then it may be any.
    if unplanned := [run for run in snapshot.config.runs if not snapshot.is_planned(run)]:
        log.warning("Every training stays, since %s has no current plan. Run `snakemake prepare` first.", unplanned[0])
    if shared := sum(_is_shared(Store(root), layout) for root in layout.stores()):
        log.warning("Left alone, as planned from another `results` folder: %s.", plural(shared, "training"))
    own = set(needs.paths)
    for training in other_trainings(snapshot, drop):
        if training.run:
            needs.add_other_run(training.run, training.store)
        else:
            needs.add_store(training.store)
        if training.store.root not in own:
            log.info("Left alone: %s. To delete it, give --drop %s.", training, training.name)
    # Another config may go on from one of its checkpoints.
    foreign = (Store(root) for root in layout.stores() if root in needs.paths - own)
    needs.checkpoints |= {store.checkpoint(step).resolve() for store in foreign for step in store.checkpoint_steps()}
    for name in keep:
        needs.add_folder(Subject.find(name, layout).folder)
    # A workflow that runs now may be writing something that it has not yet named.
    since = min((path.stat().st_mtime for path in controllers), default=float("inf"))
    for store in map(Store, layout.stores()):
        if unplanned or _is_live(store) or _is_shared(store, layout) or store.root.stat().st_mtime >= since:
            needs.add_store(store)
    found = [*_unneeded_results(needs, since), *_unneeded_in_store(needs, checkpoints)]
    links = Counter[tuple[int, int]]()
    return [Garbage(path, why, _freed(path, links)) for path, why in found]


def _unneeded_results(needs: Needs, since: float) -> Iterator[tuple[Path, str]]:
    above = {parent for path in needs.paths for parent in path.parents}

    def below(folder: Path) -> Iterator[Path]:
        for path in children(folder):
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
        yield from ((path, why) for path in below(needs.layout.root / folder) if _is_ours(path, folder))


def _is_ours(path: Path, kind: str) -> bool:
    """`results` may be a folder that also holds the user's own `datasets` or `models`."""
    if kind == "downloads":
        return bool(re.match("[0-9a-f]{64}", path.name))
    return path.is_dir() and any(file.name.endswith(_MARKS[kind]) for file in walk(path))


def _unneeded_in_store(needs: Needs, checkpoints: bool) -> Iterator[tuple[Path, str]]:
    for store in map(Store, needs.layout.stores()):
        if store.root not in needs.paths:
            run = RunOutline.read(store.record).run if store.record.exists() else "a run"
            yield store.root, f"an earlier {'finished' if store.finished else 'unfinished'} training of {run}"
        elif not _is_live(store) and not _is_shared(store, needs.layout):
            for path in children(store.root, lambda name: ".damaged-" in name):
                yield path, "a damaged checkpoint"
            for step in store.checkpoint_steps() if checkpoints and store.finished else ():
                if store.checkpoint(step).resolve() not in needs.checkpoints:
                    yield store.checkpoint(step), "a checkpoint of a finished training"


def _is_shared(store: Store, layout: Layout) -> bool:
    """Whether another project has planned it too, in a store root that they share."""
    return bool(layout.separate_store and set(store.planners()) - {layout.root.resolve()})


def _is_live(store: Store) -> bool:
    return any(last.holder() for folder in (store.attempts, store.trials) for last in Attempt.all(folder)[-1:])


def _freed(path: Path, links: Counter[tuple[int, int]]) -> int:
    files = [Path(folder, name) for folder, _, names in os.walk(path) for name in names] if path.is_dir() else [path]
    total = 0
    for file in files:
        with suppress(FileNotFoundError):
            status = file.lstat()
            links[inode := (status.st_dev, status.st_ino)] += 1
            total += status.st_size * (links[inode] == status.st_nlink)
    return total
