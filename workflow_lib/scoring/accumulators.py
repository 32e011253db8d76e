"""Entity scores for a loop of your own, under the names that Chinese NER code commonly uses."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from workflow_lib.core.errors import ShardlineError, suggest
from workflow_lib.core.tagged import Span
from workflow_lib.scoring.entities import Tally
from workflow_lib.tagging.schemes import SCHEMES, detect_scheme, scheme_name
from workflow_lib.tagging.spans import tag_problem, tagged_text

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
    tags = [_tag(item, position, id2label) for position, item in enumerate(seq)]
    if markup is None and strict:
        raise ShardlineError("Strict reading needs the scheme. Give `markup`, such as 'bio' or 'bioes'.")
    scheme = SCHEMES.get(str(scheme_name(markup)))
    if markup and not scheme:
        raise ShardlineError(f"markup '{markup}' is not a tag scheme. {suggest(markup, map(str.lower, SCHEMES))}")
    if scheme and middle_prefix != "I-":
        tags = [f"{scheme.middle}-{tag[2:]}" if tag.startswith(middle_prefix) else tag for tag in tags]
    for position, tag in enumerate(tags):
        if problem := tag_problem(tag, scheme):
            raise ShardlineError(f"Position {position}: {problem}")
    text = tagged_text([], tags, scheme or detect_scheme([tags]))
    return [[span.label, span.start, span.end - 1] for span in text.spans if not (strict and span in text.ill_formed)]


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
        self._reading: dict[str, Any] = {
            "id2label": id2label,
            "markup": markup,
            "middle_prefix": middle_prefix,
            "strict": strict,
        }
        self._score = EntityScore()

    def reset(self) -> None:
        self._score.reset()

    def update(self, label_paths: Sequence[Sequence[Any]], pred_paths: Sequence[Sequence[Any]]) -> None:
        lengths = [[len(path) for path in paths] for paths in (label_paths, pred_paths)]
        if lengths[0] != lengths[1]:
            raise ShardlineError(f"The gold sequences have the lengths {lengths[0]}, but the predicted {lengths[1]}.")
        for gold, predicted in zip(label_paths, pred_paths, strict=True):
            self._score.update(get_entities(gold, **self._reading), get_entities(predicted, **self._reading))

    def result(self) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
        return self._score.result()


def _tag(item: Any, position: int, id2label: Labels | None) -> str:
    if isinstance(item, str):
        return item
    names: Mapping[Any, str] = id2label if isinstance(id2label, Mapping) else dict(enumerate(id2label or ()))
    if (tag := names.get(int(item), names.get(str(int(item))))) is None:  # JSON makes keys text
        raise ShardlineError(f"Position {position}: the id {int(item)} is not in `id2label`. Leave out any padding.")
    return tag
