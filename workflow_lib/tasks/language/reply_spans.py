"""Defines and reads the fields in which a chat sample stores which of its tokens are in the loss."""

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.shards.cache import INPUT_IDS, Sample

REPLY_SPANS = "stretches"
"""The sample field with the start and exclusive end of each trained reply, flattened."""
REPLY_WEIGHTS = "weights"
"""The sample field with the loss weight of each trained reply."""


def token_loss_weights(sample: Sample) -> Array:
    """Returns each token's weight in the loss: its reply's weight, or 0 outside the trained replies."""
    weights = np.zeros(len(sample.fields[INPUT_IDS]), dtype=np.float32)
    spans = sample.fields[REPLY_SPANS].reshape(-1, 2)
    for (start, end), weight in zip(spans, sample.fields[REPLY_WEIGHTS], strict=True):
        weights[start:end] = weight
    return weights


def reply_token_ids(sample: Sample) -> list[Array]:
    """Returns the token ids of each trained reply."""
    return [sample.fields[INPUT_IDS][start:end] for start, end in sample.fields[REPLY_SPANS].reshape(-1, 2)]
