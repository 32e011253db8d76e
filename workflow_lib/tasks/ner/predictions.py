"""Predicted entities, and their files: span JSONL and, where no two overlap, CoNLL."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from workflow_lib.core.files import atomic_file
from workflow_lib.core.records import Record
from workflow_lib.core.tagged_text import Span, TaggedText, are_disjoint, sort_spans
from workflow_lib.tagging.schemes import BIO
from workflow_lib.tagging.spans import spans_to_tags
from workflow_lib.tasks.predictions import read_predictions

_BREAKS_TO_SPACES = str.maketrans("\t\r\n", "   ")


@dataclass(frozen=True)
class NerPrediction:
    confidences: dict[Span, float]
    ill_formed: list[Span] = field(default_factory=list)
    tags: list[str] | None = None
    """As the head gave them, where it gives tags."""

    def expand_to_whole_words(self, text: TaggedText) -> "NerPrediction":
        """Widens entities that start or end where only the gold split a word. On new text the model could not."""
        if not (cuts := text.find_mid_word_boundaries()):
            return self

        def widened(span: Span) -> Span:
            start = next(edge for edge in range(span.start, -1, -1) if edge not in cuts)
            return Span(span.label, start, next(edge for edge in count(span.end) if edge not in cuts))

        confidences = {widened(span): confidence for span, confidence in self.confidences.items()}
        return NerPrediction(confidences, list(map(widened, self.ill_formed)))

    def to_word_spans(self, text: TaggedText) -> list[dict[str, Any]]:
        return [
            {**span._asdict(), **self._text_and_confidence(span, text), "well_formed": span not in self.ill_formed}
            for span in sort_spans(self.confidences)
        ]

    def to_char_spans(self, text: TaggedText) -> list[dict[str, Any]]:
        return [
            {**text.to_char_span(span)._asdict(), **self._text_and_confidence(span, text)}
            for span in sort_spans(self.confidences)
        ]

    def _text_and_confidence(self, span: Span, text: TaggedText) -> dict[str, Any]:
        return {"text": text.span_text(span), "confidence": round(self.confidences[span], 4)}


def write_ner_predictions(results: Iterable[tuple[Record, str, NerPrediction]], path: Path) -> None:
    flat = True
    with atomic_file(path) as jsonl, atomic_file(path.with_suffix(".conll")) as conll:
        for record, source, prediction in results:
            prediction = prediction.expand_to_whole_words(text := record.content)
            spans = prediction.confidences
            row = {"source": source, "document": record.document, "words": text.words, "gaps": text.gaps}
            known = {key: value for key, value in row.items() if value is not None}
            jsonl.write(
                f"{json.dumps(known | {'spans': prediction.to_word_spans(text)}, ensure_ascii=False)}\n".encode()
            )
            if flat := flat and are_disjoint(spans):
                tags = prediction.tags or spans_to_tags(spans, len(text.words), BIO)
                words = (word.translate(_BREAKS_TO_SPACES) for word in text.words)
                conll.write("".join([*map("{}\t{}\n".format, words, tags), "\n"]).encode())
    if not flat:
        path.with_suffix(".conll").unlink()


def read_predicted_entities(path: Path) -> Iterator[TaggedText]:
    for row in read_predictions(path):
        spans = {Span(span["label"], span["start"], span["end"]): span["well_formed"] for span in row["spans"]}
        yield TaggedText(row["words"], list(spans), [span for span, sound in spans.items() if not sound])
