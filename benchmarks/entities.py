"""Scores entities that were found in the running text of a converted split."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from workflow_lib.config.loading import load_config
from workflow_lib.core.tagged_text import TaggedText
from workflow_lib.shards.tars import read_split


def read_gold(dataset: str, split: str) -> list[TaggedText]:
    return [record.content for record in read_split(load_config().layout.shards_dir(dataset, split))]


def list_spans(entities: Iterable[Mapping[str, Any]]) -> list[tuple[str, int, int]]:
    return [(each["label"], each["start"], each["end"]) for each in entities]


def compute_f1(gold: Sequence[TaggedText], found: Iterable[Iterable[Sequence[Any]]]) -> float:
    """In points. `found` has each sentence's entities as a type and two offsets in characters."""
    pairs = [
        (set(map(text.to_char_span, text.spans)), set(map(tuple, each))) for text, each in zip(gold, found, strict=True)
    ]
    return 200 * sum(len(a & b) for a, b in pairs) / sum(len(a) + len(b) for a, b in pairs)
