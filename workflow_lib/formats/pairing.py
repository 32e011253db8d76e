"""Reads gold and predicted entity files, in any format, and pairs their sentences."""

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
from workflow_lib.scoring.entities import EntityPrediction, pair_prediction
from workflow_lib.shards.manifest import MANIFEST_FILE, Manifest
from workflow_lib.shards.tars import read_split
from workflow_lib.tagging.schemes import BIO, TagScheme


class EntityFile(NamedTuple):
    """The records of a gold or predicted file or folder, with what its reader detected and reported."""

    path: Path
    records: list[Record]
    file_names: list[str]
    """The name of each raw file, by `Record.file_index`."""
    notes: list[str]
    """Lines for the user on what the reader detected, such as columns and tag scheme."""
    findings: Findings
    """The reader's errors and warnings."""
    schemes: set[TagScheme]
    """The tag schemes, such as BIO, that the files use. It is empty for shards, and for entities given as spans."""
    one_word_per_line: bool = False
    """Whether the files are CoNLL, so that a message can name a word's own line."""

    def format_location(self, record: Record[TaggedText], word_index: int = 0) -> str:
        """Returns `file:line` for a record, or for one of its words if the file has one word per line."""
        offset = word_index if self.one_word_per_line and not record.content.gaps else 0
        return f"{self.file_names[record.file_index]}:{record.line + offset}"

    def raise_on_errors(self, hint: str = "") -> Self:
        """Returns self. Raises if the reader found errors, which `hint` follows, or the records are not entities."""
        if errors := self.findings.with_severity("error"):
            raise ShardlineError("\n".join([*map(str, errors), *filter(None, [hint])]))
        if self.records and not isinstance(self.records[0].content, TaggedText):
            kind = self.records[0].content.display_name
            raise ShardlineError(f"{self.path} holds {kind}, not entities. If it does hold entities, give --format.")
        return self


def read_shards_as_entities(folder: Path) -> EntityFile:
    """Reads all records of a split's folder of shards."""
    names = [source.name for source in Manifest.read(folder / MANIFEST_FILE).sources]
    return EntityFile(folder, list(read_split(folder)), names, [], Findings(), set())


def read_entity_file(path: Path, settings: DatasetSettings) -> EntityFile:
    """Reads all records of a raw file, a folder of raw files, or a split's folder of shards."""
    if (path / MANIFEST_FILE).is_file():
        return read_shards_as_entities(path)
    if isinstance(settings, RowSettings):
        settings = settings.model_copy(update={"holds": "entities"})
    reader, names = open_raw_source(settings, path)
    records, is_conll = list(reader.iter_records()), isinstance(settings, ConllSettings)
    return EntityFile(path, records, names, reader.notes, reader.findings, reader.schemes, is_conll)


def read_prediction_file(path: Path, settings: DatasetSettings, gold: EntityFile) -> EntityFile:
    """Reads predictions, in the gold file's tag scheme if their tags are valid in that scheme.

    A system that leaves some entities unclosed has not changed its scheme, though detection may say so.
    """
    predicted = read_entity_file(path, settings)
    is_detected = isinstance(settings, TagSettings) and not settings.scheme
    if not is_detected or len(gold.schemes) != 1 or predicted.schemes <= gold.schemes:
        return predicted
    (scheme,) = gold.schemes
    if predicted.schemes == {BIO} and not predicted.findings.with_severity("error"):
        message = f"has BIO tags, and the gold {scheme.name}. If it was meant to be {scheme.name}, set its `scheme`."
        predicted.findings.warn("other scheme", str(path), message)
        return predicted
    in_gold_scheme = read_entity_file(path, settings.model_copy(update={"scheme": scheme.name}))
    return predicted if in_gold_scheme.findings.with_severity("error") else in_gold_scheme


def pair_sentences(gold: EntityFile, predicted: EntityFile) -> list[EntityPrediction]:
    """Pairs sentences by position. Raises if their lengths differ, and warns in `predicted` of words that differ."""
    pairs = []
    for number, (left, right) in enumerate(zip_longest(gold.records, predicted.records), start=1):
        unit = "word"
        if left and right and (left.content.gaps or right.content.gaps):  # running text has no given word boundaries
            left, right, unit = _split_into_characters(left), _split_into_characters(right), "character"
        if left is None or right is None or len(left.content.words) != len(right.content.words):
            lengths = f"{_describe_length(gold, left, unit)}, but {_describe_length(predicted, right, unit)}"
            hint = "Both files need the same sentences and words, in order."
            raise ShardlineError(f"Sentence {number} differs in length: {lengths}. {hint}")
        for index, (gold_word, word) in enumerate(zip(left.content.words, right.content.words, strict=True)):
            if word != gold_word:
                message = f"'{word}' is '{gold_word}' at {gold.format_location(left, index)}"
                predicted.findings.warn(f"different {unit}", predicted.format_location(right, index), message)
        pairs.append(pair_prediction(left, right.content))
    return pairs


def _split_into_characters(record: Record[TaggedText]) -> Record[TaggedText]:
    """Returns the record with each character that is not white space as a word."""
    words = ["".join(word.split()) for word in record.content.words]
    starts, characters = list(accumulate(map(len, words), initial=0)), list("".join(words))
    spans, ill_formed, unknown = (
        [Span(label, starts[start], starts[end]) for label, start, end in each]
        for each in (record.content.spans, record.content.ill_formed, record.content.unknown)
    )
    return replace(record, content=TaggedText(characters, spans, ill_formed, [""] * len(characters), unknown))


def _describe_length(file: EntityFile, record: Record[TaggedText] | None, unit: str) -> str:
    if record is None:
        return f"{file.path} has ended"
    return f"{file.format_location(record)} has {len(record.content.words):,} {unit}s"
