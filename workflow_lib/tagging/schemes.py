"""Defines the tag schemes, such as BIO and BIOES, and detects which scheme a corpus or a model uses."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

OUTSIDE_TAG = "O"
"""The tag of a word that is in no entity."""

SchemeName = Literal["IO", "IOB1", "BIO", "BIOS", "BIOES", "BILOU", "BMES"]
"""The name of a tag scheme. Its letters are the prefixes: B begins an entity, I or M is inside one, E or L ends one,
and S or U is an entity of one word. IOB1 uses B only between two adjacent entities of one type.
"""


@dataclass(frozen=True)
class TagScheme:
    """Holds a scheme's prefixes for an entity's first, middle and last word, and for an entity of a single word."""

    name: SchemeName
    first: str
    middle: str
    last: str
    single: str

    @property
    def prefixes(self) -> set[str]:
        """All prefixes of the scheme. IOB1 also has B, for an entity that directly follows one of its type."""
        boundary = {"B"} if self.name == "IOB1" else set()
        return {self.first, self.middle, self.last, self.single} | boundary

    def prefixes_for(self, length: int) -> list[str]:
        """Returns the prefix of each word of an entity that is `length` words long."""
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
"""Every supported scheme, by its name."""
BIO = SCHEMES["BIO"]
"""The default scheme, also called IOB2: B on an entity's first word, and I on its other words."""
TAG_PREFIXES = frozenset().union(*(scheme.prefixes for scheme in SCHEMES.values()))
"""Every letter that some scheme uses as a prefix."""
_SECOND_TAG = re.compile(f"^.- |[ |;,+](O$|[{''.join(sorted(TAG_PREFIXES))}]-)")


def is_tag(text: str) -> bool:
    """Returns whether `text` is one tag. A type may have spaces, but "B-LOC O" and "B-LOC|I-ORG" are two tags."""
    if len(text) > 2 and text[0] in TAG_PREFIXES and text[1] == "-":
        return text.isprintable() and not _SECOND_TAG.search(text)
    return text == OUTSIDE_TAG


def normalize_scheme_name(name: object) -> object:
    """Returns the `SchemeName` for a usual name in any case, such as "iob2". Passes other types through unchanged."""
    aliases = {"IOB2": "BIO", "IOBES": "BIOES", "BMEOS": "BMES", "BILUO": "BILOU"}
    return aliases.get(name.upper(), name.upper()) if isinstance(name, str) else name


def infer_scheme_from_labels(tags: Iterable[str]) -> TagScheme:
    """Returns the smallest scheme that has the prefixes of all of a model's tags, or BIO if none has."""
    prefixes = {tag[0] for tag in tags if tag != OUTSIDE_TAG}
    fitting = (scheme for scheme in SCHEMES.values() if scheme.name != "IOB1" and prefixes <= scheme.prefixes)
    return next(fitting, BIO)


def detect_scheme(sentences: Iterable[Sequence[str]]) -> TagScheme:
    """Returns the scheme that explains most of a corpus's tags, so that a stray prefix is reported, not adopted."""
    counts = dict.fromkeys(TAG_PREFIXES, 0)
    opened_by_i = opened_by_b = 0
    for tags in sentences:
        for previous, tag in zip([OUTSIDE_TAG, *tags], tags, strict=False):
            if tag != OUTSIDE_TAG:
                counts[tag[0]] += 1
                if tag[2:] != previous[2:]:
                    opened_by_i += tag[0] == "I"
                    opened_by_b += tag[0] == "B"
    num_ends = counts["E"] + counts["L"]
    if 2 * num_ends > counts["B"] or counts["M"] > counts["I"]:
        if counts["L"] > counts["E"]:
            return SCHEMES["BILOU"]
        return SCHEMES["BMES" if counts["M"] > counts["I"] else "BIOES"]
    if 20 * (counts["S"] + counts["U"]) > counts["B"]:
        return SCHEMES["BILOU" if counts["U"] > counts["S"] else "BIOS"]
    if opened_by_i > opened_by_b:
        return SCHEMES["IOB1" if counts["B"] else "IO"]
    return BIO
