"""Packs documents into samples of `cutoff_len` tokens. Every token but a document's first is a target exactly once."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from workflow_lib.core.arrays import Array, concat_arrays
from workflow_lib.core.content import TokenizedDocument
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.core.text_batch import get_origins
from workflow_lib.shards import cache
from workflow_lib.shards.cache import CORPUS_SPANS_FIELD, INPUT_IDS, Sample, SampleFields
from workflow_lib.tasks.encoder import EncoderSetup, SampleEncoder, SamplePreview
from workflow_lib.tasks.language.documents import tokenize_documents

SEGMENT_LENGTHS = "segments"
"""The sample field with the length of each segment. A segment is the part of one document that lies in the sample."""
NEXT_TOKEN = "next"
"""The sample field with the id of the token that follows the sample in its last document. Empty if that one ends."""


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
        samples: list[list[SampleFields]] = [[] for _ in range(len(records))]
        for row, sample in self._cut_documents(records, is_packed=False):
            samples[row].append(sample)
        return iter(samples)

    def build_samples(self, records: Sequence[Record]) -> list[SampleFields]:
        """Returns the samples of all the records. Only in the training split do documents share a sample."""
        return [sample for _, sample in self._cut_documents(records, is_packed=self.setup.for_training)]

    def preview(self, sample: Sample) -> SamplePreview:
        """Decodes the sample, with every token but each segment's first marked as trained."""
        segments = list(split_segments(sample))
        texts = [text for ids, _ in segments for text in self.decode_segments(ids, np.arange(len(ids)) > 0)]
        return SamplePreview(texts, "".join(self.decode(labels) for _, labels in segments))

    def _join_documents(self, records: Sequence[Record]) -> tuple[Array, Array]:
        """Returns all the documents' token ids end to end, special tokens included, and each document's length."""
        if self.metadata.eos_id is None and CORPUS_SPANS_FIELD not in self.dtypes:
            raise ShardlineError(f"{self.metadata.name} has no token to end a text with. Choose a decoder.")
        documents = tokenize_documents(self, records)
        ids, lengths = concat_arrays(documents, dtype=np.int32), np.fromiter(map(len, documents), np.int64)
        if CORPUS_SPANS_FIELD in self.dtypes:
            return ids, lengths
        ends, special = lengths.cumsum(), [*self.prefix_ids, self.end_id]
        places = np.column_stack([*[ends - lengths] * len(self.prefix_ids), ends]).ravel()
        return np.insert(ids, places, np.tile(special, len(ends))), lengths + len(special)

    def _cut_documents(self, records: Sequence[Record], is_packed: bool) -> Iterator[tuple[int, SampleFields]]:
        """Yields each sample, with the position in `records` of its first document."""
        ids, lengths = self._join_documents(records)
        for row in np.flatnonzero(lengths < 2).tolist():
            self.report_issue("documents of one token, left out", records[row])
        ids, rows = ids[np.repeat(lengths >= 2, lengths)], np.flatnonzero(lengths >= 2)
        ends = lengths[rows].cumsum()
        starts = ends - lengths[rows]
        runs = [(0, len(ids))] if is_packed else zip(starts, ends, strict=True)
        cuts = concat_arrays(np.arange(start, end, self.setup.cutoff_len) for start, end in runs)

        # A segment starts wherever a document or a sample does.
        bounds = np.append(np.union1d(starts, cuts), len(ids))
        document = starts.searchsorted(bounds[:-1], side="right") - 1
        windows = np.arange(len(document)) - bounds.searchsorted(starts)[document]
        origins = np.insert(get_origins(records)[rows[document]], 1, windows, axis=1)
        spans = np.empty((len(document), 0), np.int64)
        if CORPUS_SPANS_FIELD in self.dtypes:
            shifts = np.array([records[row].content.start for row in rows.tolist()], np.int64) - starts
            spans = np.column_stack([bounds[:-1], bounds[1:]]) + shifts[document, None]
        segment_lengths = np.diff(bounds)
        for first, stop in pairwise([*bounds.searchsorted(cuts).tolist(), len(document)]):
            start, end = int(bounds[first]), int(bounds[stop])
            next_token = ids[end : min(end + 1, ends[document[stop - 1]])]
            if end - start > 1:  # a lone last token has been a target already
                yield (
                    rows[document[first]],
                    {
                        INPUT_IDS: ids[start:end],
                        SEGMENT_LENGTHS: segment_lengths[first:stop],
                        NEXT_TOKEN: next_token,
                        CORPUS_SPANS_FIELD: spans[first:stop].ravel(),
                        cache.NUM_TARGETS_FIELD: [end - start - (stop - first) + len(next_token)],
                        cache.ORIGIN_FIELD: origins[first:stop].ravel(),
                    },
                )
