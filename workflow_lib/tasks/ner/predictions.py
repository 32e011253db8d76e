"""Holds predicted entities, and writes and reads their files: JSON Lines and, if no two entities overlap, CoNLL."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from workflow_lib.core.files import atomic_file
from workflow_lib.core.records import Record
from workflow_lib.core.tagged_text import LabelMap, Span, TaggedText, are_disjoint, rename_spans, sort_spans
from workflow_lib.tagging.schemes import BIO
from workflow_lib.tagging.spans import spans_to_tags
from workflow_lib.tasks.predictions import read_predictions

_BREAKS_TO_SPACES = str.maketrans("\t\r\n", "   ")


@dataclass(frozen=True)
class NerPrediction:
    """The entities that a head predicted for one record, as spans of words."""

    confidences: dict[Span, float]
    """Every predicted entity, with the model's confidence in it, from 0 to 1."""
    ill_formed: list[Span] = field(default_factory=list)
    """The predicted entities whose tags break the scheme, such as an `I-` with no `B-` before it."""
    tags: list[str] | None = None
    """Each word's predicted tag, such as `B-PER`.

    It is None if the head predicts spans directly, or if the entities have been changed since.
    """

    def rename_types(self, label_map: LabelMap) -> "NerPrediction":
        """Returns the prediction after `label_map`. Two entities that become one keep the higher confidence."""
        if not any(span.label in label_map for span in self.confidences):
            return self
        renamed = rename_spans(sorted(self.confidences, key=self.confidences.__getitem__), label_map)
        confidences = {new: self.confidences[old] for old, new in renamed.items()}
        return NerPrediction(confidences, list(rename_spans(self.ill_formed, label_map).values()))

    def expand_to_whole_words(self, text: TaggedText) -> "NerPrediction":
        """Returns a prediction in which no entity starts or ends inside a word that only the annotation split.

        On new text the model would not be given such a boundary, so it must get no credit for one.
        """
        if not (mid_word := text.find_mid_word_boundaries()):
            return self

        def widened(span: Span) -> Span:
            start = next(edge for edge in range(span.start, -1, -1) if edge not in mid_word)
            return Span(span.label, start, next(edge for edge in count(span.end) if edge not in mid_word))

        confidences = {widened(span): confidence for span, confidence in self.confidences.items()}
        return NerPrediction(confidences, list(map(widened, self.ill_formed)))

    def to_word_spans(self, text: TaggedText) -> list[dict[str, Any]]:
        """Returns each entity as a dict for the predictions file, with `start` and `end` counted in words."""
        entities = self._describe_entities(text)
        return [{**span._asdict(), **fields, "well_formed": span not in self.ill_formed} for span, fields in entities]

    def to_char_spans(self, text: TaggedText) -> list[dict[str, Any]]:
        """Returns each entity as a dict for `shardline predict`, with `start` and `end` counted in characters."""
        return [{**text.to_char_span(span)._asdict(), **fields} for span, fields in self._describe_entities(text)]

    def _describe_entities(self, text: TaggedText) -> Iterator[tuple[Span, dict[str, Any]]]:
        for span in sort_spans(self.confidences):
            yield span, {"text": text.span_text(span), "confidence": round(self.confidences[span], 4)}


def write_ner_predictions(results: Iterable[tuple[Record, str, NerPrediction]], path: Path) -> None:
    """Writes a JSON line to `path` for each record, given with its file and line as text, and its prediction.

    Entities are first expanded to whole words. If no two overlap, the words and their predicted tags also go into a
    `.conll` file beside `path`. Otherwise any earlier such file is deleted.
    """
    is_flat = True
    with atomic_file(path) as jsonl, atomic_file(path.with_suffix(".conll")) as conll:
        for record, source, prediction in results:
            text = record.content
            prediction = prediction.expand_to_whole_words(text)
            fields = {"source": source, "document": record.document, "words": text.words, "gaps": text.gaps}
            row: dict[str, Any] = {key: value for key, value in fields.items() if value is not None}
            row["spans"] = prediction.to_word_spans(text)
            jsonl.write(f"{json.dumps(row, ensure_ascii=False)}\n".encode())
            if is_flat := is_flat and are_disjoint(prediction.confidences):
                tags = prediction.tags or spans_to_tags(prediction.confidences, len(text.words), BIO)
                words = (word.translate(_BREAKS_TO_SPACES) for word in text.words)
                conll.write("".join([*map("{}\t{}\n".format, words, tags), "\n"]).encode())
    if not is_flat:
        path.with_suffix(".conll").unlink()


def read_predicted_entities(path: Path) -> Iterator[tuple[TaggedText, dict[Span, float]]]:
    """Yields each record's predicted entities and their confidences, from a file that `write_ner_predictions` wrote."""
    for row in read_predictions(path):
        spans = {Span(span["label"], span["start"], span["end"]): span for span in row["spans"]}
        text = TaggedText(row["words"], list(spans), [span for span in spans if not spans[span]["well_formed"]])
        yield text, {span: fields["confidence"] for span, fields in spans.items()}
