"""Collates token sequences into a model's input: one packed row, or a padded row for each sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workflow_lib.core.arrays import Array, RaggedArray
from workflow_lib.shards.cache import TOKEN_TYPE_IDS

IGNORE_INDEX = -100
"""The label of a position that adds nothing to the loss, as in torch's losses."""


@dataclass(frozen=True)
class SequenceCollator:
    """Joins sequences into one row if `packed`, and otherwise pads them on the right with `pad_id`."""

    packed: bool
    pad_id: int

    def collate(self, sequences: Sequence[Array] | RaggedArray) -> tuple[dict[str, Any], Array]:
        """Returns the model's inputs, and the position at which each sequence starts in the flattened output.

        With no sequences the input is one padding token, so that an idle rank still joins the collective calls.

        Packed inputs are `input_ids`, `position_ids` that restart at each sequence, and the sequences' `lengths`.
        Padded inputs are `input_ids` and `attention_mask`.
        """
        ragged = sequences if isinstance(sequences, RaggedArray) else RaggedArray.from_sequences(sequences)
        sizes, values = ragged if ragged.lengths else RaggedArray((1,), np.array([self.pad_id]))
        lengths, tokens = np.array(sizes), values.astype(np.int64)
        inputs: dict[str, Any]
        if self.packed:
            starts = lengths.cumsum() - lengths
            positions = np.arange(len(tokens)) - starts.repeat(lengths)
            inputs = {"input_ids": tokens[None], "position_ids": positions[None], "lengths": sizes}
        else:
            mask = np.arange(lengths.max()) < lengths[:, None]
            starts = np.arange(len(sizes)) * lengths.max()
            inputs = {"input_ids": np.full(mask.shape, self.pad_id), "attention_mask": mask.astype(np.int64)}
            inputs["input_ids"][mask] = tokens
        return inputs, starts[: len(ragged.lengths)]

    def collate_token_types(self, types: RaggedArray) -> dict[str, Array]:
        """Returns the `token_type_ids` input."""
        return {TOKEN_TYPE_IDS: self.collate_per_token(types)}

    def collate_per_token(self, values: RaggedArray) -> Array:
        """Returns a number for each token, in the layout that `collate` gives the tokens and padded with 0."""
        if self.packed and values.lengths:
            return values.values.astype(np.int64)[None]
        return np.asarray(SequenceCollator(self.packed, 0).collate(values)[0]["input_ids"])
