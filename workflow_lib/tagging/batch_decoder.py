"""Extracts the entities of many tag sequences at once with array operations, by the same rule as `tags_to_spans`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workflow_lib.core.errors import ShardlineError, did_you_mean
from workflow_lib.core.tagged_text import Span
from workflow_lib.tagging.schemes import OUTSIDE_TAG, SCHEMES, normalize_scheme_name
from workflow_lib.tagging.spans import END_PREFIXES, START_PREFIXES, describe_invalid_tag, is_well_formed

Id2Label = Mapping[Any, str] | Sequence[str]
"""Gives the tag of each tag id."""
LABEL_ROW, START_ROW = 0, 1
"""The first two rows of the array that `BatchTagDecoder.decode` returns. The third row has the ends."""


class BatchTagDecoder:
    """Decodes sequences of tags or tag ids into entities, and validates each distinct tag only once.

    `id2label` is needed only for tag ids. `markup` names the tag scheme, and None accepts the tags of any scheme.
    With a scheme, `middle_prefix`, such as "M-", is read as that scheme's prefix for an entity's inner words.
    `strict` drops the entities whose prefixes break the scheme.
    """

    def __init__(self, id2label: Id2Label | None, markup: str | None, middle_prefix: str, strict: bool) -> None:
        if markup is None and strict:
            raise ShardlineError("Strict reading needs the scheme. Give `markup`, such as 'bio' or 'bioes'.")
        self._scheme = SCHEMES.get(str(normalize_scheme_name(markup)))
        if markup and not self._scheme:
            hint = did_you_mean(markup, map(str.lower, SCHEMES))
            raise ShardlineError(f"markup '{markup}' is not a tag scheme. {hint}")
        self._id2tag: Mapping[Any, str] = id2label if isinstance(id2label, Mapping) else dict(enumerate(id2label or ()))
        self._middle_prefix, self._strict = middle_prefix, strict
        self._tags, self._tag_indices = [OUTSIDE_TAG], dict[Any, int]({OUTSIDE_TAG: 0})
        self.labels = [""]
        """The entity types that `decode` has met so far, which it appends to. Index 0 stands for no entity."""

    def decode(self, sequences: Iterable[Iterable[Any]]) -> NDArray[np.intp]:
        """Returns a 3 x N array with each entity's index in `labels`, its start and its exclusive end.

        Positions count through all sequences, as if one O stood between each sequence and the next.
        """
        indices, index_of = [0], self._tag_indices.__getitem__
        for sequence in sequences:
            row = sequence.tolist() if hasattr(sequence, "tolist") else list(sequence)
            try:
                indices += list(map(index_of, row))
            except KeyError:  # the row has a tag that is not validated yet
                indices += [self._index_tag(x if isinstance(x, str) else int(x), at) for at, x in enumerate(row)]
            indices.append(0)
        index_array = np.fromiter(indices, np.intp, len(indices))
        by_tag = [(self.labels.index(tag[2:]), tag[0] in START_PREFIXES, tag[0] in END_PREFIXES) for tag in self._tags]
        labels, opens, closes = (np.array(column)[index_array] for column in zip(*by_tag, strict=True))
        breaks = np.flatnonzero((labels[1:] != labels[:-1]) | opens[1:] | closes[:-1])
        starts, ends = breaks[labels[breaks + 1] > 0], breaks[labels[breaks] > 0]
        spans = np.stack([labels[starts + 1], starts, ends])
        if not (self._strict and self._scheme):
            return spans
        tags = [self._tags[index] for index in indices[1:]]
        candidates = (Span(self.labels[label], start, end) for label, start, end in spans.T.tolist())
        return spans[:, [is_well_formed(span, tags, self._scheme) for span in candidates]]

    def _index_tag(self, item: str | int, position: int) -> int:
        """Returns the index of a tag or tag id in `_tags`. A new one is validated and added."""
        if item in self._tag_indices:
            return self._tag_indices[item]
        tag = item if isinstance(item, str) else self._id2tag.get(item, self._id2tag.get(str(item)))  # JSON's keys
        if tag is None:
            raise ShardlineError(f"Position {position}: the id {item} is not in `id2label`. Leave out any padding.")
        if self._scheme and self._middle_prefix != "I-" and tag.startswith(self._middle_prefix):
            tag = f"{self._scheme.middle}-{tag[2:]}"
        if problem := describe_invalid_tag(tag, self._scheme):
            raise ShardlineError(f"Position {position}: {problem}")
        if tag[2:] not in self.labels:
            self.labels.append(tag[2:])
        self._tags.append(tag)
        return self._tag_indices.setdefault(item, len(self._tags) - 1)
