"""The entities of many tag sequences at once, by the rule of `lenient_spans`, as array operations."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.core.tagged_text import Span
from workflow_lib.tagging.schemes import OUTSIDE_TAG, SCHEMES, normalize_scheme_name
from workflow_lib.tagging.spans import END_PREFIXES, START_PREFIXES, describe_invalid_tag, is_well_formed

Id2Label = Mapping[Any, str] | Sequence[str]
LABEL_ROW, START_ROW, END_ROW = range(3)


class BatchTagDecoder:
    """It checks each different tag, or id, once."""

    def __init__(self, id2label: Id2Label | None, markup: str | None, middle_prefix: str, strict: bool) -> None:
        if markup is None and strict:
            raise ShardlineError("Strict reading needs the scheme. Give `markup`, such as 'bio' or 'bioes'.")
        self._scheme = SCHEMES.get(str(normalize_scheme_name(markup)))
        if markup and not self._scheme:
            raise ShardlineError(
                f"markup '{markup}' is not a tag scheme. {did_you_mean(markup, map(str.lower, SCHEMES))}"
            )
        self._id2label: Mapping[Any, str] = (
            id2label if isinstance(id2label, Mapping) else dict(enumerate(id2label or ()))
        )
        self._middle_prefix, self._strict = middle_prefix, strict
        self._tags, self._tag_indices = [OUTSIDE_TAG], dict[Any, int]({OUTSIDE_TAG: 0})
        self.labels = [""]
        """The types so far. The first stands for no entity."""

    def decode(self, sequences: Iterable[Iterable[Any]]) -> NDArray[np.intp]:
        """A column for each entity: its type's number, start and end, as if one O lay between the sequences."""
        found, number_of = [0], self._tag_indices.__getitem__
        for sequence in sequences:
            row = sequence.tolist() if hasattr(sequence, "tolist") else list(sequence)
            try:
                found += list(map(number_of, row))
            except KeyError:
                found += [
                    self._index_tag(item if isinstance(item, str) else int(item), at) for at, item in enumerate(row)
                ]
            found.append(0)
        numbers = np.fromiter(found, np.intp, len(found))
        facts = [(self.labels.index(tag[2:]), tag[0] in START_PREFIXES, tag[0] in END_PREFIXES) for tag in self._tags]
        labels, opens, closes = (np.array(column)[numbers] for column in zip(*facts, strict=True))
        breaks = np.flatnonzero((labels[1:] != labels[:-1]) | opens[1:] | closes[:-1])
        starts, ends = breaks[labels[breaks + 1] > 0], breaks[labels[breaks] > 0]
        spans = np.stack([labels[starts + 1], starts, ends])
        if not (self._strict and self._scheme):
            return spans
        tags = [self._tags[number] for number in found[1:]]
        named = (Span(self.labels[label], start, end) for label, start, end in spans.T.tolist())
        return spans[:, [is_well_formed(span, tags, self._scheme) for span in named]]

    def _index_tag(self, item: str | int, position: int) -> int:
        if item in self._tag_indices:
            return self._tag_indices[item]
        tag = item if isinstance(item, str) else self._id2label.get(item, self._id2label.get(str(item)))  # JSON's keys
        if tag is None:
            raise ShardlineError(f"Position {position}: the id {item} is not in `id2label`. Leave out any padding.")
        if self._scheme and self._middle_prefix != "I-" and tag.startswith(self._middle_prefix):
            tag = f"{self._scheme.middle}-{tag[2:]}"
        if problem := describe_invalid_tag(tag, self._scheme):
            raise ShardlineError(f"Position {position}: {problem}")
        self.labels += {tag[2:]} - set(self.labels)
        self._tags.append(tag)
        return self._tag_indices.setdefault(item, len(self._tags) - 1)
