"""The lines between a CoNLL file's sentences: comments, their `key = value` facts, and document markers."""

import re

from workflow_lib.core.digests import digest_value
from workflow_lib.formats.base import DOCUMENT
from workflow_lib.formats.conll.dialect import split_cells
from workflow_lib.tagging.schemes import is_tag

_COMMENT = re.compile(r"#+( |$)|#\S+ ?=|#(begin|end) document")
_FACT = re.compile(r"#+\s*([\w.:-]+)\s*=\s*(.*?)\s*$")
_NEW_DOCUMENT = re.compile(
    r"#+\s*(?:newdoc\b(?:\s*id\s*=)?|doc(?:ument)?_?id\s*=|document\s*=|begin document\b)\s*(.*?)\s*$"
)


def is_document_start(line: str) -> bool:
    return line.lstrip().startswith("-DOCSTART-")


def is_comment(line: str) -> bool:
    """`# sent_id = 4` is one. A hashtag or `#` with a tag beside it is a word."""
    line = line.strip(" \t")
    if not _COMMENT.match(line):
        return False
    return bool(_FACT.match(line)) if "\t" in line else "=" in line or not is_tag(split_cells(line)[-1])


class DocumentFacts:
    """A fact holds until it is given again or a new document starts."""

    def __init__(self) -> None:
        self._facts: dict[str, str] = {}
        self._since_sentence: dict[str, str] = {}

    def note(self, line: str) -> None:
        line = line.strip()
        if fact := _FACT.match(line):
            self._since_sentence[fact[1]] = fact[2]
        if (marker := _NEW_DOCUMENT.match(line)) or is_document_start(line):
            self._facts = {DOCUMENT: marker[1]} if marker and marker[1] else {}

    def of_sentence(self, lines: list[str]) -> dict[str, str]:
        """A document without a name is known by its first sentence, which holds wherever the document is moved."""
        self._facts, self._since_sentence = self._facts | self._since_sentence, {}
        if DOCUMENT not in self._facts:
            self._facts[DOCUMENT] = digest_value([line.split()[:-1] for line in lines])[:12]
        return self._facts
