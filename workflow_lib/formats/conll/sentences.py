"""Splits a CoNLL file into sentences, and reads the comments and document markers between them."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, groupby, islice
from typing import NamedTuple

from workflow_lib.core.digests import digest_value
from workflow_lib.formats.base import DOCUMENT_KEY
from workflow_lib.formats.conll.dialect import INVISIBLE_CHARS, split_cells
from workflow_lib.formats.record_limits import RecordSizeLimiter
from workflow_lib.tagging.schemes import is_tag

DOCUMENT_ID_SENTENCES = 20
"""How many of its first sentences are hashed to make an id for a document that has none."""

_METADATA_COMMENT = re.compile(r"#+\s*([\w.:-]+)\s*=\s*(.*)")
_NEW_DOC = re.compile(r"#+\s*(?:newdoc\b(?:\s*id\s*=)?|doc(?:ument)?_?id\s*=|document\s*=|begin document\b)\s*(.*)")


class Sentence(NamedTuple):
    """The unparsed lines of one sentence, and the number of its first line in the file, counted from 1."""

    line: int
    lines: list[str]
    metadata: dict[str, str]
    """The values of `# key = value` comments. Each applies until its key comes again or a new document starts."""


def read_sentences(lines: RecordSizeLimiter, counts: Counter[str]) -> Iterator[Sentence]:
    """Yields each sentence with its document id in `metadata`, and counts comments and markers in `counts`.

    An unnamed document's id is a hash of its first sentences, so the id stays the same if the document is moved.
    """
    for _, document in groupby(_iter_document_sentences(lines, counts), key=lambda pair: pair[0]):
        sentences = (sentence for _, sentence in document)
        first = list(islice(sentences, DOCUMENT_ID_SENTENCES))
        default = {DOCUMENT_KEY: digest_value([line.split()[:-1] for sent in first for line in sent.lines])[:12]}
        yield from (sentence._replace(metadata=default | sentence.metadata) for sentence in chain(first, sentences))


def _iter_document_sentences(limiter: RecordSizeLimiter, counts: Counter[str]) -> Iterator[tuple[int, Sentence]]:
    """Yields each sentence after the number of its document."""
    document, start, lines = 0, 0, list[str]()
    metadata, new_metadata = dict[str, str](), dict[str, str]()
    for number, line in chain(limiter, [(0, "")]):  # the added blank line ends the last sentence
        stripped = line.strip(INVISIBLE_CHARS)
        is_marker = stripped.startswith(("-DOCSTART-", "#end document"))
        if lines and (is_marker or not stripped):
            metadata, new_metadata = metadata | new_metadata, {}
            yield document, Sentence(start, lines, metadata)
            lines = []
        if not stripped:
            limiter.begin_record()
        elif lines or not (is_marker or _is_comment(stripped)):
            start = start if lines else number
            lines.append(line)
        else:
            counts["document marker" if is_marker else "comment"] += 1
            if comment := _METADATA_COMMENT.fullmatch(stripped):
                new_metadata[comment[1]] = comment[2]
            if (header := _NEW_DOC.fullmatch(stripped)) or is_marker:
                document, metadata = document + 1, {DOCUMENT_KEY: header[1]} if header and header[1] else {}


def _is_comment(line: str) -> bool:
    """Tells a comment such as `# sent_id = 4` from a hashtag or `#` that has a tag, even a mistyped one, after it."""
    if not line.startswith("#"):
        return False
    if re.match(r"#+ ?[^\s=]+ =|#+ [^\s=]+=|#+$", line):
        return True
    first, *others = split_cells(line)
    if any(map(is_tag, others if "\t" in line else others[-1:])):
        return False
    return "=" in first or len(others) > 1 or (not first.strip("#") and "\t" not in line)
