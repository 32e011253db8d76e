"""Finds what `shardline gc --containing` deletes: all that holds a text, and every model that was trained on it.

A training is one folder of checkpoints in the store, named by its identity: the digest of its settings and data.
"""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from workflow_lib.audit.text_search import TextSearch
from workflow_lib.controller import recovery
from workflow_lib.controller.garbage_collection import GarbageItem, has_running_attempt, measure_garbage
from workflow_lib.core.digests import digest_file
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import list_dir
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.records import format_location
from workflow_lib.models.settings import PROVENANCE_FILE, WeightsMetadata
from workflow_lib.models.tokenizer import load_fast_tokenizer
from workflow_lib.shards.cache import CacheManifest
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.shards.manifest import MANIFEST_FILE, PIECES_FOLDER, Manifest, RawFile
from workflow_lib.shards.tars import read_split
from workflow_lib.sources.settings import digest_object_name
from workflow_lib.tagging.word_rule import WORD_RULE_FILE
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.spec import PartialRunSpec
from workflow_lib.training.store import RunStore

HOLDS, UNSEARCHABLE = "holds the text", "is unfinished or out of date, and so cannot be searched"
_BINARY_SUFFIXES = (".tar", ".npy", ".bin", ".idx", ".safetensors")
_DOWNLOAD_NAME = re.compile(r"[0-9a-f]{64}(\.files)?")
_NEEDED_BY_CHECKPOINTS = ("base", "parent", "plan", "planned-by", WORD_RULE_FILE)
_Found = Iterator[tuple[Path, str]]
"""Paths, each with the reason to delete it."""

log = logging.getLogger(__name__)


def check_nothing_runs(layout: ResultsLayout) -> None:
    """Raises if a workflow or a training is running, since it could write the text again."""
    if recovery.read_controller_records() or any(map(has_running_attempt, map(RunStore, layout.list_store_dirs()))):
        raise ShardlineError("A workflow or a training is running. Let it end, or stop it, and then delete.")


def find_text_holders(layout: ResultsLayout, text: str) -> list[GarbageItem]:
    """Lists all of Shardline's files that hold the text or were trained on it, without deleting them."""
    finder = _HolderFinder(layout, TextSearch(text))
    # Later steps use what the earlier ones found.
    steps = (finder.shards, finder.token_caches, finder.trainings, finder.runs, finder.base_models, finder.other_files)
    found = [item for step in steps for item in step()]
    # The trainings' tokens show what else to delete. They go last, so that an interrupted deletion can be repeated.
    found.sort(key=lambda item: item[0] in finder.evidence)
    inputs = {path for name in finder.raw_names for path in [Path(name).resolve(), *Path(name).resolve().parents]}
    for path in (path for path, _ in found if path.resolve() in inputs):
        log.warning("Left alone, as a dataset's raw data: %s.", path)
    return measure_garbage([(path, reason) for path, reason in found if path.resolve() not in inputs])


class _HolderFinder:
    def __init__(self, layout: ResultsLayout, search: TextSearch) -> None:
        self._layout, self._search = layout, search
        self._clean_shards, self._holding_shards = set[str](), set[str]()
        self._first_steps: dict[str, int] = {}
        """For each training that has seen the text, by identity, the first step whose weights have."""
        self.evidence, self.raw_names = set[Path](), set[str]()
        self._raw_files = list[RawFile]()

    def shards(self) -> _Found:
        """Yields the splits and the validation reports that hold the text, and warns of the raw lines behind them."""
        layout = self._layout
        for dataset in filter(Path.is_dir, list_dir(layout.root / "datasets")):
            if not (splits := [path for path in list_dir(dataset) if _is_split_folder(path)]):
                continue
            for folder in splits:
                try:
                    manifest = Manifest.read(folder / MANIFEST_FILE)
                    records = list(filter(self._search.is_in_record, read_split(folder)))
                except (ShardlineError, OSError):
                    yield folder, UNSEARCHABLE
                    continue
                (self._holding_shards if records else self._clean_shards).update(s.sha256 for s in manifest.shards)
                self.raw_names.update((file.archive or file).name for file in manifest.sources)
                self._raw_files += (manifest.sources[record.file_index] for record in records)
                if records:
                    first = format_location(manifest.sources[records[0].file_index].name, records[0].line)
                    more = f" and {len(records) - 1:,} more" if len(records) > 1 else ""
                    log.warning("%s%s had the text when last converted. Correct that, and rerun.", first, more)
                if records or any(self._search_files([folder])):
                    yield folder, HOLDS
            yield from self._search_files(
                [
                    layout.validation_report(dataset.name),
                    layout.sensitive_findings(dataset.name),
                    layout.validation_marker(dataset.name),
                ]
            )

    def token_caches(self) -> _Found:
        """Yields the token caches that were not made from shards which are known to be without the text."""
        datasets = list_dir(self._layout.root / "tokens")
        encodings = (path for dataset in filter(Path.is_dir, datasets) for path in list_dir(dataset))
        for folder in (
            path for encoding in filter(Path.is_dir, encodings) for path in list_dir(encoding) if path.is_dir()
        ):
            shards = None
            for path in list_dir(folder, lambda name: name in ("0.encoded.json", "all.encoded.json")):
                with suppress(ShardlineError):  # the manifest of one part among several
                    shards = {shard.sha256 for shard in CacheManifest.read(path).shards}
            is_ours = (folder / PIECES_FOLDER).is_dir() or bool(shards)
            if is_ours and not (shards and shards <= self._clean_shards):
                yield folder, HOLDS if shards and shards & self._holding_shards else UNSEARCHABLE

    def trainings(self) -> _Found:
        """Yields the trainings on the text and their descendants, and what other trainings hold of it."""
        stores = [store for store in map(RunStore, self._layout.list_store_dirs()) if store.spec_path.exists()]
        specs = {store: PartialRunSpec.read(store.spec_path) for store in stores}
        holders = {store: samples for store in stores if (samples := self._search_caches(store, store.train_readers))}
        for store, samples in holders.items():
            self._first_steps[store.identity] = _find_first_step(store, samples)
        origins = {store.identity: list(_iter_origins(spec)) for store, spec in specs.items()}
        while new := [
            name for name in origins if self._first_steps.get(name) != 0 and self._any_has_seen(origins[name])
        ]:
            self._first_steps |= dict.fromkeys(new, 0)
        for store, spec in specs.items():
            if (first_step := self._first_steps.get(store.identity)) is not None:
                yield from self._list_training(store, spec.run, first_step, store in holders)
                continue
            current = (
                {reader.folder: reader for reader in store.validation_readers(store.monitor)} if store.monitor else {}
            )
            for folder in list_dir(store.root / "validation"):
                if folder not in current or self._search_caches(store, [current[folder]]):
                    yield folder, HOLDS if folder in current else UNSEARCHABLE
            logs = (path for folder in (store.attempts_dir, store.trials_dir) for path in _walk(folder))
            yield from self._search_files([*(path for path in logs if path.suffix == ".log"), store.private.root])

    def _list_training(self, store: RunStore, run: str, first_step: int, holds_text: bool) -> _Found:
        """Yields a training's folder, or if it has checkpoints from before the text, all but those and their base."""
        reason = f"a training of {run} {'whose data holds the text' if holds_text else 'from a model that has seen it'}"
        self.evidence |= {store.root, store.root / "data"} if holds_text else set()
        if not (clean := [store.root / f"step-{step}" for step in store.checkpoint_steps() if step < first_step]):
            yield store.root, reason
            return
        log.info("Left alone, as from before the text: %s.", ", ".join(map(str, clean)))
        kept = {*clean, store.spec_path, store.step_log_path, *(store.root / name for name in _NEEDED_BY_CHECKPOINTS)}
        yield from ((path, f"of {reason}") for path in list_dir(store.root) if path not in kept)

    def _any_has_seen(self, models: Iterable[tuple[str, int]]) -> bool:
        """Returns whether any of the models, each given by its identity and step, comes after the text."""
        return any(step >= self._first_steps.get(identity, step + 1) for identity, step in models)

    def runs(self) -> _Found:
        """Yields the runs of those trainings, and of other runs all the files that quote data, if one has the text."""
        for run in map(self._layout.run, (path.name for path in list_dir(self._layout.root / "runs"))):
            store, path = RunStore.for_run_if_planned(self._layout, run.root.name), run.model / PROVENANCE_FILE
            lineage = [(each.identity, each.step) for each in Provenance.read(path).lineage()] if path.exists() else []
            if self._any_has_seen(lineage) or (store and store.identity in self._first_steps):
                yield run.root, "the results of such a training"
                continue
            # An excerpt may have only a part of the text.
            quoting = [run.predictions_dir, run.analysis, run.label_issues, run.report, run.lengths]
            if any(self._search_files(quoting)):
                yield from ((path, "holds the text, or quotes its split") for path in quoting if path.exists())
            yield from self._search_answers(run.applied_dir)

    def _search_answers(self, folder: Path) -> _Found:
        """Yields the Parquet files of `data.apply_to` that hold the text, or that cannot be read."""
        from pyarrow import ArrowException, parquet

        for file in (file for file in _walk(folder) if ".parquet" in file.name):
            try:
                if self._search.is_in_value(parquet.read_table(file).to_pylist()):
                    yield file, HOLDS
            except (ArrowException, OSError):
                yield file, UNSEARCHABLE

    def base_models(self) -> _Found:
        """Yields the fetched copies of those trainings' models."""
        for folder in list_dir(self._layout.root / "models"):
            path = self._layout.weights_metadata(folder.name)
            origin = WeightsMetadata.read(path).provenance if path.exists() else None
            if origin and self._any_has_seen([(origin["identity"], origin["step"])]):
                yield path.parent, "a copy of such a training's model"

    def other_files(self) -> _Found:
        """Yields the downloads, logs and comparison that hold the text."""
        layout, files = self._layout, [file.archive or file for file in self._raw_files]
        names = {digest_object_name(file.name, file.commit) if file.commit else file.sha256 for file in files}
        digests = {file.sha256 for file in files}
        for path in list_dir(layout.root / "downloads", lambda name: bool(_DOWNLOAD_NAME.fullmatch(name))):
            is_source = path.name.removesuffix(".files") in names or (path.is_file() and digest_file(path) in digests)
            if is_source or any(self._search_files([path])):
                yield path, HOLDS
        yield from self._search_files(
            [*(path for path in _walk(layout.root / "logs") if path.suffix == ".log"), layout.report]
        )

    def _search_caches(self, store: RunStore, readers: Iterable[CacheReader]) -> list[int]:
        """Returns the samples whose tokens hold the text, or whose tar of media does, by their index among all."""
        tokenizer, samples, first = load_fast_tokenizer(store.tokenizer_dir), list[int](), 0
        for reader in (reader for reader in readers if reader.folder.exists()):
            is_clean = bool(shards := {shard.sha256 for shard in reader.cache.shards}) and shards <= self._clean_shards
            for index, sample in self._search.iter_samples(reader, tokenizer, with_unknown=not is_clean):
                samples.append(first + index)
                self._raw_files.append(reader.cache.sources[sample.origin.file])
            for chunk in reader.cache.chunks:
                if chunk.tar and not is_clean and self._search.is_in_file(reader.folder / chunk.tar):
                    samples += range(first, first + chunk.samples)
                first += chunk.samples
        return samples

    def _search_files(self, paths: Iterable[Path]) -> _Found:
        """Yields the files that hold the text, among these files and in these folders."""
        files = (file for path in paths for file in _walk(path) if file.suffix not in _BINARY_SUFFIXES)
        return ((file, HOLDS) for file in files if self._search.is_in_file(file))


def _find_first_step(store: RunStore, samples: list[int]) -> int:
    """Returns the first step that the plan gives any of the samples to, or the step after its last."""
    positions = np.flatnonzero(np.isin(store.plan.order, samples))
    return int(np.searchsorted(store.plan.step_bounds, positions[0] if len(positions) else np.inf, side="right"))


def _iter_origins(spec: PartialRunSpec) -> Iterator[tuple[str, int]]:
    """Yields the identity and step of the checkpoint that a training resumed, and of the model that it started from."""
    if spec.parent:
        yield spec.parent.identity, spec.parent.step
    if origin := spec.weights.provenance:
        yield origin["identity"], origin["step"]


def _is_split_folder(path: Path) -> bool:
    """Returns whether Shardline wrote the folder. `results` may also hold the user's own `datasets`."""
    return path.is_dir() and any(file.name.endswith(".converted.json") for file in _walk(path))


def _walk(path: Path) -> list[Path]:
    """Returns the file itself, or all the files under a folder, hidden ones too."""
    return [path] if path.is_file() else [file for child in list_dir(path) for file in _walk(child)]
