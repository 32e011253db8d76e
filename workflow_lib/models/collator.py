"""Lays token sequences out as a model's input: in one packed row, or in padded rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workflow_lib.core.arrays import Array, RaggedArray
from workflow_lib.shards.cache import TOKEN_TYPE_IDS

IGNORE_INDEX = -100
"""As in torch's losses."""


@dataclass(frozen=True)
class SequenceCollator:
    packed: bool
    pad_id: int

    def collate(self, sequences: Sequence[Array] | RaggedArray) -> tuple[dict[str, Any], Array]:
        """The inputs, and where each sequence starts in the flattened output.

        With no sequences it gives one token to run on, so that an idle rank still joins the collectives.
        """
        given = sequences if isinstance(sequences, RaggedArray) else RaggedArray.from_sequences(sequences)
        sizes, values = given if given.lengths else RaggedArray((1,), np.array([self.pad_id]))
        lengths, tokens = np.array(sizes), values.astype(np.int64)
        inputs: dict[str, Any]
        if self.packed:
            starts = lengths.cumsum() - lengths
            positions = np.arange(len(tokens)) - starts.repeat(lengths)
            inputs = {"input_ids": tokens[None], "position_ids": positions[None], "lengths": sizes}
        else:
            is_real = np.arange(lengths.max()) < lengths[:, None]
            starts = np.arange(len(sizes)) * lengths.max()
            inputs = {
                "input_ids": np.full(is_real.shape, self.pad_id),
                "attention_mask": is_real.astype(np.int64),
            }
            inputs["input_ids"][is_real] = tokens
        return inputs, starts[: len(given.lengths)]

    def collate_token_types(self, types: RaggedArray) -> dict[str, Array]:
        if self.packed and types.lengths:
            return {TOKEN_TYPE_IDS: types.values.astype(np.int64)[None]}
        return {TOKEN_TYPE_IDS: SequenceCollator(self.packed, 0).collate(types)[0]["input_ids"]}
