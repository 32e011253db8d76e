"""Words and their spans from a CoNLL file."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from workflow_lib.core.findings import Findings
from workflow_lib.core.formatting import format_count
from workflow_lib.formats.base import Entry, Parsed, Reader
from workflow_lib.formats.conll import ConllSettings
from workflow_lib.formats.conll.dialect import ConllDialect, detect_dialect, split_cells
from workflow_lib.formats.conll.sentences import Sentence, read_sentences
from workflow_lib.formats.entities import MAX_DETECTION_RECORDS, AnnotationValidator
from workflow_lib.formats.record_limits import RecordSizeLimiter
from workflow_lib.sources.text import read_lines

_CSV_QUOTED_WORD = re.compile(r'"(.*"".*|.*[,;].*)"')


class ConllReader(Reader[Sentence]):
    _dialect: ConllDialect

    def __init__(self, path: Path, name: str, settings: ConllSettings) -> None:
        super().__init__(path, name)
        self._settings = settings

    def entries(self) -> Iterator[Entry[Sentence]]:
        lines = read_lines(self.path, self.name, self._settings.encoding)
        sentences = read_sentences(
            RecordSizeLimiter(lines, self.name, "Put a blank line after each sentence."), self.counts
        )
        if first := list(islice(sentences, MAX_DETECTION_RECORDS)):
            rows = [[split_cells(line) for line in sentence.lines] for sentence in first]
            self._dialect = detect_dialect(rows, self._settings, f"{self.name}:{first[0].line}")
            self.scheme = self._dialect.scheme
            yield from (Entry(sentence.line, sentence) for sentence in chain(first, sentences))

    def parse(self, entry: Entry[Sentence], findings: Findings) -> Parsed | None:
        dialect, is_whole = self._dialect, True
        numbers, words, tags = list[int](), list[str](), list[str]()
        for number, cells in enumerate(map(split_cells, entry.raw.lines), start=entry.line):
            if problem := self._find_line_error(cells):
                findings.error(problem[0], f"{self.name}:{number}", problem[1])
                is_whole = False
            elif not (dialect.is_multiword_or_empty_node(cells) and len(entry.raw.lines) > 1):
                numbers.append(number)
                words.append(word := cells[dialect.word_column])
                tags.append(self._settings.normalize_tag(cells[dialect.tag_column]))
                if word[0] == '"' and _CSV_QUOTED_WORD.fullmatch(word):
                    message = f"{word} is read with its quotes. If a spreadsheet added them, save without quoting."
                    findings.warn("quoted word", f"{self.name}:{number}", message)
        checker = AnnotationValidator(self._settings, findings)
        text = checker.parse_tags(words, tags, dialect.scheme, lambda word: f"{self.name}:{numbers[word]}")
        return Parsed(text, entry.raw.metadata) if text and is_whole else None

    def describe(self) -> str:
        return str(self._dialect)

    def _find_line_error(self, cells: list[str]) -> tuple[str, str] | None:
        """The kind of fault in a line, and the message for it."""
        if len(cells) != self._dialect.num_columns:
            return "ragged columns", (
                f"has {format_count(len(cells), 'column')} where the file has {self._dialect.num_columns}: {cells}. "
                "Give each word its tag, and separate columns with tabs if words hold spaces."
            )
        if not cells[self._dialect.word_column]:
            return "missing word", "has a tag but no word. Add the word, or delete the line."
        return None
