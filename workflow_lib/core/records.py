"""What a raw file becomes: records that know their origin and no model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self


class Span(NamedTuple):
    """An entity over the words from `start` up to, not including, `end`."""

    label: str
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class TaggedText:
    words: list[str]
    spans: list[Span]
    ill_formed: list[Span]
    """Those of `spans` whose tags broke their scheme. Strict scoring leaves them out."""

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": "tagged_text",
            "words": self.words,
            "spans": self.spans,
            "ill_formed": self.ill_formed,
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        spans, ill_formed = ([Span(*span) for span in fields[name]] for name in ("spans", "ill_formed"))
        return cls(fields["words"], spans, ill_formed)

    @property
    def text(self) -> str:
        return " ".join(self.words)

    @property
    def labels(self) -> list[str]:
        return [span.label for span in self.spans]

    def counts(self) -> dict[str, int]:
        return {"tokens": len(self.words), "entities": len(self.spans)}

    def problems(self) -> Iterator[str]:
        if not self.words or not all(isinstance(word, str) and word for word in self.words):
            yield "has no words, or an empty one"
        for span in self.spans:
            if not 0 <= span.start < span.end <= len(self.words):
                yield f"has the span {list(span)} outside its {len(self.words)} words"


@dataclass(frozen=True, slots=True)
class Record:
    number: int
    """Its position in the split."""
    file: int
    """Which of the split's raw files it is from. Names stay in the manifest, so shards hold no path."""
    line: int
    content: TaggedText

    def to_json(self) -> dict[str, Any]:
        return {**self.content.to_json(), "source": {"file": self.file, "line": self.line}}

    @classmethod
    def from_json(cls, key: str, fields: dict[str, Any]) -> Self:
        return cls(int(key), fields["source"]["file"], fields["source"]["line"], TaggedText.from_json(fields))


def record_key(number: int) -> str:
    return f"{number:09d}"
