"""Scores an ONNX export with the script that it ships with."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from workflow_lib.core.records import Record
from workflow_lib.core.tagged_text import Span
from workflow_lib.inference.onnx import predict
from workflow_lib.scoring.entities import compute_entity_metrics, pair_prediction


def score_export(folder: Path, records: Sequence[Record]) -> tuple[str, float]:
    """Returns the name and the value of the task's primary metric on the records."""
    model, contents = predict.load(folder), [record.content for record in records]
    if isinstance(model, predict.Classifier):
        pairs = (filter(None, (content.text, content.text_pair)) for content in contents)
        answers = model(["\t".join(text.replace("\t", " ") for text in pair) for pair in pairs])
        return "accuracy", fmean(a["label"] == content.label for a, content in zip(answers, contents, strict=True))
    sentences = [list(zip(text.words, map(bool, text.leading_whitespace), strict=True)) for text in contents]
    found = ([Span(label, start, end) for start, end, label in each] for each in model.tag_words(sentences))
    predicted = (replace(text, spans=spans, ill_formed=[]) for text, spans in zip(contents, found, strict=True))
    return "F1", compute_entity_metrics(map(pair_prediction, records, predicted))["lenient"]["f1"]
