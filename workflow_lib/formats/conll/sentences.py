"""Cuts a CoNLL file into sentences, and reads what stands between them: comments, facts and document markers."""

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

_METADATA_COMMENT = re.compile(r"#+\s*([\w.:-]+)\s*=\s*(.*)")
_NEW_DOCUMENT = re.compile(
    r"#+\s*(?:newdoc\b(?:\s*id\s*=)?|doc(?:ument)?_?id\s*=|document\s*=|begin document\b)\s*(.*)"
)


class Sentence(NamedTuple):
    line: int
    lines: list[str]
    metadata: dict[str, str]
    """From `# key = value` comments. Each holds until it is given again or a new document starts."""


def read_sentences(lines: RecordSizeLimiter, counts: Counter[str]) -> Iterator[Sentence]:
    """A document with no name is known by its first sentences, which holds wherever it is moved."""
    for _, document in groupby(_iter_document_sentences(lines, counts), key=lambda found: found[0]):
        sentences = (sentence for _, sentence in document)
        first = list(islice(sentences, DOCUMENT_ID_SENTENCES))
        unnamed = {DOCUMENT_KEY: digest_value([line.split()[:-1] for each in first for line in each.lines])[:12]}
        yield from (sentence._replace(metadata=unnamed | sentence.metadata) for sentence in chain(first, sentences))


def _iter_document_sentences(numbered: RecordSizeLimiter, counts: Counter[str]) -> Iterator[tuple[int, Sentence]]:
    document, start, lines = 0, 0, list[str]()
    facts, new_facts = dict[str, str](), dict[str, str]()
    for number, line in chain(numbered, [(0, "")]):
        bare = line.strip(INVISIBLE_CHARS)
        is_marker = bare.startswith(("-DOCSTART-", "#end document"))
        if lines and (is_marker or not bare):
            facts, new_facts = facts | new_facts, {}
            yield document, Sentence(start, lines, facts)
            lines = []
        if not bare:
            numbered.begin_record()
            continue
        if lines or not (is_marker or _is_comment(bare)):
            start = start if lines else number
            lines.append(line)
            continue
        counts["document marker" if is_marker else "comment"] += 1
        if fact := _METADATA_COMMENT.fullmatch(bare):
            new_facts[fact[1]] = fact[2]
        if (named := _NEW_DOCUMENT.fullmatch(bare)) or is_marker:
            document, facts = document + 1, {DOCUMENT_KEY: named[1]} if named and named[1] else {}


def _is_comment(line: str) -> bool:
    """`# sent_id = 4` is one. A hashtag or `#` with a tag beside it is a word, and so is one with a mistyped tag."""
    if not line.startswith("#"):
        return False
    if re.match(r"#+ ?[^\s=]+ =|#+ [^\s=]+=|#+$", line):
        return True
    first, *others = split_cells(line)
    if any(map(is_tag, others[-1:] if "\t" not in line else others)):
        return False
    return "=" in first or len(others) > 1 or (not first.strip("#") and "\t" not in line)
