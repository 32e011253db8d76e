"""Documents, joined and cut to `cutoff_len`. Every token but a document's first is a target exactly once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import TokenRun
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import INPUT_IDS, ORIGIN, PLACES, TARGETS, Fields, Origin, Sample
from workflow_lib.tasks.encoder import Encoder, EncoderSetup, Shown
from workflow_lib.tasks.language.documents import document_tokens

SEGMENTS = "segments"
"""The length of each document's piece of the sample."""
NEXT = "next"
"""Where the last document goes on in another sample: its next token, which is this one's last target."""


class Piece(NamedTuple):
    record: Record
    window: int
    document: Array
    start: int
    end: int


def segments_of(sample: Sample) -> Iterator[tuple[Array, Array]]:
    """Each piece's tokens and labels."""
    *whole, last = np.split(sample.fields[INPUT_IDS], np.cumsum(sample.fields[SEGMENTS])[:-1])
    yield from ((ids, ids[1:]) for ids in whole)
    yield last, np.append(last[1:], sample.fields[NEXT])


class CausalEncoder(Encoder):
    def __init__(self, setup: EncoderSetup) -> None:
        super().__init__(setup)
        self.dtypes |= {SEGMENTS: "int32", NEXT: "int32"}
        if isinstance(setup.example, TokenRun):
            self.dtypes |= {INPUT_IDS: setup.example.dtype, PLACES: "int64"}

    def encode(self, records: Sequence[Record]) -> Iterator[list[Fields]]:
        """Each document by itself, so that its score does not depend on its neighbours."""
        for pair in zip(records, self._documents(records), strict=True):
            yield list(self._join([pair]))

    def samples(self, records: Sequence[Record]) -> list[Fields]:
        if not self.setup.for_training:
            return super().samples(records)
        return list(self._join(list(zip(records, self._documents(records), strict=True))))

    def show(self, sample: Sample) -> Shown:
        pieces = [piece for ids, _ in segments_of(sample) for piece in self.pieces(ids, np.arange(len(ids)) > 0)]
        return Shown(pieces, "".join(self.decode(labels) for _, labels in segments_of(sample)))

    def _documents(self, records: Sequence[Record]) -> list[Array]:
        end = self.setup.receipt.eos_id
        if end is None and PLACES not in self.dtypes:
            raise ShardlineError(f"{self.setup.receipt.name} has no token to end a text with. Choose a decoder.")
        return document_tokens(self, records, (self.plain.opening, [end or 0]))

    def _join(self, documents: list[tuple[Record, Array]]) -> Iterator[Fields]:
        pieces, room = list[Piece](), self.setup.cutoff_len
        for record, document in documents:
            if len(document) < 2:
                self.note("documents of one token, left out", record)
                continue
            start = window = 0
            while start < len(document):
                end = min(start + room, len(document))
                pieces.append(Piece(record, window, document, start, end))
                start, window, room = end, window + 1, room - (end - start)
                if not room:
                    yield self._sample(pieces)
                    pieces, room = [], self.setup.cutoff_len
        if any(piece.end - piece.start > 1 for piece in pieces):  # a lone last token has been a target already
            yield self._sample(pieces)

    def _sample(self, pieces: list[Piece]) -> Fields:
        ids = np.concatenate([piece.document[piece.start : piece.end] for piece in pieces])
        following = pieces[-1].document[pieces[-1].end :][:1]
        places = [(each.record.content.start, each) for each in pieces] if PLACES in self.dtypes else []
        return {
            INPUT_IDS: ids,
            SEGMENTS: [piece.end - piece.start for piece in pieces],
            NEXT: following,
            PLACES: [shift + edge for shift, piece in places for edge in (piece.start, piece.end)],
            TARGETS: [len(ids) - len(pieces) + len(following)],
            ORIGIN: [
                n for record, window, *_ in pieces for n in Origin(record.number, window, record.file, record.line)
            ],
        }
