"""Pairs a gold and a predicted CoNLL file, sentence by sentence."""

from itertools import zip_longest
from pathlib import Path

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.findings import Findings
from workflow_lib.core.records import TaggedText
from workflow_lib.core.units import plural
from workflow_lib.formats.base import UnreadableFile
from workflow_lib.formats.conll import ConllSettings
from workflow_lib.formats.conll.reader import ConllReader
from workflow_lib.tagging.schemes import BIO, Scheme

Sentence = tuple[int, TaggedText]


def pair_files(
    gold: Path, predicted: Path, settings: ConllSettings, warnings: Findings
) -> list[tuple[TaggedText, TaggedText]]:
    """By position. Words that differ give warnings; lengths that differ are an error."""
    expected, gold_scheme = _read(gold, settings)
    found, scheme = _read(predicted, settings)
    # A system that opens its entities with I- has broken BIO, not switched to IOB1.
    if gold_scheme == BIO and scheme.name in ("IO", "IOB1"):
        found, _ = _read(predicted, settings.model_copy(update={"scheme": BIO.name}))

    pairs = []
    for number, (left, right) in enumerate(zip_longest(expected, found), start=1):
        if left is None or right is None or len(left[1].words) != len(right[1].words):
            raise ShardlineError(
                f"Sentence {number} differs in length: {_describe(gold, left)}, but "
                f"{_describe(predicted, right)}. Both files need the same sentences and words, in order."
            )
        for offset, (word, other) in enumerate(zip(left[1].words, right[1].words, strict=True)):
            if word != other:
                message = f"'{other}' is '{word}' at {gold}:{left[0] + offset}"
                warnings.warn("different word", f"{predicted}:{right[0] + offset}", message)
        pairs.append((left[1], right[1]))
    return pairs


def _read(path: Path, settings: ConllSettings) -> tuple[list[Sentence], Scheme]:
    reader, findings = ConllReader(path, str(path), settings), Findings()
    try:
        sentences = [(entry.line, text) for entry in reader.entries() if (text := reader.parse(entry, findings))]
    except UnreadableFile as error:
        raise ShardlineError(str(error)) from error
    if errors := findings.of("error"):
        raise ShardlineError("\n".join(map(str, errors)))
    if not sentences:
        raise ShardlineError(f"{path} holds no sentences.")
    return sentences, reader.dialect.scheme


def _describe(path: Path, sentence: Sentence | None) -> str:
    if sentence is None:
        return f"{path} has ended"
    return f"{path}:{sentence[0]} has {plural(len(sentence[1].words), 'word')}"
