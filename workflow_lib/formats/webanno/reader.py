"""Reads the spans of one layer from a WebAnno TSV 3 file, a sentence at a time.

The header lists each layer with its features, and a token's line has a cell for each feature. A cell is `_` without an
annotation, and else holds annotations separated by `|`. Those that end in the same `[number]` are one span. A line
numbered `1-2.1` annotates a piece of the token before it. Offsets count UTF-16 units.
"""

import re
from collections.abc import Iterator
from pathlib import Path, PurePath

from workflow_lib.core.errors import did_you_mean
from workflow_lib.core.findings import Findings
from workflow_lib.core.tagged_text import Span
from workflow_lib.formats.base import DOCUMENT_KEY, Entry, Parsed, Reader
from workflow_lib.formats.entities import AnnotationValidator
from workflow_lib.formats.offsets import Mention, from_utf16
from workflow_lib.formats.record_limits import RecordSizeLimiter
from workflow_lib.formats.webanno import HEADER, WebAnnoSettings, is_in_project
from workflow_lib.sources.text import UnreadableFileError

_DEFAULT_FEATURE = "NamedEntity.value"
_BUILT_IN_PREFIXES = ("de.tudarmstadt.ukp.dkpro.", "org.dkpro.")
"""How the names of the tools' own layers begin, such as parts of speech and lemmas."""
_TOKEN_LINE = re.compile(r"[0-9]+-[0-9]+(\.[0-9]+)?\t([0-9]{1,9})-([0-9]{1,9})\t([^\t]*)(?:\t(.*))?")
_ANNOTATION = re.compile(r"((?:\\.|[^\\|\[])+)(?:\[([0-9]+)\])?")
_ESCAPE = re.compile(r"\\(.)")

Lines = list[tuple[int, str]]
"""The token lines of one sentence, each after its number."""


class WebAnnoReader(Reader[Lines]):
    """Reads each sentence as one record. A file is one document."""

    def __init__(self, path: Path, name: str, settings: WebAnnoSettings) -> None:
        super().__init__(path, name)
        self._settings = settings
        self._feature: str | None = None
        self._column = 0
        self._document = path.parent.name if is_in_project(path) else PurePath(name).stem

    def entries(self) -> Iterator[Entry[Lines]]:
        """Yields each sentence's token lines, after choosing the feature from the header."""
        limiter = RecordSizeLimiter(self.path, self.name, self._settings.encoding, "Split the sentence.")
        lines, layers, sentence = iter(limiter), list[str](), Lines()
        if not next((line for _, line in lines if line.strip()), HEADER).startswith(HEADER):
            raise UnreadableFileError(self.name, f"does not begin with `{HEADER}`. Export it as WebAnno TSV 3.")
        for number, line in lines:
            if line.startswith("#T_SP="):
                layers.append(line.removeprefix("#T_SP=").strip())
            elif line.startswith(HEADER):
                raise UnreadableFileError(
                    f"{self.name}:{number}", "begins another document. Keep each in its own file."
                )
            elif line.strip() and not line.startswith("#"):
                if layers:
                    self._choose_feature(layers)
                    layers = []
                if sentence and line.partition("-")[0] != sentence[0][1].partition("-")[0]:  # the sentence's number
                    yield Entry(sentence[0][0], sentence)
                    sentence = []
                    limiter.begin_record()
                sentence.append((number, line))
        if sentence:
            yield Entry(sentence[0][0], sentence)

    def parse(self, entry: Entry[Lines], findings: Findings) -> Parsed | None:
        """Returns a sentence's words and entities, or None after adding an error."""
        text, mentions, token, token_begin, token_end = "", dict[object, Mention](), "", 0, 0
        for number, line in entry.raw:
            place, match = f"{self.name}:{number}", _TOKEN_LINE.fullmatch(line)
            cells = (match[5] or "").split("\t") if match else []
            if not match or (self._feature and not "".join(cells[self._column : self._column + 1]).strip()):
                findings.error(
                    "bad record", place, "is not a token with a cell for each feature. Export the file again."
                )
                return None
            begin, end = int(match[2]), int(match[3])
            if not match[1]:
                token = _unescape(match[4])
                text += (" " if text and begin > token_end else "") + token
                token_begin, token_end = begin, end
            edges = from_utf16(token, (begin - token_begin, end - token_begin)) if match[1] else (0, len(token))
            start, stop = (len(text) - len(token) + edge for edge in edges)
            for index, (label, span_id) in enumerate(_ANNOTATION.findall(cells[self._column] if self._feature else "")):
                if label == "*":
                    findings.error("bad record", place, f"has a span with no `{self._feature}`. Give it a type.")
                    return None
                if label.strip() != "_":
                    key, span = span_id or (number, index), Span(_unescape(label).strip(), start, stop)
                    first = mentions.setdefault(key, Mention(span, place)).span
                    whole = Span(span.label, min(first.start, start), max(first.end, stop))
                    mentions[key] = mentions[key]._replace(span=whole)
        if not text.strip():
            findings.error("bad record", self.place(entry), "has no text. Export the file again.")
            return None
        tagged = AnnotationValidator(self._settings, findings).parse_char_spans(text, mentions.values())
        return Parsed(tagged, {DOCUMENT_KEY: self._document}) if tagged else None

    def describe(self) -> str:
        """Returns a phrase that names the feature that was read. The tools leave unused layers out of a file."""
        return f"WebAnno TSV 3, {f'entities in `{self._feature}`' if self._feature else 'with no layer of entities'}"

    def _choose_feature(self, layers: list[str]) -> None:
        features, custom = list[str](), list[str]()
        for layer, *names in (line.split("|") for line in layers):
            own = [f"{layer.rpartition('.')[2]}.{name}" for name in names or [""]]
            features += own
            custom += own if not layer.startswith(_BUILT_IN_PREFIXES) else []
        if wanted := self._settings.layer:
            siblings = [name for name in features if name.partition(".")[0] == wanted.partition(".")[0]]
            candidates = [wanted] if wanted in features else siblings
            if siblings and "." in wanted and wanted not in features:
                raise UnreadableFileError(self.name, f"has no feature `{wanted}`. {did_you_mean(wanted, features)}")
        else:
            candidates = [_DEFAULT_FEATURE] * (_DEFAULT_FEATURE in features) + custom
        if len(candidates) > 1:
            choices = " or ".join(f"`{name}`" for name in candidates)
            raise UnreadableFileError(self.name, f"could have its entities in {choices}. Choose one with `layer`.")
        if candidates:
            self._feature, self._column = candidates[0], features.index(candidates[0])


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: {"t": "\t", "n": "\n", "r": "\r"}.get(match[1], match[1]), text)
