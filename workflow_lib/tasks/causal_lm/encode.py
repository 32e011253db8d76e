"""Packs documents into samples of `cutoff_len` tokens. Every token but a document's first is a target exactly once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import TokenizedDocument
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.shards import cache
from workflow_lib.shards.cache import CORPUS_SPANS_FIELD, INPUT_IDS, Sample, SampleFields, SampleOrigin
from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder, SamplePreview
from workflow_lib.tasks.language.documents import tokenize_documents

SEGMENT_LENGTHS = "segments"
"""The sample field with the length of each segment. A segment is the part of one document that lies in the sample."""
NEXT_TOKEN = "next"
"""The sample field with the id of the token that follows the sample in its last document. Empty if that one ends."""


class DocumentSegment(NamedTuple):
    """The tokens `document[start:end]` that go into one sample. `window` numbers a document's segments from 0."""

    record: Record
    window: int
    document: Array
    """The token ids of the record's whole document."""
    start: int
    end: int


def split_segments(sample: Sample) -> Iterator[tuple[Array, Array]]:
    """Yields the input ids and the next-token labels of each document's segment in a sample.

    The labels are shifted already. There is one fewer than ids, unless the document continues in another sample.
    """
    *earlier, last = np.split(sample.fields[INPUT_IDS], np.cumsum(sample.fields[SEGMENT_LENGTHS])[:-1])
    yield from ((ids, ids[1:]) for ids in earlier)
    yield last, np.append(last[1:], sample.fields[NEXT_TOKEN])


class CausalLmEncoder(SampleEncoder):
    """Tokenizes documents and splits them into samples. Training samples are filled up with the next documents.

    `dtypes` has the dtype in which each field of a sample is stored. `end_id` is the EOS token, or the padding token if
    the tokenizer has no EOS.
    """

    def __init__(self, setup: EncoderSetup) -> None:
        super().__init__(setup)
        self.dtypes |= {SEGMENT_LENGTHS: "int32", NEXT_TOKEN: "int32"}
        if isinstance(setup.first_content, TokenizedDocument):
            self.dtypes |= {INPUT_IDS: setup.first_content.dtype, CORPUS_SPANS_FIELD: "int64"}

    def encode(self, records: Sequence[Record]) -> Iterator[list[SampleFields]]:
        """Yields each document's samples without packing, so that its score does not depend on its neighbours."""
        for record, document in zip(records, self._tokenize_documents(records), strict=True):
            yield list(self._pack_documents([record], [document]))

    def build_samples(self, records: Sequence[Record]) -> list[SampleFields]:
        """Returns the samples of all the records. Only in the training split do documents share a sample."""
        if not self.setup.for_training:
            return super().build_samples(records)
        return list(self._pack_documents(records, self._tokenize_documents(records)))

    def preview(self, sample: Sample) -> SamplePreview:
        """Decodes the sample, with every token but each segment's first marked as trained."""
        segments = list(split_segments(sample))
        texts = [text for ids, _ in segments for text in self.decode_segments(ids, np.arange(len(ids)) > 0)]
        return SamplePreview(texts, "".join(self.decode(labels) for _, labels in segments))

    def _tokenize_documents(self, records: Sequence[Record]) -> list[Array]:
        if self.metadata.eos_id is None and CORPUS_SPANS_FIELD not in self.dtypes:
            raise ShardlineError(f"{self.metadata.name} has no token to end a text with. Choose a decoder.")
        return tokenize_documents(self, records, self.prefix_ids, [self.end_id])

    def _pack_documents(self, records: Sequence[Record], documents: list[Array]) -> Iterator[SampleFields]:
        segments, budget = list[DocumentSegment](), self.setup.cutoff_len
        for record, document in zip(records, documents, strict=True):
            if len(document) < 2:
                self.report_issue("documents of one token, left out", record)
                continue
            start = window = 0
            while start < len(document):
                end = min(start + budget, len(document))
                segments.append(DocumentSegment(record, window, document, start, end))
                start, window, budget = end, window + 1, budget - (end - start)
                if not budget:
                    yield self._build_sample(segments)
                    segments, budget = [], self.setup.cutoff_len
        if any(seg.end - seg.start > 1 for seg in segments):  # a lone last token has been a target already
            yield self._build_sample(segments)

    def _build_sample(self, segments: list[DocumentSegment]) -> SampleFields:
        ids = np.concatenate([seg.document[seg.start : seg.end] for seg in segments])
        next_token = segments[-1].document[segments[-1].end :][:1]
        in_corpus = segments if CORPUS_SPANS_FIELD in self.dtypes else []
        origins = [SampleOrigin(rec.index, window, rec.file_index, rec.line) for rec, window, *_ in segments]
        return {
            INPUT_IDS: ids,
            SEGMENT_LENGTHS: [seg.end - seg.start for seg in segments],
            NEXT_TOKEN: next_token,
            CORPUS_SPANS_FIELD: [seg.record.content.start + edge for seg in in_corpus for edge in (seg.start, seg.end)],
            cache.NUM_TARGETS_FIELD: [len(ids) - len(segments) + len(next_token)],
            cache.ORIGIN_FIELD: [value for origin in origins for value in origin],
        }
