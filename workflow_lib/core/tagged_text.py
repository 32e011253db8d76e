"""Words with entities."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

from workflow_lib.core.content import RecordContent
from workflow_lib.core.words import find_word_offsets, infer_whitespace


class Span(NamedTuple):
    """An entity from `start` up to, not including, `end`. Counted in words, unless a name says characters."""

    label: str
    start: int
    end: int

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.end and other.start < self.end


def sort_spans(spans: Iterable[Span]) -> list[Span]:
    """By position, an outer span before those inside it."""
    return sorted(spans, key=lambda span: (span.start, -span.end, span.label))


def are_disjoint(spans: Iterable[Span]) -> bool:
    return not any(left.overlaps(right) for left, right in pairwise(sort_spans(spans)))


@dataclass(frozen=True)
class TaggedText(RecordContent):
    kind = "tagged_text"
    display_name = "entities"

    words: list[str]
    spans: list[Span]
    ill_formed: list[Span]
    """Those of `spans` whose tags broke their scheme. Strict scoring leaves them out."""
    gaps: list[str] | None = None
    """The white space before each word, where the source was running text."""

    @classmethod
    def from_raw_text(
        cls, text: str, character_spans: Iterable[Span] = (), extra_boundaries: Iterable[int] = ()
    ) -> Self:
        """The spans must start and end on something other than white space."""
        spans = sort_spans(character_spans)
        bounds = find_word_offsets(
            text, {*extra_boundaries, *(edge for span in spans for edge in (span.start, span.end))}
        )
        first = {start: number for number, (start, _) in enumerate(bounds)}
        last = {end: number for number, (_, end) in enumerate(bounds)}
        return cls(
            words=[text[start:end] for start, end in bounds],
            spans=[Span(label, first[start], last[end] + 1) for label, start, end in spans],
            ill_formed=[],
            gaps=[text[end:start] for (_, end), (start, _) in pairwise([(0, 0), *bounds])],
        )

    def to_json(self) -> dict[str, Any]:
        fields = {"words": self.words, "spans": self.spans, "ill_formed": self.ill_formed}
        return fields if self.gaps is None else {**fields, "gaps": self.gaps}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        spans, ill_formed = ([Span(*span) for span in fields[name]] for name in ("spans", "ill_formed"))
        return cls(fields["words"], spans, ill_formed, fields.get("gaps"))

    @cached_property
    def leading_whitespace(self) -> list[str]:
        return infer_whitespace(self.words) if self.gaps is None else self.gaps

    @cached_property
    def text(self) -> str:
        return "".join(gap + word for gap, word in zip(self.leading_whitespace, self.words, strict=True))

    @cached_property
    def _word_ends(self) -> list[int]:
        return list(
            accumulate(len(gap) + len(word) for gap, word in zip(self.leading_whitespace, self.words, strict=True))
        )

    def to_char_span(self, span: Span) -> Span:
        return Span(
            span.label, self._word_ends[span.start] - len(self.words[span.start]), self._word_ends[span.end - 1]
        )

    def find_mid_word_boundaries(self) -> set[int]:
        """Returns the words that begin only because a gold entity starts or ends there, inside a word of the text."""
        edges = {edge for span in self.spans for edge in (span.start, span.end) if 0 < edge < len(self.words)}
        if not (gaps := self.gaps) or not (touching := [edge for edge in edges if not gaps[edge]]):
            return set()
        starts = {start for start, _ in find_word_offsets(self.text)}
        return {edge for edge in touching if self.to_char_span(Span("", edge, edge + 1)).start not in starts}

    def span_text(self, span: Span) -> str:
        _, start, end = self.to_char_span(span)
        return self.text[start:end]

    @property
    def input_key(self) -> str:
        return self.text

    @property
    def num_chars(self) -> int:
        return sum(map(len, self.words))

    @property
    def dedup_keys(self) -> tuple[str, str]:
        return ("".join(self.words),) * 2

    @property
    def labels(self) -> list[str]:
        return [span.label for span in self.spans]

    def count_items(self) -> dict[str, int]:
        return {"tokens": len(self.words), "entities": len(self.spans)}

    def find_problems(self) -> Iterator[str]:
        if not self.words or not all(isinstance(word, str) and word for word in self.words):
            yield "has no words, or an empty one"
        if self.gaps is not None and len(self.gaps) != len(self.words):
            yield f"has {len(self.gaps)} gaps for its {len(self.words)} words"
        for span in self.spans:
            if not 0 <= span.start < span.end <= len(self.words):
                yield f"has the span {list(span)} outside its {len(self.words)} words"
