"""Reads a CoNLL file into one record of words and entities per sentence."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from workflow_lib.core.findings import Findings
from workflow_lib.core.formatting import format_count
from workflow_lib.formats.base import Entry, Parsed, Reader
from workflow_lib.formats.conll import ConllSettings
from workflow_lib.formats.conll.dialect import ConllDialect, detect_dialect
from workflow_lib.formats.conll.sentences import Sentence, read_sentences
from workflow_lib.formats.entities import MAX_DETECTION_RECORDS, AnnotationValidator
from workflow_lib.formats.record_limits import RecordSizeLimiter
from workflow_lib.sources.text import UnreadableFileError

_WEBANNO_TOKEN = re.compile(r"\d+-1\t\d+-\d+\t")
_CSV_QUOTED_WORD = re.compile(r'"(.*"".*|.*[,;].*)"')


class ConllReader(Reader[Sentence]):
    """Reads one CoNLL file, whose columns and tag scheme it detects from the first sentences.

    `scheme` is that tag scheme, such as BIO, once `entries` has yielded a sentence. `name` is the file's name in
    messages, and `counts` tallies the lines that were skipped or treated specially, by a noun.
    """

    _dialect: ConllDialect

    def __init__(self, path: Path, name: str, settings: ConllSettings) -> None:
        super().__init__(path, name)
        self._settings = settings

    def entries(self) -> Iterator[Entry[Sentence]]:
        """Yields each sentence's unparsed lines, after detecting the columns and tag scheme from the first ones."""
        hint = "Put a blank line after each sentence."
        sentences = read_sentences(RecordSizeLimiter(self.path, self.name, self._settings.encoding, hint), self.counts)
        if first := list(islice(sentences, MAX_DETECTION_RECORDS)):
            if _WEBANNO_TOKEN.match(first[0].lines[0]):
                raise UnreadableFileError(self.name, "is WebAnno TSV 3, and not CoNLL. Set `format: webanno`.")
            if self._settings.unlabelled and all(len(line.split()) == 1 for each in first for line in each.lines):
                first, sentences = list(map(_add_outside_tags, first)), map(_add_outside_tags, sentences)
            self._dialect = detect_dialect(
                [sentence.lines for sentence in first], self._settings, f"{self.name}:{first[0].line}"
            )
            self.scheme = self._dialect.scheme
            yield from (Entry(sentence.line, sentence) for sentence in chain(first, sentences))

    def parse(self, entry: Entry[Sentence], findings: Findings) -> Parsed | None:
        """Returns a sentence's words, entities and metadata, or None after adding its errors to `findings`."""
        dialect, is_valid = self._dialect, True
        line_numbers, words, tags = list[int](), list[str](), list[str]()
        for number, cells in enumerate(map(dialect.split_line, entry.raw.lines), start=entry.line):
            if len(cells) != dialect.num_columns:
                message = f"has {format_count(len(cells), 'column')} where the file has {dialect.num_columns}: {cells}."
                hint = "Give each word its tag, and separate columns with tabs if words hold spaces."
                findings.error("ragged columns", f"{self.name}:{number}", f"{message} {hint}")
                is_valid = False
            elif not (dialect.is_multiword_or_empty_node(cells) and len(entry.raw.lines) > 1):
                line_numbers.append(number)
                words.append(word := cells[dialect.word_column])
                tags.append(self._settings.normalize_tag(cells[dialect.tag_column]))
                if word[:1] == '"' and _CSV_QUOTED_WORD.fullmatch(word):
                    message = f"{word} is read with its quotes. If a spreadsheet added them, save without quoting."
                    findings.warn("quoted word", f"{self.name}:{number}", message)
        validator = AnnotationValidator(self._settings, findings)
        text = validator.parse_tags(words, tags, dialect.scheme, lambda index: f"{self.name}:{line_numbers[index]}")
        return Parsed(text, entry.raw.metadata) if text and is_valid else None

    def describe(self) -> str:
        """Returns a phrase on the detected columns and tag scheme."""
        return str(self._dialect)


def _add_outside_tags(sentence: Sentence) -> Sentence:
    return sentence._replace(lines=[f"{line.strip()}\tO" for line in sentence.lines])
