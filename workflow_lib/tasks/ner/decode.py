"""From each word's probabilities to entities, written as span JSONL and as CoNLL."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from workflow_lib.core.files import atomic_file
from workflow_lib.core.records import Record, Span, TaggedText
from workflow_lib.shards.cache import Array, Sample
from workflow_lib.tagging.paths import BestPath
from workflow_lib.tagging.schemes import scheme_of_head
from workflow_lib.tagging.spans import lenient_spans, tagged_text
from workflow_lib.tasks.ner.encode import sample_spans


def gold_and_predicted(
    samples: Sequence[Sample], results: Sequence[Array], tag_names: list[str]
) -> Iterator[tuple[TaggedText, TaggedText]]:
    """Record by record, with its windows joined. The token cache has no words, and scoring needs none."""
    starts = [number for number, sample in enumerate(samples) if sample.origin.window == 0]
    for start, stop in pairwise([*starts, len(samples)]):
        offsets = accumulate(map(len, results[start:stop]), initial=0)
        gold = {
            Span(label, first + offset, last + offset)
            for sample, offset in zip(samples[start:stop], offsets, strict=False)
            for label, first, last in sample_spans(sample)
        }
        tags = [tag_names[number] for number in np.concatenate(results[start:stop]).argmax(axis=1)]
        yield TaggedText([], list(gold), []), TaggedText([], lenient_spans(tags), [])


def write_predictions(
    results: Iterable[tuple[Record, str, list[Array]]], tag_names: list[str], constrained: bool, path: Path
) -> None:
    scheme = scheme_of_head(tag_names)
    best_path = BestPath(tag_names, scheme)
    with atomic_file(path) as jsonl, atomic_file(path.with_suffix(".conll")) as conll:
        for record, source, windows in results:
            probabilities = np.concatenate(windows)
            chosen = best_path(probabilities) if constrained else probabilities.argmax(axis=1).tolist()
            words, confidence = record.content.words, probabilities[np.arange(len(chosen)), chosen]
            tags = [tag_names[number] for number in chosen]
            text = tagged_text(words, tags, scheme)
            spans = [
                span._asdict()
                | {
                    "text": " ".join(words[span.start : span.end]),
                    "confidence": round(float(confidence[span.start : span.end].mean()), 4),
                    "well_formed": span not in text.ill_formed,
                }
                for span in text.spans
            ]
            line = json.dumps({"source": source, "words": words, "spans": spans}, ensure_ascii=False)
            jsonl.write(f"{line}\n".encode())
            rows = "".join(f"{word}\t{tag}\n" for word, tag in zip(words, tags, strict=True))
            conll.write(f"{rows}\n".encode())
