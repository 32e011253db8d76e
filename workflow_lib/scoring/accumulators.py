"""Entity scores for a loop of your own, under the names that Chinese NER code commonly uses."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from workflow_lib.core.errors import ShardlineError, suggest
from workflow_lib.core.tagged import Span
from workflow_lib.scoring.entities import Tally
from workflow_lib.tagging.schemes import SCHEMES, scheme_name
from workflow_lib.tagging.spans import is_well_formed, lenient_spans, tag_problem

Labels = Mapping[Any, str] | Sequence[str]


def get_entities(
    seq: Iterable[Any],
    id2label: Labels | None = None,
    markup: str | None = None,
    middle_prefix: str = "I-",
    *,
    strict: bool = False,
) -> list[list[Any]]:
    """`[type, first, last]` for each entity, with `last` inclusive, from tags or their ids.

    Read as conlleval does, or with `strict` only whole entities. A tag outside `markup` is an error.
    """
    spans = _TagReader(id2label, markup, middle_prefix, strict).spans(seq)
    return [[label, start, end - 1] for label, start, end in spans]


class _TagReader:
    """Checks each different tag or id once."""

    def __init__(self, id2label: Labels | None, markup: str | None, middle_prefix: str, strict: bool) -> None:
        if markup is None and strict:
            raise ShardlineError("Strict reading needs the scheme. Give `markup`, such as 'bio' or 'bioes'.")
        self._scheme = SCHEMES.get(str(scheme_name(markup)))
        if markup and not self._scheme:
            raise ShardlineError(f"markup '{markup}' is not a tag scheme. {suggest(markup, map(str.lower, SCHEMES))}")
        self._names: Mapping[Any, str] = id2label if isinstance(id2label, Mapping) else dict(enumerate(id2label or ()))
        self._middle_prefix, self._strict = middle_prefix, strict
        self._known: dict[Any, str] = {}

    def spans(self, sequence: Iterable[Any]) -> list[Span]:
        items = sequence.tolist() if hasattr(sequence, "tolist") else list(sequence)
        try:
            tags = list(map(self._known.__getitem__, items))
        except KeyError:
            tags = [self._learn(item, position) for position, item in enumerate(items)]
        spans = lenient_spans(tags)
        return (
            [span for span in spans if is_well_formed(span, tags, self._scheme)]
            if self._strict and self._scheme
            else spans
        )

    def _learn(self, item: Any, position: int) -> str:
        item = item if isinstance(item, str) else int(item)
        tag = item if isinstance(item, str) else self._names.get(item, self._names.get(str(item)))  # JSON's keys
        if tag is None:
            raise ShardlineError(f"Position {position}: the id {item} is not in `id2label`. Leave out any padding.")
        if self._scheme and self._middle_prefix != "I-" and tag.startswith(self._middle_prefix):
            tag = f"{self._scheme.middle}-{tag[2:]}"
        if problem := tag_problem(tag, self._scheme):
            raise ShardlineError(f"Position {position}: {problem}")
        return self._known.setdefault(item, tag)


class EntityScore:
    """Exact matches of (type, start, end), gathered a sentence at a time."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._tally = Tally()

    def update(self, true_subject: Iterable[Sequence[Any]], pred_subject: Iterable[Sequence[Any]]) -> None:
        gold, predicted = (
            {Span(label, int(start), int(end)) for label, start, end in spans} for spans in (true_subject, pred_subject)
        )
        self._tally.add(gold, predicted, gold & predicted)

    def result(self) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        """`precision`, `recall`, `f1` and `support`: over all entities, and by type."""
        return self._tally.micro(), self._tally.by_type()


class SeqEntityScore:
    """The same from batches of tag sequences, read by `get_entities`."""

    def __init__(
        self,
        id2label: Labels | None = None,
        markup: str | None = None,
        middle_prefix: str = "I-",
        *,
        strict: bool = False,
    ) -> None:
        self._reader = _TagReader(id2label, markup, middle_prefix, strict)
        self.reset()

    def reset(self) -> None:
        self._tally = Tally()

    def update(self, label_paths: Sequence[Sequence[Any]], pred_paths: Sequence[Sequence[Any]]) -> None:
        lengths = [[len(path) for path in paths] for paths in (label_paths, pred_paths)]
        if lengths[0] != lengths[1]:
            raise ShardlineError(f"The gold sequences have the lengths {lengths[0]}, but the predicted {lengths[1]}.")
        for gold, predicted in zip(
            map(self._reader.spans, label_paths), map(self._reader.spans, pred_paths), strict=True
        ):
            self._tally.add(gold, predicted, set(gold).intersection(predicted))

    def result(self) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        return self._tally.micro(), self._tally.by_type()
