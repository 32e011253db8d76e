"""Sentences and their spans from a CoNLL file."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from workflow_lib.core.errors import suggest
from workflow_lib.core.findings import Findings, Severity
from workflow_lib.core.records import TaggedText
from workflow_lib.core.units import plural
from workflow_lib.formats.base import Entry, Reader
from workflow_lib.formats.conll import ConllSettings
from workflow_lib.formats.conll.dialect import Dialect, detect_dialect, is_comment, split_cells
from workflow_lib.formats.text import read_lines
from workflow_lib.tagging.schemes import OUTSIDE, is_tag
from workflow_lib.tagging.spans import tagged_text

SENTENCES_FOR_DETECTION = 5_000


class ConllReader(Reader[list[str]]):
    dialect: Dialect
    """Known once `entries` has given its first sentence."""

    def __init__(self, path: Path, name: str, settings: ConllSettings) -> None:
        super().__init__(path, name)
        self._settings = settings
        self._comments = 0

    def entries(self) -> Iterator[Entry[list[str]]]:
        sentences = self._sentences()
        if first := list(islice(sentences, SENTENCES_FOR_DETECTION)):
            rows = [[split_cells(line) for line in sentence.raw] for sentence in first]
            self.dialect = detect_dialect(rows, self._settings, f"{self.name}:{first[0].line}")
            yield from chain(first, sentences)

    def parse(self, entry: Entry[list[str]], findings: Findings) -> TaggedText | None:
        words, tags = [], []
        for number, line in enumerate(entry.raw, start=entry.line):
            cells = split_cells(line)
            if problem := self._problem(cells):
                findings.error(problem[0], f"{self.name}:{number}", problem[1])
            else:
                words.append(cells[self.dialect.word_column])
                tags.append(cells[self.dialect.tag_column])
        if len(words) < len(entry.raw):
            return None

        text = tagged_text(words, tags, self.dialect.scheme)
        severity: Severity = "error" if self._settings.ill_formed == "fail" else "warning"
        for label, start, end in text.ill_formed:
            outcome = "Correct it, or set `ill_formed: repair`." if severity == "error" else f"Read as one {label}."
            message = f"'{' '.join(tags[start:end])}' is not a whole {self.dialect.scheme.name} entity. {outcome}"
            findings.add(severity, "ill-formed entity", f"{self.name}:{entry.line + start}", message)
        return text

    def describe(self) -> str:
        return f"{self.dialect}, {plural(self._comments, 'comment')}" if self._comments else str(self.dialect)

    def _sentences(self) -> Iterator[Entry[list[str]]]:
        self._comments = 0
        start, lines = 0, list[str]()
        for number, line in read_lines(self.path, self.name, self._settings.encoding):
            if not line.strip(" \t") or line.startswith("-DOCSTART-"):
                if lines:
                    yield Entry(start, lines)
                lines = []
            elif lines:
                lines.append(line)
            elif is_comment(line):
                self._comments += 1
            else:
                start, lines = number, [line]
        if lines:
            yield Entry(start, lines)

    def _problem(self, cells: list[str]) -> tuple[str, str] | None:
        """The kind of fault in a line, and the message for it."""
        dialect, labels = self.dialect, self._settings.labels
        if len(cells) != dialect.columns:
            return "ragged columns", (
                f"has {plural(len(cells), 'column')} where the file has {dialect.columns}: {cells}. "
                "Give each word its tag, and separate columns with tabs if words hold spaces."
            )
        if not cells[dialect.word_column]:
            return "missing word", "has a tag but no word. Add the word, or delete the line."
        tag = cells[dialect.tag_column]
        if tag == OUTSIDE:
            return None
        if not is_tag(tag) or tag[0] not in dialect.scheme.prefixes:
            forms = ", ".join(f"{prefix}-TYPE" for prefix in sorted(dialect.scheme.prefixes))
            return "unknown tag", (
                f"'{tag}' is not a {dialect.scheme.name} tag ({forms} or O). "
                "Correct it, or set `scheme` or `tag_column`."
            )
        if labels is not None and tag[2:] not in labels:
            return (
                "unknown tag",
                f"'{tag[2:]}' is not among the dataset's `labels`. {suggest(tag[2:], labels)}",
            )
        return None
