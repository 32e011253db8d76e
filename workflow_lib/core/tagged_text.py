"""Defines the content type for named entity recognition: words with labelled spans."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

from workflow_lib.core.content import RecordContent
from workflow_lib.core.words import find_word_offsets, infer_whitespace

UNKNOWN_LABEL = "?"
"""The tag, or the type of a span, that marks words of which nobody has said whether they are in an entity."""

LabelMap = Mapping[str, str | None]
"""Gives entity types new names. A type that it maps to None is dropped, and one that it lacks stays as it is."""


class Span(NamedTuple):
    """Marks an entity from `start` up to, not including, `end`. Positions count words, unless characters are stated."""

    label: str
    start: int
    end: int

    def overlaps(self, other: "Span") -> bool:
        """Returns whether the two spans share a position."""
        return self.start < other.end and other.start < self.end


def sort_spans(spans: Iterable[Span]) -> list[Span]:
    """Sorts spans by position, with an outer span before the spans inside it."""
    return sorted(spans, key=lambda span: (span.start, -span.end, span.label))


def are_disjoint(spans: Iterable[Span]) -> bool:
    """Returns whether no two of the spans overlap or nest."""
    return not any(left.overlaps(right) for left, right in pairwise(sort_spans(spans)))


def rename_spans(spans: Iterable[Span], label_map: LabelMap) -> dict[Span, Span]:
    """Maps each span that `label_map` keeps to the same span under its new type."""
    return {span: span._replace(label=label) for span in spans if (label := label_map.get(span.label, span.label))}


def drop_unjudgeable(predicted: Iterable[Span], gold: Iterable[Span], unknown: Iterable[Span]) -> list[Span]:
    """Returns the predicted spans without those that are not gold and touch an unknown word, which may be right."""
    gold, unknown = set(gold), list(unknown)
    return [span for span in predicted if span in gold or not any(map(span.overlaps, unknown))]


@dataclass(frozen=True)
class TaggedText(RecordContent):
    """Holds a text as words, and its entities as spans over those words.

    `kind` is this content type's name in the stored data, and `display_name` is its name in messages.
    """

    kind = "tagged_text"
    """The name under which the shards store this content type."""
    display_name = "entities"
    """The words for this content type in messages."""

    words: list[str]
    spans: list[Span]
    ill_formed: list[Span]
    """The entries of `spans` whose tags broke their tagging scheme. Strict scoring leaves them out."""
    gaps: list[str] | None = None
    """The whitespace before each word, or None if the source had only words and no raw text."""
    unknown: list[Span] = field(default_factory=list)
    """The runs of words that may or may not be in an entity, each with the type `UNKNOWN_LABEL`."""

    @classmethod
    def from_raw_text(
        cls, text: str, character_spans: Iterable[Span] = (), extra_boundaries: Iterable[int] = ()
    ) -> Self:
        """Splits raw text into words, and converts spans over characters into spans over words.

        Words are also split at the edges of spans and at `extra_boundaries`. No span may start or end on whitespace.
        """
        spans = sort_spans(character_spans)
        edges = {edge for span in spans for edge in (span.start, span.end)}
        bounds = find_word_offsets(text, edges.union(extra_boundaries))
        first = {start: number for number, (start, _) in enumerate(bounds)}
        last = {end: number for number, (_, end) in enumerate(bounds)}
        word_spans = [Span(label, first[start], last[end] + 1) for label, start, end in spans]
        return replace(cls.from_offsets(text, bounds), spans=word_spans)

    @classmethod
    def from_offsets(cls, text: str, bounds: list[tuple[int, int]]) -> Self:
        """Returns the words that have these starts and ends in raw text, without entities."""
        gaps = [text[end:start] for (_, end), (start, _) in pairwise([(0, 0), *bounds])]
        return cls(words=[text[start:end] for start, end in bounds], spans=[], ill_formed=[], gaps=gaps)

    def to_json(self) -> dict[str, Any]:
        """Returns `words`, `spans` and `ill_formed`, and also `gaps` and `unknown` if the text has them."""
        fields = {"words": self.words, "spans": self.spans, "ill_formed": self.ill_formed}
        return fields | {name: value for name, value in (("gaps", self.gaps), ("unknown", self.unknown)) if value}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Rebuilds the text from what `to_json` returned, and turns the stored lists back into spans."""
        spans, ill_formed = ([Span(*span) for span in fields[name]] for name in ("spans", "ill_formed"))
        unknown = [Span(*span) for span in fields.get("unknown", ())]
        return cls(fields["words"], spans, ill_formed, fields.get("gaps"), unknown)

    def rename_types(self, label_map: LabelMap) -> Self:
        """Applies `label_map` to the entities, and then moves those of the type `UNKNOWN_LABEL` to `unknown`."""
        if not any(span.label in label_map or span.label == UNKNOWN_LABEL for span in self.spans):
            return self
        spans = sort_spans(set(rename_spans(self.spans, label_map).values()))
        known = [span for span in spans if span.label != UNKNOWN_LABEL]
        ill_formed = [span for span in rename_spans(self.ill_formed, label_map).values() if span in known]
        unknown = [*self.unknown, *(span for span in spans if span.label == UNKNOWN_LABEL)]
        return replace(self, spans=known, ill_formed=ill_formed, unknown=unknown)

    @cached_property
    def leading_whitespace(self) -> list[str]:
        """Returns the whitespace before each word, which is inferred if the source did not have it."""
        return infer_whitespace(self.words) if self.gaps is None else self.gaps

    @cached_property
    def text(self) -> str:
        """Returns the words joined into raw text."""
        return "".join(gap + word for gap, word in zip(self.leading_whitespace, self.words, strict=True))

    @cached_property
    def _word_ends(self) -> list[int]:
        pairs = zip(self.leading_whitespace, self.words, strict=True)
        return list(accumulate(len(gap) + len(word) for gap, word in pairs))

    def to_char_span(self, span: Span) -> Span:
        """Converts a span over words into a span over the characters of `text`."""
        label, start, end = span
        return Span(label, self._word_ends[start] - len(self.words[start]), self._word_ends[end - 1])

    def find_mid_word_boundaries(self) -> set[int]:
        """Returns the indices of words that exist only because a gold entity starts or ends inside a longer word."""
        edges = {edge for span in self.spans for edge in (span.start, span.end) if 0 < edge < len(self.words)}
        if not (gaps := self.gaps) or not (touching := [edge for edge in edges if not gaps[edge]]):
            return set()
        starts = {start for start, _ in find_word_offsets(self.text)}
        return {edge for edge in touching if self.to_char_span(Span("", edge, edge + 1)).start not in starts}

    def span_text(self, span: Span) -> str:
        """Returns the part of `text` that a span over words covers."""
        _, start, end = self.to_char_span(span)
        return self.text[start:end]

    @property
    def input_key(self) -> str:
        """Returns the text. Records with equal keys stay together when `divide` splits a dataset."""
        return self.text

    @property
    def num_chars(self) -> int:
        """Returns the number of characters in the words, without the whitespace between them."""
        return sum(map(len, self.words))

    @property
    def dedup_keys(self) -> tuple[str, str]:
        """Returns the text without whitespace, as both the key for leaks between splits and the key for duplicates."""
        return ("".join(self.words),) * 2

    @property
    def comparable_texts(self) -> tuple[str, str]:
        """Returns the text without its entities, as both the input and the whole record."""
        return (self.text,) * 2

    @property
    def labels(self) -> list[str]:
        """Returns the type of each entity, with repeats."""
        return [span.label for span in self.spans]

    def count_items(self) -> dict[str, int]:
        """Returns the counts that data validation sums over a dataset. `tokens` counts words."""
        unknown = {"unknown words": sum(end - start for _, start, end in self.unknown)} if self.unknown else {}
        return {"tokens": len(self.words), "entities": len(self.spans), **unknown}

    def find_problems(self) -> Iterator[str]:
        """Yields a problem for missing or empty words, a wrong number of gaps, and each empty or out-of-range span."""
        if not self.words or not all(isinstance(word, str) and word for word in self.words):
            yield "has no words, or an empty one"
        if self.gaps is not None and len(self.gaps) != len(self.words):
            yield f"has {len(self.gaps)} gaps for its {len(self.words)} words"
        for span in self.spans + self.unknown:
            if not 0 <= span.start < span.end <= len(self.words):
                yield f"has the span {list(span)} outside its {len(self.words)} words"
