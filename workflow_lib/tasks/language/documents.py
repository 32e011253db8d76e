"""A record's tokens, whether it is text or was tokenized before."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.core.content import TokenizedDocument
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.tasks.encoder import SampleEncoder


def tokenize_documents(
    encoder: SampleEncoder, records: Sequence[Record], affixes: tuple[list[int], list[int]]
) -> list[Array]:
    """Text gets the tokens of `around` before and after it. A tokenized corpus is taken as it is."""
    if not isinstance(example := encoder.setup.first_content, TokenizedDocument):
        found = encoder.tokenize_to_ids([record.content.input_key for record in records], records)
        return [np.array([*affixes[0], *ids, *affixes[1]], dtype=np.int32) for ids in found]

    @cache
    def corpus(file: int) -> Array:
        return np.asarray(np.memmap(Path(encoder.setup.files[file]), example.dtype, mode="r"))

    documents, receipt = [], encoder.setup.tokenizer_metadata
    for record in records:
        run: TokenizedDocument = record.content
        if run.dtype != example.dtype:
            raise ShardlineError(
                f"{encoder.source_location(record)} is {run.dtype}, not {example.dtype}. Give it its own dataset."
            )
        documents.append(ids := corpus(record.file_index)[run.start : run.start + run.length])
        if not 0 <= ids.min() <= ids.max() < receipt.vocabulary:
            raise ShardlineError(
                f"{encoder.source_location(record)} has token ids from {ids.min()} to {ids.max()}, but {receipt.name} has "
                f"{receipt.vocabulary:,} tokens. Set model.tokenizer to the one that the corpus was made with."
            )
    return documents
