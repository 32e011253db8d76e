"""Divides training records into the folds of a cross-validation.

Records that share an input or a group stay in one fold, and each fold gets about the same share of every dataset and
label. The folds depend on the records alone, so that all seeds and variants of a run are compared on the same ones.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from workflow_lib.core.digests import hash_text
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record

OUT_OF_FOLD = "out_of_fold"
"""The name under which the pooled predictions of all folds are scored, as if it were a split."""

_Key = tuple[str, int]
"""A record's dataset and index."""


def assign_folds(
    records: Mapping[str, Iterable[Record]], num_folds: int, by_document: bool
) -> dict[str, dict[int, int]]:
    """Returns each record's fold, from 1, by its dataset and index. With `by_document`, documents stay whole too."""
    parents, first_with = dict[_Key, _Key](), dict[Hashable, _Key]()
    labels, hashes = dict[_Key, list[str]](), dict[_Key, int]()

    def find_root(key: _Key) -> _Key:
        while parents[key] != key:
            parents[key] = parents[parents[key]]
            key = parents[key]
        return key

    for dataset, split in records.items():
        for record in split:
            key = (dataset, record.index)
            parents[key], labels[key], hashes[key] = key, record.content.labels, hash_text(record.content.dedup_keys[0])
            ties: list[Hashable] = [hashes[key], *([(dataset, record.group)] if record.group else [])]
            ties += [(dataset, record.file_index, record.document)] if by_document and record.document else []
            for tie in ties:
                root = find_root(key)
                parents[root] = find_root(first_with.setdefault(tie, key))
    units = defaultdict[_Key, list[_Key]](list)
    for key in parents:
        units[find_root(key)].append(key)
    shuffled = sorted(units.values(), key=lambda unit: min(map(hashes.__getitem__, unit)))
    contents = [Counter((key[0], label) for key in unit for label in (None, *labels[key])) for unit in shuffled]
    folds: dict[str, dict[int, int]] = {dataset: {} for dataset in records}
    for unit, fold in zip(shuffled, _balance(contents, num_folds), strict=True):
        for dataset, index in unit:
            folds[dataset][index] = fold + 1
    for dataset, assigned in folds.items():
        if (filled := len(set(assigned.values()))) < num_folds:
            raise ShardlineError(
                f"The records of '{dataset}' fill only {filled} of {num_folds} folds, since copies and groups stay "
                "together. With `context`, so do documents, and a CoNLL file without -DOCSTART- lines is one document. "
                "Give it more groups or documents, or lower `data.folds`."
            )
    return folds


def _balance(units: list[Counter[tuple[str, str | None]]], num_folds: int) -> list[int]:
    """Gives each unit, the largest share of some label first, to the fold that has the least of what the unit holds."""
    totals, folds = Counter[tuple[str, str | None]](), [0] * len(units)
    for unit in units:
        totals.update(unit)
    shares = [{name: count / totals[name] for name, count in unit.items()} for unit in units]
    filled = {name: np.zeros(num_folds) for name in totals}
    for index in sorted(range(len(units)), key=lambda index: -max(shares[index].values())):
        folds[index] = int(np.argmin(sum(share * filled[name] for name, share in shares[index].items())))
        for name, share in shares[index].items():
            filled[name][folds[index]] += share
    return folds
