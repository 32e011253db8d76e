"""Reads a brat document into one record per line. Lines that an entity spans are joined into one record."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from workflow_lib.core.findings import Findings
from workflow_lib.core.tagged_text import Span
from workflow_lib.formats.base import DOCUMENT_KEY, EMPTY_RECORD, Entry, Parsed, Reader
from workflow_lib.formats.brat import ANN_SUFFIX, TEXT_SUFFIX, BratSettings
from workflow_lib.formats.entities import AnnotationValidator
from workflow_lib.formats.offsets import Mention, from_utf16
from workflow_lib.formats.record_limits import read_record_lines
from workflow_lib.sources.text import UnreadableFileError, read_lines

_ENTITY = re.compile(r"T\S*\s+(\S+) +(\d{1,12} +\d{1,12}(?: *; *\d{1,12} +\d{1,12})*)(?:\s+(.*))?")
_OTHER_ANNOTATION = re.compile(r"([REAMN]\d+|#\d*|\*)\s")
_LINE = re.compile(r"[^\r\n]*(\r\n|\r|\n|$)")


class Annotation(NamedTuple):
    """One entity line of an `.ann` file."""

    label: str
    fragments: list[tuple[int, int]]
    """The start and exclusive end of each fragment, as character offsets in the document."""
    surface: str
    """The text that the line says the entity covers."""
    place: str
    """The line's location, for messages."""

    def get_covered_text(self, text: str) -> str:
        """Returns the fragments of `text` at the offsets, joined by spaces."""
        return " ".join(text[start:end] for start, end in self.fragments)

    def matches_text(self, text: str) -> bool:
        """Returns whether the offsets lie within `text` and cover `surface` there, white space aside."""
        is_inside = all(end <= len(text) for _, end in self.fragments)
        return is_inside and self.get_covered_text(text).split() == self.surface.split()


class Passage(NamedTuple):
    """The lines of one record, their character offset in the document, and the entities in them."""

    text: str
    offset: int
    annotations: list[Annotation]
    """The entities in `text`. Their offsets count from the start of the document, not of the passage."""


class BratReader(Reader[Passage]):
    """Reads one `.txt` file with the entities of its `.ann` file. Relations, events and notes are only counted.

    `name` is the file's name in messages, and `counts` tallies what was skipped or treated specially, by a noun.
    """

    def __init__(self, path: Path, name: str, settings: BratSettings) -> None:
        super().__init__(path, name)
        self._settings = settings

    def entries(self) -> Iterator[Entry[Passage]]:
        """Yields a passage for each non-blank line or run of joined lines. Raises if offsets do not fit the text."""
        if self.path.suffix != TEXT_SUFFIX:
            raise UnreadableFileError(self.name, "is not a local .txt file. Name the folder with the documents.")
        annotations = list(self._read_annotations())
        text, annotations = self._read_text_matching_offsets(annotations)
        pending = [_merge_adjacent_fragments(annotation, text) for annotation in annotations]
        pending.sort(key=lambda annotation: annotation.fragments)
        self.counts["discontinuous span"] = sum(len(annotation.fragments) > 1 for annotation in pending)
        self.counts[EMPTY_RECORD] = int(not text.strip())
        first_line, start, current = 1, 0, list[Annotation]()
        for number, line in enumerate(_LINE.finditer(text), start=1):
            while pending and pending[0].fragments[0][0] < line.end():
                current.append(pending.pop(0))
            if all(annotation.fragments[-1][1] <= line.end() for annotation in current):
                if current or text[start : line.end()].strip():
                    yield Entry(first_line, Passage(text[start : line.end()], start, current))
                first_line, start, current = number + 1, line.end(), []

    def parse(self, entry: Entry[Passage], findings: Findings) -> Parsed | None:
        """Returns a passage's words and entities, with the file's stem as its document, or None after an error."""
        passage, policy, mentions = entry.raw, self._settings.discontinuous, list[Mention]()
        for label, fragments, surface, place in passage.annotations:
            if len(fragments) > 1:
                fault = f"the {label} '{surface}' is in {len(fragments)} pieces."
                if policy == "fail":
                    findings.error("discontinuous span", place, f"{fault} Set `discontinuous` to fragments or enclose.")
                    return None
                outcome = "Each is read as an entity." if policy == "fragments" else "Read with all between them."
                findings.warn("discontinuous span", place, f"{fault} {outcome}")
            extents = fragments if policy == "fragments" else [(fragments[0][0], fragments[-1][1])]
            spans = (Span(label, start - passage.offset, end - passage.offset) for start, end in extents)
            # Discontinuous entities often share a fragment, as in "breast and ovarian cancer".
            seen = {mention.span for mention in mentions} if len(fragments) > 1 else set()
            mentions += [Mention(span, place) for span in spans if span not in seen]
        text = AnnotationValidator(self._settings, findings).parse_char_spans(passage.text, mentions)
        return Parsed(text, {DOCUMENT_KEY: self.path.stem}) if text else None

    def describe(self) -> str:
        """Returns a fixed phrase that names the format, for messages."""
        return "brat standoff, a record a line"

    def _read_annotations(self) -> Iterator[Annotation]:
        name = self.name.removesuffix(TEXT_SUFFIX) + ANN_SUFFIX
        for number, line in read_lines(self.path.with_suffix(ANN_SUFFIX), name, self._settings.encoding):
            place = f"{name}:{number}"
            if entity := _ENTITY.fullmatch(line.strip()):
                fragments = [(int(start), int(end)) for start, end in map(str.split, entity[2].split(";"))]
                yield Annotation(entity[1], fragments, entity[3] or "", place)
            elif _OTHER_ANNOTATION.match(line.lstrip()):
                self.counts["other annotation"] += 1
            elif line.strip():
                raise UnreadableFileError(place, "is not a brat annotation, such as `T1<tab>PER 0 3<tab>Ana`.")

    def _read_text_matching_offsets(self, annotations: list[Annotation]) -> tuple[str, list[Annotation]]:
        """Returns the document with the line ends and byte-order mark that it had when it was annotated.

        Offsets count both, and either may have changed since. The variant that all surface texts match is chosen.
        The annotations are returned too, converted to characters if they match only as UTF-16 units.
        """
        lines = "".join(f"{line}\n" for line in read_record_lines(self.path, self.name, self._settings.encoding))
        with self.path.open(encoding=self._settings.encoding, errors="replace", newline="") as file:
            variants = [lines, lines.replace("\n", "\r\n"), file.read().replace("\ufeff", "", 1)]
        variants += [f" {variant}" for variant in variants]  # the space stands for a byte-order mark
        readings = [(variant, annotations) for variant in variants]
        if not lines.isascii():
            readings += [(variant, _convert_from_utf16(variant, annotations)) for variant in variants]
        text, annotations = max(readings, key=lambda pair: sum(each.matches_text(pair[0]) for each in pair[1]))
        if wrong := [annotation for annotation in annotations if not annotation.matches_text(text)]:
            message = f"its offsets cover '{wrong[0].get_covered_text(text)}' in {self.name}, not '{wrong[0].surface}'"
            message += f" ({len(wrong)} of {len(annotations)} entities do not fit)."
            raise UnreadableFileError(wrong[0].place, f"{message} Restore the annotated text, or correct the offsets.")
        return text, annotations


def _convert_from_utf16(text: str, annotations: list[Annotation]) -> list[Annotation]:
    edges = iter(from_utf16(text, (edge for each in annotations for fragment in each.fragments for edge in fragment)))
    return [each._replace(fragments=[(next(edges), next(edges)) for _ in each.fragments]) for each in annotations]


def _merge_adjacent_fragments(annotation: Annotation, text: str) -> Annotation:
    """Joins fragments that only white space separates, since brat also splits an entity at a line break."""
    fragments: list[tuple[int, int]] = []
    for start, end in sorted(annotation.fragments):
        if not fragments or text[fragments[-1][1] : start].strip():
            fragments.append((start, end))
        else:
            fragments[-1] = (fragments[-1][0], max(end, fragments[-1][1]))
    return annotation._replace(fragments=fragments)
