"""Sentences and their spans from a CoNLL file."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from workflow_lib.core.findings import Findings
from workflow_lib.core.units import plural
from workflow_lib.formats.base import Entry, Parsed, Reader
from workflow_lib.formats.conll import ConllSettings
from workflow_lib.formats.conll.dialect import Dialect, detect_dialect, split_cells
from workflow_lib.formats.conll.documents import DocumentFacts, is_comment, is_document_start
from workflow_lib.formats.entities import SENTENCES_FOR_DETECTION, GoldChecker
from workflow_lib.formats.text import read_lines


class Sentence(NamedTuple):
    lines: list[str]
    facts: dict[str, str]


class ConllReader(Reader[Sentence]):
    dialect: Dialect
    """Known once `entries` has given its first sentence."""

    def __init__(self, path: Path, name: str, settings: ConllSettings) -> None:
        super().__init__(path, name)
        self._settings = settings

    def entries(self) -> Iterator[Entry[Sentence]]:
        sentences = self._sentences()
        if first := list(islice(sentences, SENTENCES_FOR_DETECTION)):
            rows = [[split_cells(line) for line in sentence.raw.lines] for sentence in first]
            self.dialect = detect_dialect(rows, self._settings, f"{self.name}:{first[0].line}")
            yield from chain(first, sentences)

    def parse(self, entry: Entry[Sentence], findings: Findings) -> Parsed | None:
        dialect, rows = self.dialect, dict[int, list[str]]()
        is_whole = True
        for number, cells in enumerate(map(split_cells, entry.raw.lines), start=entry.line):
            if problem := self._problem(cells):
                findings.error(problem[0], f"{self.name}:{number}", problem[1])
                is_whole = False
            elif not dialect.spans_words(cells):
                rows[number] = cells
        words, tags = (
            [cells[column] for cells in rows.values()] for column in (dialect.word_column, dialect.tag_column)
        )
        numbers, checker = list(rows), GoldChecker(self._settings, findings)
        if is_whole and not rows:
            findings.error("missing word", f"{self.name}:{entry.line}", "is a sentence with no word of its own.")
        text = checker.from_tags(words, tags, dialect.scheme, lambda word: f"{self.name}:{numbers[word]}")
        return Parsed(text, entry.raw.facts) if text and rows and is_whole else None

    def describe(self) -> str:
        return str(self.dialect)

    def _sentences(self) -> Iterator[Entry[Sentence]]:
        start, lines, facts = 0, list[str](), DocumentFacts()
        for number, line in chain(read_lines(self.path, self.name, self._settings.encoding), [(0, "")]):
            is_marker = is_document_start(line) or line.startswith("#end document")
            if is_marker or not line.strip(" \t"):
                if lines:
                    yield Entry(start, Sentence(lines, facts.of_sentence(lines)))
                lines = []
                facts.note(line)
                self.counts["document marker"] += is_marker
            elif lines:
                lines.append(line)
            elif is_comment(line):
                facts.note(line)
                self.counts["comment"] += 1
            else:
                start, lines = number, [line]

    def _problem(self, cells: list[str]) -> tuple[str, str] | None:
        """The kind of fault in a line, and the message for it."""
        if len(cells) != self.dialect.columns:
            return "ragged columns", (
                f"has {plural(len(cells), 'column')} where the file has {self.dialect.columns}: {cells}. "
                "Give each word its tag, and separate columns with tabs if words hold spaces."
            )
        if not cells[self.dialect.word_column]:
            return "missing word", "has a tag but no word. Add the word, or delete the line."
        return None
