"""Tag schemes: which prefixes exist, and what each means."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

OUTSIDE_TAG = "O"

SchemeName = Literal["IO", "IOB1", "BIO", "BIOS", "BIOES", "BILOU", "BMES"]


@dataclass(frozen=True)
class TagScheme:
    """The prefix of an entity's first, middle and last word, and of an entity of one word."""

    name: SchemeName
    first: str
    middle: str
    last: str
    single: str

    @property
    def prefixes(self) -> set[str]:
        boundary = {"B"} if self.name == "IOB1" else set()
        return {self.first, self.middle, self.last, self.single} | boundary

    def prefixes_for(self, length: int) -> list[str]:
        return [self.single] if length == 1 else [self.first, *[self.middle] * (length - 2), self.last]


SCHEMES: dict[str, TagScheme] = {
    scheme.name: scheme
    for scheme in (
        TagScheme("IO", "I", "I", "I", "I"),
        TagScheme("IOB1", "I", "I", "I", "I"),
        TagScheme("BIO", "B", "I", "I", "B"),
        TagScheme("BIOS", "B", "I", "I", "S"),
        TagScheme("BIOES", "B", "I", "E", "S"),
        TagScheme("BILOU", "B", "I", "L", "U"),
        TagScheme("BMES", "B", "M", "E", "S"),
    )
}
BIO = SCHEMES["BIO"]
TAG_PREFIXES = frozenset().union(*(scheme.prefixes for scheme in SCHEMES.values()))
_SECOND_TAG = re.compile(f"^.- |[ |;,+](O$|[{''.join(sorted(TAG_PREFIXES))}]-)")


def is_tag(text: str) -> bool:
    """A type may hold spaces, but "B-LOC O" and "B-LOC|I-ORG" are two tags."""
    if text == OUTSIDE_TAG:
        return True
    return (
        len(text) > 2
        and text[0] in TAG_PREFIXES
        and text[1] == "-"
        and text.isprintable()
        and not _SECOND_TAG.search(text)
    )


def normalize_scheme_name(name: object) -> object:
    """Ours for a scheme, from any of its usual names in any case."""
    others = {"IOB2": "BIO", "IOBES": "BIOES", "BMEOS": "BMES", "BILUO": "BILOU"}
    return others.get(name.upper(), name.upper()) if isinstance(name, str) else name


def infer_scheme_from_labels(tags: Iterable[str]) -> TagScheme:
    """The smallest scheme that has all of a model's tags."""
    prefixes = {tag[0] for tag in tags if tag != OUTSIDE_TAG}
    fitting = (scheme for scheme in SCHEMES.values() if scheme.name != "IOB1" and prefixes <= scheme.prefixes)
    return next(fitting, BIO)


def detect_scheme(sentences: Iterable[Sequence[str]]) -> TagScheme:
    """The scheme that explains most tags, so that one stray prefix is reported, not adopted."""
    counts = dict.fromkeys(TAG_PREFIXES, 0)
    opened_by_inside = needless_begins = 0
    for tags in sentences:
        for previous, tag in zip([OUTSIDE_TAG, *tags], tags, strict=False):
            if tag != OUTSIDE_TAG:
                counts[tag[0]] += 1
                if tag[2:] != previous[2:]:
                    opened_by_inside += tag[0] == "I"
                    needless_begins += tag[0] == "B"
    closers = counts["E"] + counts["L"]
    if 2 * closers > counts["B"] or counts["M"] > counts["I"]:
        if counts["L"] > counts["E"]:
            return SCHEMES["BILOU"]
        return SCHEMES["BMES" if counts["M"] > counts["I"] else "BIOES"]
    if 20 * (counts["S"] + counts["U"]) > counts["B"]:
        return SCHEMES["BILOU" if counts["U"] > counts["S"] else "BIOS"]
    if opened_by_inside > needless_begins:
        return SCHEMES["IOB1" if counts["B"] else "IO"]
    return BIO
