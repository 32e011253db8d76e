"""Gets the token ids of pretraining documents, which are either text or part of an already tokenized corpus."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import TokenizedDocument
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.core.text_batch import list_input_keys
from workflow_lib.tasks.encoder import SampleEncoder


def tokenize_documents(encoder: SampleEncoder, records: Sequence[Record]) -> list[Array]:
    """Returns each record's token ids, with no truncation.

    A text is tokenized without special tokens. A document of a tokenized corpus is read from its file unchanged.
    Raises if such a document has another dtype than the first, or ids outside the vocabulary.
    """
    first = encoder.setup.first_content
    if not isinstance(first, TokenizedDocument):
        return encoder.tokenize_to_ids(list_input_keys(records), records)

    @cache
    def open_corpus(file_index: int) -> Array:
        return np.asarray(np.memmap(encoder.setup.files[file_index], first.dtype, mode="r"))

    documents, metadata = [], encoder.metadata
    for record in records:
        document: TokenizedDocument = record.content
        if document.dtype != first.dtype:
            fix = "Put this file in a dataset of its own."
            raise ShardlineError(f"{encoder.location(record)} is {document.dtype}, not {first.dtype}. {fix}")
        ids = open_corpus(record.file_index)[document.start : document.start + document.length]
        if not 0 <= ids.min() <= ids.max() < metadata.vocabulary:
            raise ShardlineError(
                f"{encoder.location(record)} has token ids from {ids.min()} to {ids.max()}, but {metadata.name} has "
                f"{metadata.vocabulary:,} tokens. Set model.tokenizer to the one that the corpus was made with."
            )
        documents.append(ids)
    return documents
