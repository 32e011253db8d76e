"""Writes sketches of records' texts, from which near copies are found without the texts.

A MinHash signature estimates how many word trigrams two texts share. A text's passages are a selection of its 10-grams,
made by winnowing: a text that is inside another has no passage that the other lacks.
"""

import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from rensa import RMinHash

from workflow_lib.core.arrays import Array
from workflow_lib.core.files import atomic_file
from workflow_lib.core.records import Record
from workflow_lib.core.words import list_normalized_words

NUM_HASHES = 256
SHINGLE_WORDS = 3
PASSAGE_WORDS, WINNOWING_WINDOW = 10, 4
"""Of every 4 consecutive 10-grams, one is a passage. A text of fewer than 13 words therefore has none."""

SIGNATURE_DTYPE = np.dtype([("number", "<i8"), ("of_input", "?"), ("of_content", "?"), ("hashes", "<u2", NUM_HASHES)])
"""A record has one signature for both its input and its whole content, or one for each if the two texts differ."""
PASSAGE_DTYPE = np.dtype([("number", "<i8"), ("hash", "<u8")])
_MULTIPLIERS = np.uint64(0x9E3779B97F4A7C15) ** np.arange(1, PASSAGE_WORDS + 1, dtype=np.uint64)


class SketchFiles(NamedTuple):
    """Names the files of some records' sketches, which hold rows of `SIGNATURE_DTYPE` and of `PASSAGE_DTYPE`."""

    signatures: Path
    passages: Path


def write_sketches(records: Iterable[Record], files: SketchFiles, is_train: bool) -> Iterator[Record]:
    """Passes the records through, and writes their sketches. The files appear once the last record has passed.

    A training record's passages are from its whole content, and a held-out record's from its input alone.
    """
    with atomic_file(files.signatures) as signatures, atomic_file(files.passages) as passages:
        for record in records:
            input_text, content_text = record.content.comparable_texts or ("", "")
            for text in dict.fromkeys((input_text, content_text)):
                if words := list_normalized_words(text):
                    row = (record.index, text == input_text, text == content_text, _compute_signature(words))
                    signatures.write(np.array(row, dtype=SIGNATURE_DTYPE).tobytes())
                if text == (content_text if is_train else input_text):
                    rows = np.empty(len(hashes := _select_passages(words)), dtype=PASSAGE_DTYPE)
                    rows["number"], rows["hash"] = record.index, hashes
                    passages.write(rows.tobytes())
            yield record


def _compute_signature(words: list[str]) -> Array:
    shifted = (words[start:] for start in range(min(SHINGLE_WORDS, len(words))))
    minhash = RMinHash(num_perm=NUM_HASHES, seed=0)
    minhash.update(list(map(" ".join, zip(*shifted, strict=False))))
    # Two unequal hashes agree in 16 bits too seldom to move an estimate.
    return np.array(minhash.digest()).astype(np.uint16)


def _select_passages(words: list[str]) -> Array:
    if len(words) < PASSAGE_WORDS + WINNOWING_WINDOW - 1:
        return np.empty(0, dtype=np.uint64)
    word_hashes = np.fromiter(map(zlib.crc32, map(str.encode, words)), dtype=np.uint64)
    ngrams = np.convolve(word_hashes, _MULTIPLIERS, mode="valid")
    return np.unique(sliding_window_view(ngrams, WINNOWING_WINDOW).min(axis=1))
