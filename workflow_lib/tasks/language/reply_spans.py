"""How a chat sample stores which of its tokens are trained."""

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.shards.cache import INPUT_IDS, Sample

REPLY_SPANS = "stretches"
"""The start and end of each trained reply."""
REPLY_WEIGHTS = "weights"
"""Of each of those."""


def token_loss_weights(sample: Sample) -> Array:
    weights = np.zeros(len(sample.fields[INPUT_IDS]), dtype=np.float32)
    for (start, end), weight in zip(
        sample.fields[REPLY_SPANS].reshape(-1, 2), sample.fields[REPLY_WEIGHTS], strict=True
    ):
        weights[start:end] = weight
    return weights


def reply_token_ids(sample: Sample) -> list[Array]:
    return [sample.fields[INPUT_IDS][start:end] for start, end in sample.fields[REPLY_SPANS].reshape(-1, 2)]
