"""Pairs gold and predicted files, sentence by sentence, whatever format each has."""

from dataclasses import replace
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import NamedTuple

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.findings import Findings
from workflow_lib.core.records import Record, Span, TaggedText
from workflow_lib.formats.base import DatasetSettings
from workflow_lib.formats.conll import ConllSettings
from workflow_lib.formats.entities import TagSettings
from workflow_lib.formats.reading import open_files
from workflow_lib.scoring.entities import Pair


class ReadFile(NamedTuple):
    path: Path
    settings: DatasetSettings
    records: list[Record]
    names: list[str]
    notes: list[str]

    def place(self, record: Record, word: int = 0) -> str:
        by_line = isinstance(self.settings, ConllSettings) and record.content.gaps is None
        return f"{self.names[record.file]}:{record.line + word * by_line}"

    def uses(self, *schemes: str) -> bool:
        return any(f": {scheme} tags in " in note for note in self.notes for scheme in schemes)


def read_file(path: Path, settings: DatasetSettings) -> ReadFile:
    reader, names = open_files(settings, path)
    records = list(reader.records())
    if errors := reader.findings.of("error"):
        raise ShardlineError("\n".join(map(str, errors)))
    return ReadFile(path, settings, records, names, reader.notes)


def pair_files(gold: ReadFile, predicted: ReadFile, warnings: Findings) -> list[Pair]:
    """By position. Words that differ give warnings; lengths that differ are an error."""
    # A system that opens its entities with I- has broken BIO, not switched to IOB1.
    settings = predicted.settings
    if gold.uses("BIO") and predicted.uses("IO", "IOB1") and isinstance(settings, TagSettings):
        predicted = read_file(predicted.path, settings.model_copy(update={"scheme": "BIO"}))

    pairs = []
    for number, (left, right) in enumerate(zip_longest(gold.records, predicted.records), start=1):
        unit = "word"
        if left and right and (left.content.gaps or right.content.gaps):  # no division into words is given
            left, right, unit = _by_character(left), _by_character(right), "character"
        if left is None or right is None or len(left.content.words) != len(right.content.words):
            raise ShardlineError(
                f"Sentence {number} differs in length: {_describe(gold, left, unit)}, but "
                f"{_describe(predicted, right, unit)}. Both files need the same sentences and words, in order."
            )
        for offset, (word, other) in enumerate(zip(left.content.words, right.content.words, strict=True)):
            if word != other:
                message = f"'{other}' is '{word}' at {gold.place(left, offset)}"
                warnings.warn(f"different {unit}", predicted.place(right, offset), message)
        pairs.append(Pair(left, right.content))
    return pairs


def _by_character(record: Record) -> Record:
    text = record.content
    words = ["".join(word.split()) for word in text.words]
    starts, characters = list(accumulate(map(len, words), initial=0)), list("".join(words))
    spans, ill_formed = (
        [Span(label, starts[start], starts[end]) for label, start, end in given]
        for given in (text.spans, text.ill_formed)
    )
    return replace(record, content=TaggedText(characters, spans, ill_formed, [""] * len(characters)))


def _describe(file: ReadFile, record: Record | None, unit: str) -> str:
    if record is None:
        return f"{file.path} has ended"
    return f"{file.place(record)} has {len(record.content.words):,} {unit}s"
