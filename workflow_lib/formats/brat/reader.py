"""A record for each line of a brat document. Lines that an entity joins stay together."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from workflow_lib.core.findings import Findings
from workflow_lib.core.tagged_text import Span
from workflow_lib.formats.base import DOCUMENT_KEY, EMPTY_RECORD, Entry, Parsed, Reader
from workflow_lib.formats.brat import ANN_SUFFIX, TEXT_SUFFIX, BratSettings
from workflow_lib.formats.entities import AnnotationValidator, Mention
from workflow_lib.formats.record_limits import read_record_lines
from workflow_lib.sources.text import UnreadableFileError, read_lines

_ENTITY = re.compile(r"T\S*\s+(\S+) +(\d{1,12} +\d{1,12}(?: *; *\d{1,12} +\d{1,12})*)(?:\s+(.*))?")
_OTHER_ANNOTATION = re.compile(r"([REAMN]\d+|#\d*|\*)\s")
_LINE = re.compile(r"[^\r\n]*(\r\n|\r|\n|$)")


class Annotation(NamedTuple):
    label: str
    fragments: list[tuple[int, int]]
    surface: str
    place: str

    def matches_text(self, text: str) -> bool:
        covered = " ".join(text[start:end] for start, end in self.fragments)
        return max(end for _, end in self.fragments) <= len(text) and covered.split() == self.surface.split()


class Passage(NamedTuple):
    text: str
    offset: int
    annotations: list[Annotation]


class BratReader(Reader[Passage]):
    def __init__(self, path: Path, name: str, settings: BratSettings) -> None:
        super().__init__(path, name)
        self._settings = settings

    def entries(self) -> Iterator[Entry[Passage]]:
        if self.path.suffix != TEXT_SUFFIX:
            raise UnreadableFileError(
                self.name, f"is not a {TEXT_SUFFIX} file on this machine. Name the folder with the documents."
            )
        annotations = list(self._read_annotations())
        text = self._read_text_matching_offsets(annotations)
        waiting = sorted(
            (self._merge_adjacent_fragments(annotation, text) for annotation in annotations),
            key=lambda one: one.fragments,
        )
        self.counts["discontinuous span"] = sum(len(annotation.fragments) > 1 for annotation in waiting)
        self.counts[EMPTY_RECORD] = int(not text.strip())
        first, start, own = 1, 0, list[Annotation]()
        for number, line in enumerate(_LINE.finditer(text), start=1):
            while waiting and waiting[0].fragments[0][0] < line.end():
                own.append(waiting.pop(0))
            if all(annotation.fragments[-1][1] <= line.end() for annotation in own):
                if own or text[start : line.end()].strip():
                    yield Entry(first, Passage(text[start : line.end()], start, own))
                first, start, own = number + 1, line.end(), []

    def parse(self, entry: Entry[Passage], findings: Findings) -> Parsed | None:
        passage, policy, mentions = entry.raw, self._settings.discontinuous, list[Mention]()
        for label, fragments, surface, place in passage.annotations:
            if len(fragments) > 1:
                fault = f"the {label} '{surface}' is in {len(fragments)} pieces."
                if policy == "fail":
                    findings.error("discontinuous span", place, f"{fault} Set `discontinuous` to fragments or enclose.")
                    return None
                outcome = "Each is read as an entity." if policy == "fragments" else "Read with all between them."
                findings.warn("discontinuous span", place, f"{fault} {outcome}")
            pieces = fragments if policy == "fragments" else [(fragments[0][0], fragments[-1][1])]
            spans = (Span(label, start - passage.offset, end - passage.offset) for start, end in pieces)
            # Discontinuous entities often share a piece, as in "breast and ovarian cancer".
            known = {mention.span for mention in mentions} if len(fragments) > 1 else set()
            mentions += [Mention(span, place) for span in spans if span not in known]
        text = AnnotationValidator(self._settings, findings).parse_char_spans(passage.text, mentions)
        return Parsed(text, {DOCUMENT_KEY: self.path.stem}) if text else None

    def describe(self) -> str:
        return "brat standoff, a record a line"

    def _read_annotations(self) -> Iterator[Annotation]:
        name = self.name.removesuffix(TEXT_SUFFIX) + ANN_SUFFIX
        for number, line in read_lines(self.path.with_suffix(ANN_SUFFIX), name, self._settings.encoding):
            if entity := _ENTITY.fullmatch(line.strip()):
                fragments = [(int(start), int(end)) for start, end in map(str.split, entity[2].split(";"))]
                yield Annotation(entity[1], fragments, entity[3] or "", f"{name}:{number}")
            elif _OTHER_ANNOTATION.match(line.lstrip()):
                self.counts["other annotation"] += 1
            elif line.strip():
                raise UnreadableFileError(
                    f"{name}:{number}", "is not a brat annotation, such as `T1<tab>PER 0 3<tab>Ana`."
                )

    def _read_text_matching_offsets(self, annotations: list[Annotation]) -> str:
        """Offsets count line ends and a byte-order mark as they were then. Each entity's own text says how that was."""
        lines = "".join(f"{line}\n" for line in read_record_lines(self.path, self.name, self._settings.encoding))
        with self.path.open(encoding=self._settings.encoding, errors="replace", newline="") as file:
            forms = [lines, lines.replace("\n", "\r\n"), file.read().replace("\ufeff", "", 1)]
        forms += [f" {form}" for form in forms]
        misfits = [[annotation for annotation in annotations if not annotation.matches_text(form)] for form in forms]
        text, wrong = min(zip(forms, misfits, strict=True), key=lambda tried: len(tried[1]))
        if wrong:
            covered = " ".join(text[start:end] for start, end in wrong[0].fragments)
            raise UnreadableFileError(
                wrong[0].place,
                f"its offsets cover '{covered}' in {self.name}, not '{wrong[0].surface}' ({len(wrong)} of "
                f"{len(annotations)} entities do not fit). Restore the text that was annotated, or correct them.",
            )
        return text

    @staticmethod
    def _merge_adjacent_fragments(annotation: Annotation, text: str) -> Annotation:
        """brat also cuts an entity at a line break, which leaves no gap in it."""
        first, *others = sorted(annotation.fragments)
        fragments = [first]
        for start, end in others:
            if text[fragments[-1][1] : start].strip():
                fragments.append((start, end))
            else:
                fragments[-1] = (fragments[-1][0], max(end, fragments[-1][1]))
        return annotation._replace(fragments=fragments)
