"""Pairs gold and predicted files, sentence by sentence, whatever format each has."""

from dataclasses import replace
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import NamedTuple, Self

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.findings import Findings
from workflow_lib.core.records import Record
from workflow_lib.core.tagged_text import Span, TaggedText
from workflow_lib.formats.base import DatasetSettings
from workflow_lib.formats.conll import ConllSettings
from workflow_lib.formats.entities import TagSettings
from workflow_lib.formats.rows import RowSettings
from workflow_lib.formats.split_reader import open_raw_source
from workflow_lib.scoring.entities import EntityPrediction
from workflow_lib.shards.manifest import MANIFEST_FILE, Manifest
from workflow_lib.shards.tars import read_split
from workflow_lib.tagging.schemes import BIO, TagScheme


class EntityFile(NamedTuple):
    path: Path
    records: list[Record]
    file_names: list[str]
    notes: list[str]
    findings: Findings
    schemes: set[TagScheme]
    one_word_per_line: bool = False

    def format_location(self, record: Record, word_index: int = 0) -> str:
        return f"{self.file_names[record.file_index]}:{record.line + word_index * (self.one_word_per_line and not record.content.gaps)}"

    def raise_on_errors(self, hint: str = "") -> Self:
        if errors := self.findings.with_severity("error"):
            raise ShardlineError("\n".join([*map(str, errors), *filter(None, [hint])]))
        if self.records and not isinstance(held := self.records[0].content, TaggedText):
            raise ShardlineError(f"{self.path} holds {held.display_name}, not entities. If it does, give its --format.")
        return self


def read_entity_file(path: Path, settings: DatasetSettings) -> EntityFile:
    """Raw files, or a split's folder of shards."""
    if (path / MANIFEST_FILE).is_file():
        names = [source.name for source in Manifest.read(path / MANIFEST_FILE).sources]
        return EntityFile(path, list(read_split(path)), names, [], Findings(), set())
    if isinstance(settings, RowSettings):
        settings = settings.model_copy(update={"holds": "entities"})
    reader, names = open_raw_source(settings, path)
    records = list(reader.iter_records())
    by_line = isinstance(settings, ConllSettings)
    return EntityFile(path, records, names, reader.notes, reader.findings, reader.schemes, by_line)


def read_prediction_file(path: Path, settings: DatasetSettings, gold: EntityFile) -> EntityFile:
    """In the gold's scheme where its tags fit that: a system that leaves entities open has not changed scheme."""
    found = read_entity_file(path, settings)
    if (
        not isinstance(settings, TagSettings)
        or settings.scheme
        or len(gold.schemes) != 1
        or found.schemes <= gold.schemes
    ):
        return found
    (scheme,) = gold.schemes
    if found.schemes == {BIO} and not found.findings.with_severity("error"):
        message = f"has BIO tags, and the gold {scheme.name}. If it was meant to be {scheme.name}, set its `scheme`."
        found.findings.warn("other scheme", str(path), message)
        return found
    alike = read_entity_file(path, settings.model_copy(update={"scheme": scheme.name}))
    return found if alike.findings.with_severity("error") else alike


def pair_sentences(gold: EntityFile, predicted: EntityFile) -> list[EntityPrediction]:
    """By position. Words that differ add to the prediction's warnings; lengths that differ are an error."""
    pairs = []
    for number, (left, right) in enumerate(zip_longest(gold.records, predicted.records), start=1):
        unit = "word"
        if left and right and (left.content.gaps or right.content.gaps):  # no division into words is given
            left, right, unit = _split_into_characters(left), _split_into_characters(right), "character"
        if left is None or right is None or len(left.content.words) != len(right.content.words):
            raise ShardlineError(
                f"Sentence {number} differs in length: {_describe_length(gold, left, unit)}, but "
                f"{_describe_length(predicted, right, unit)}. Both files need the same sentences and words, in order."
            )
        for offset, (word, other) in enumerate(zip(left.content.words, right.content.words, strict=True)):
            if word != other:
                message = f"'{other}' is '{word}' at {gold.format_location(left, offset)}"
                predicted.findings.warn(f"different {unit}", predicted.format_location(right, offset), message)
        pairs.append(EntityPrediction(left, right.content))
    return pairs


def _split_into_characters(record: Record) -> Record:
    text = record.content
    words = ["".join(word.split()) for word in text.words]
    starts, characters = list(accumulate(map(len, words), initial=0)), list("".join(words))
    spans, ill_formed = (
        [Span(label, starts[start], starts[end]) for label, start, end in given]
        for given in (text.spans, text.ill_formed)
    )
    return replace(record, content=TaggedText(characters, spans, ill_formed, [""] * len(characters)))


def _describe_length(file: EntityFile, record: Record | None, unit: str) -> str:
    if record is None:
        return f"{file.path} has ended"
    return f"{file.format_location(record)} has {len(record.content.words):,} {unit}s"
