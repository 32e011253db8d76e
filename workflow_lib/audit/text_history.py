"""Answers `audit --text`: which training records hold a text, and at which steps the model was fed them.

A record is one entry of a raw file. A sample is what the model trains on, and is made from one or more records. A
checkpoint's lineage is the chain of trainings that led to it.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.audit.sample_history import SampleHistory
from workflow_lib.audit.text_search import TextSearch
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import format_location
from workflow_lib.core.settings import FrozenModel
from workflow_lib.models.tokenizer import load_fast_tokenizer
from workflow_lib.shards.cache import INPUT_IDS, ORIGIN_FIELD, SampleOrigin
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.shards.tars import read_shard

_Place = tuple[int, int]
"""The index of a raw file among its split's, and the line on which a record starts."""


class TextMatch(FrozenModel):
    """Says at which steps one training of a checkpoint's lineage was fed one record that holds the text."""

    source: str
    """The record's file and line, as they were when the training was planned."""
    steps: list[int]
    """The steps up to the checkpoint's. It is empty if the record was dropped, or its turn had not come."""
    is_exact: bool
    """False if only the tokens are left, and they may be those of a neighbour or of an unknown word."""
    run: str
    identity: str


class TextHistory(FrozenModel):
    """Lists a text's matches in a checkpoint's lineage, the oldest training first."""

    seen: bool
    matches: list[TextMatch]
    last_unseen_checkpoint: Path | None
    """The newest checkpoint or model of the lineage that is still stored and had not been fed the text."""


def trace_text(checkpoint: AuditedCheckpoint, text: str) -> TextHistory:
    """Searches the training data of the checkpoint and of its ancestors. Raises if a training's store is gone."""
    search, matches, last_unseen = TextSearch(text), list[TextMatch](), None
    for ancestor in reversed(checkpoint.lineage()):
        found = list(_iter_matches(ancestor, search))
        if not any(match.steps for match in matches):
            first_step = min((step for match in found for step in match.steps), default=None)
            last_unseen = _find_last_before(ancestor, first_step) or last_unseen
        matches += found
    return TextHistory(seen=any(match.steps for match in matches), matches=matches, last_unseen_checkpoint=last_unseen)


def _find_last_before(checkpoint: AuditedCheckpoint, first_step: int | None) -> Path | None:
    """Returns the training's newest stored checkpoint before a step, or with None, up to `checkpoint` itself."""
    store, parent_step = checkpoint.store, checkpoint.provenance.parent_step
    folders = {parent_step: store.root / "parent"} | {
        step: store.root / f"step-{step}" for step in store.checkpoint_steps()
    }
    folders[checkpoint.provenance.step] = checkpoint.folder
    limit = first_step or checkpoint.provenance.step + 1
    steps = [step for step, folder in folders.items() if step < limit and folder.is_dir()]
    return folders[max(steps)] if steps else None


def _iter_matches(checkpoint: AuditedCheckpoint, search: TextSearch) -> Iterator[TextMatch]:
    history, provenance, first_sample = SampleHistory(checkpoint.store), checkpoint.provenance, 0
    tokenizer = load_fast_tokenizer(checkpoint.store.tokenizer_dir)
    for dataset_index, reader in enumerate(checkpoint.store.train_readers):
        if not reader.folder.exists():
            raise ShardlineError(f"{reader.folder} is gone, so what {checkpoint} was trained on cannot be searched.")
        reader.verify()
        records, has_all_shards = _search_shards(checkpoint, reader, search)
        samples = defaultdict[_Place, list[int]](list)
        exact = set(records)
        for file in {file for file, _ in records}:
            for indices, lines in history.iter_sample_lines(dataset_index, file):
                held = np.isin(lines, [line for each, line in records if each == file])
                for index, line in zip(indices[held].tolist(), lines[held].tolist(), strict=True):
                    samples[file, line].append(index)
        for index, sample in search.iter_samples(reader, tokenizer, with_unknown=not has_all_shards):
            origins = sample.fields[ORIGIN_FIELD].reshape(-1, len(SampleOrigin._fields)).tolist()
            places = [(file, line) for *_, file, line in origins]
            if not records.keys().isdisjoint(places):
                continue
            has_context = "context_after" in sample.fields
            # With `task.context`, a sample also holds the text of its neighbours in the file.
            if near := [place for place in records if has_context and place[0] == places[0][0]]:
                places = [min(near, key=lambda place: abs(place[1] - origins[0][-1]))]
            for place in places:
                samples[place].append(first_sample + index)
            is_spelled_out = search.is_in_text(tokenizer.decode(sample.fields[INPUT_IDS].tolist()))
            exact.update(places if len(places) == 1 and is_spelled_out and not has_context else ())
        for place in sorted(records.keys() | samples.keys()):
            yield TextMatch(
                source=format_location(
                    provenance.datasets[dataset_index].files[place[0]].name, place[1], records.get(place)
                ),
                steps=history.steps_containing(np.array(samples[place]), provenance.step),
                is_exact=place in exact,
                run=provenance.run,
                identity=provenance.identity,
            )
        first_sample += reader.cache.num_samples


def _search_shards(
    checkpoint: AuditedCheckpoint, reader: CacheReader, search: TextSearch
) -> tuple[dict[_Place, str | None], bool]:
    """Returns the records that hold the text, each with any name in its folder or tar, and whether all were read."""
    folder = checkpoint.layout.shards_dir(reader.cache.dataset, reader.cache.split)
    found, is_complete = dict[_Place, str | None](), bool(reader.cache.shards)
    for shard in reader.cache.shards:
        try:
            records = filter(search.is_in_record, read_shard(folder, shard))
            found |= {(record.file_index, record.line): record.item for record in records}
        except ShardlineError:  # the raw file has changed since, and the store's tokens answer alone
            is_complete = False
    return found, is_complete
