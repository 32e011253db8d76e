"""Documents, joined and cut to `cutoff_len`. Every token but a document's first is a target exactly once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import TokenizedDocument
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.shards.cache import (
    CORPUS_SPANS_FIELD,
    INPUT_IDS,
    NUM_TARGETS_FIELD,
    ORIGIN_FIELD,
    Sample,
    SampleFields,
    SampleOrigin,
)
from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder, SamplePreview
from workflow_lib.tasks.language.documents import tokenize_documents

SEGMENT_LENGTHS = "segments"
"""The length of each document's piece of the sample."""
NEXT_TOKEN = "next"
"""Where the last document goes on in another sample: its next token, which is this one's last target."""


class DocumentSegment(NamedTuple):
    record: Record
    window: int
    document: Array
    start: int
    end: int


def split_segments(sample: Sample) -> Iterator[tuple[Array, Array]]:
    """Each piece's tokens and labels."""
    *whole, last = np.split(sample.fields[INPUT_IDS], np.cumsum(sample.fields[SEGMENT_LENGTHS])[:-1])
    yield from ((ids, ids[1:]) for ids in whole)
    yield last, np.append(last[1:], sample.fields[NEXT_TOKEN])


class CausalLmEncoder(SampleEncoder):
    def __init__(self, setup: EncoderSetup) -> None:
        super().__init__(setup)
        self.dtypes |= {SEGMENT_LENGTHS: "int32", NEXT_TOKEN: "int32"}
        if isinstance(setup.first_content, TokenizedDocument):
            self.dtypes |= {INPUT_IDS: setup.first_content.dtype, CORPUS_SPANS_FIELD: "int64"}

    def encode(self, records: Sequence[Record]) -> Iterator[list[SampleFields]]:
        """Each document by itself, so that its score does not depend on its neighbours."""
        for pair in zip(records, self._tokenize_documents(records), strict=True):
            yield list(self._pack_documents([pair]))

    def build_samples(self, records: Sequence[Record]) -> list[SampleFields]:
        if not self.setup.for_training:
            return super().build_samples(records)
        return list(self._pack_documents(list(zip(records, self._tokenize_documents(records), strict=True))))

    def preview(self, sample: Sample) -> SamplePreview:
        pieces = [
            piece for ids, _ in split_segments(sample) for piece in self.decode_segments(ids, np.arange(len(ids)) > 0)
        ]
        return SamplePreview(pieces, "".join(self.decode(labels) for _, labels in split_segments(sample)))

    def _tokenize_documents(self, records: Sequence[Record]) -> list[Array]:
        end = self.setup.tokenizer_metadata.eos_id
        if end is None and CORPUS_SPANS_FIELD not in self.dtypes:
            raise ShardlineError(
                f"{self.setup.tokenizer_metadata.name} has no token to end a text with. Choose a decoder."
            )
        return tokenize_documents(self, records, (self.plain_tokenizer.prefix_ids, [end or 0]))

    def _pack_documents(self, documents: list[tuple[Record, Array]]) -> Iterator[SampleFields]:
        pieces, room = list[DocumentSegment](), self.setup.cutoff_len
        for record, document in documents:
            if len(document) < 2:
                self.report_issue("documents of one token, left out", record)
                continue
            start = window = 0
            while start < len(document):
                end = min(start + room, len(document))
                pieces.append(DocumentSegment(record, window, document, start, end))
                start, window, room = end, window + 1, room - (end - start)
                if not room:
                    yield self._build_sample(pieces)
                    pieces, room = [], self.setup.cutoff_len
        if any(piece.end - piece.start > 1 for piece in pieces):  # a lone last token has been a target already
            yield self._build_sample(pieces)

    def _build_sample(self, pieces: list[DocumentSegment]) -> SampleFields:
        ids = np.concatenate([piece.document[piece.start : piece.end] for piece in pieces])
        following = pieces[-1].document[pieces[-1].end :][:1]
        places = [(each.record.content.start, each) for each in pieces] if CORPUS_SPANS_FIELD in self.dtypes else []
        return {
            INPUT_IDS: ids,
            SEGMENT_LENGTHS: [piece.end - piece.start for piece in pieces],
            NEXT_TOKEN: following,
            CORPUS_SPANS_FIELD: [shift + edge for shift, piece in places for edge in (piece.start, piece.end)],
            NUM_TARGETS_FIELD: [len(ids) - len(pieces) + len(following)],
            ORIGIN_FIELD: [
                n
                for record, window, *_ in pieces
                for n in SampleOrigin(record.index, window, record.file_index, record.line)
            ],
        }
