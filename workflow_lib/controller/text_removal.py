"""Finds what `shardline gc --containing` deletes: all that holds a text, and every model that was trained on it.

A training is one folder of checkpoints in the store, named by its identity: the digest of its settings and data.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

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
from workflow_lib.shards.manifest import MANIFEST_FILE, Manifest, RawFile
from workflow_lib.shards.tars import read_split
from workflow_lib.sources.settings import digest_object_name
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.spec import PartialRunSpec
from workflow_lib.training.store import RunStore

HOLDS, UNSEARCHABLE = "holds the text", "is unfinished or out of date, and so cannot be searched"
_BINARY_SUFFIXES = (".tar", ".npy", ".bin", ".idx", ".safetensors")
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
    return measure_garbage([found for step in steps for found in step()])


class _HolderFinder:
    def __init__(self, layout: ResultsLayout, search: TextSearch) -> None:
        self._layout, self._search = layout, search
        self._clean_shards, self._holding_shards = set[str](), set[str]()
        self._identities = set[str]()
        """The trainings whose data holds the text, and their descendants."""
        self._raw_files = list[RawFile]()

    def shards(self) -> _Found:
        """Yields the splits and the validation reports that hold the text, and warns of the raw lines behind them."""
        for dataset in list_dir(self._layout.root / "datasets"):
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
                self._raw_files += (manifest.sources[record.file_index] for record in records)
                if records:
                    first = format_location(manifest.sources[records[0].file_index].name, records[0].line)
                    more = f" and {len(records) - 1:,} more" if len(records) > 1 else ""
                    log.warning("%s%s had the text when last converted. Correct that, and rerun.", first, more)
                if records or any(self._search_files([folder])):
                    yield folder, HOLDS
            yield from self._search_files(filter(Path.is_file, list_dir(dataset)))

    def token_caches(self) -> _Found:
        """Yields the token caches that were not made from shards which are known to be without the text."""
        datasets = list_dir(self._layout.root / "tokens")
        encodings = (path for dataset in filter(Path.is_dir, datasets) for path in list_dir(dataset))
        for folder in (path for encoding in filter(Path.is_dir, encodings) for path in list_dir(encoding)):
            shards = None
            for path in list_dir(folder, lambda name: name in ("0.encoded.json", "all.encoded.json")):
                with suppress(ShardlineError):  # the manifest of one part among several
                    shards = {shard.sha256 for shard in CacheManifest.read(path).shards}
            if not shards or not shards <= self._clean_shards:
                yield folder, HOLDS if shards and shards & self._holding_shards else UNSEARCHABLE

    def trainings(self) -> _Found:
        """Yields the trainings on the text and their descendants, and what other trainings hold of it."""
        stores = [store for store in map(RunStore, self._layout.list_store_dirs()) if store.spec_path.exists()]
        specs = {store: PartialRunSpec.read(store.spec_path) for store in stores}
        holders = [store for store in stores if self._search_caches(store, store.train_readers)]
        self._identities = {store.identity for store in holders}
        parents = {
            store.identity: {spec.weights.identity, spec.parent and spec.parent.identity}
            for store, spec in specs.items()
        }
        while new := {name for name in parents.keys() - self._identities if parents[name] & self._identities}:
            self._identities |= new
        for store, spec in specs.items():
            if store.identity in self._identities:
                how = "whose data holds the text" if store in holders else "that starts from a model trained on it"
                yield store.root, f"a training of {spec.run} {how}"
                continue
            current = (
                {reader.folder: reader for reader in store.validation_readers(store.monitor)} if store.monitor else {}
            )
            for folder in list_dir(store.root / "validation"):
                if folder not in current or self._search_caches(store, [current[folder]]):
                    yield folder, HOLDS if folder in current else UNSEARCHABLE
            logs = (path for folder in (store.attempts_dir, store.trials_dir) for path in _walk(folder))
            yield from self._search_files([*(path for path in logs if path.suffix == ".log"), store.private.root])

    def runs(self) -> _Found:
        """Yields the runs of those trainings, and of other runs all the files that quote data, if one has the text."""
        for run in map(self._layout.run, (path.name for path in list_dir(self._layout.root / "runs"))):
            store, path = RunStore.for_run_if_planned(self._layout, run.root.name), run.model / PROVENANCE_FILE
            lineage = {each.identity for each in Provenance.read(path).lineage()} if path.exists() else set()
            if (lineage | {store and store.identity}) & self._identities:
                yield run.root, "the results of such a training"
                continue
            # An excerpt may have only a part of the text.
            quoting = [run.predictions_dir, run.analysis, run.label_issues, run.report, run.lengths]
            if any(self._search_files(quoting)):
                yield from ((path, "holds the text, or quotes its split") for path in quoting if path.exists())

    def base_models(self) -> _Found:
        """Yields the fetched copies of those trainings' models."""
        for folder in list_dir(self._layout.root / "models"):
            path = self._layout.weights_metadata(folder.name)
            if path.exists() and WeightsMetadata.read(path).identity in self._identities:
                yield path.parent, "a copy of such a training's model"

    def other_files(self) -> _Found:
        """Yields the downloads, logs, baselines' scores and comparisons that hold the text."""
        layout, files = self._layout, [file.archive or file for file in self._raw_files]
        names = {digest_object_name(file.name, file.commit) if file.commit else file.sha256 for file in files}
        digests = {file.sha256 for file in files}
        for path in list_dir(layout.root / "downloads", lambda name: not name.endswith(".commit")):
            is_source = path.name.removesuffix(".files") in names or (path.is_file() and digest_file(path) in digests)
            if is_source or any(self._search_files([path])):
                yield path, HOLDS
        yield from self._search_files([layout.root / "logs", layout.root / "baselines", layout.report])

    def _search_caches(self, store: RunStore, readers: Iterable[CacheReader]) -> bool:
        """Returns whether the store's tokens, or the tars of media beside them, hold the text."""
        tokenizer, has_text = load_fast_tokenizer(store.tokenizer_dir), False
        for reader in (reader for reader in readers if reader.folder.exists()):
            files = {sample.origin.file for _, sample in self._search.iter_samples(reader, tokenizer)}
            self._raw_files += (reader.cache.sources[file] for file in files)
            tars = (reader.folder / chunk.tar for chunk in reader.cache.chunks if chunk.tar)
            has_text = has_text or bool(files) or any(map(self._search.is_in_file, tars))
        return has_text

    def _search_files(self, paths: Iterable[Path]) -> _Found:
        """Yields the files that hold the text, among these files and in these folders."""
        files = (file for path in paths for file in _walk(path) if file.suffix not in _BINARY_SUFFIXES)
        return ((file, HOLDS) for file in files if self._search.is_in_file(file))


def _is_split_folder(path: Path) -> bool:
    """`results` may also hold the user's own `datasets`."""
    return (path / "parts").is_dir() or (path / MANIFEST_FILE).is_file()


def _walk(path: Path) -> list[Path]:
    """Returns the file itself, or all the files under a folder, hidden ones too."""
    return [path] if path.is_file() else [file for child in list_dir(path) for file in _walk(child)]
