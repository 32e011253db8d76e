"""Decodes whole sentences under a table of tag transitions: the best path, and each tag's probability."""

from collections.abc import Sequence

import numpy as np
import torch

from workflow_lib.core.arrays import Array
from workflow_lib.kernels.crf import compute_marginals, viterbi
from workflow_lib.tagging.transitions import BOUNDARY_INDEX


class LinearChainDecoder:
    """Runs Viterbi and forward-backward on several sentences at once.

    `emissions` has a `(words, tags)` array for each sentence. `transitions` has an extra row and column for the
    sentence's start and end. Both are in log space, with minus infinity for what is forbidden.
    """

    def __init__(self, emissions: Sequence[Array], transitions: Array) -> None:
        self._lengths = list(map(len, emissions))
        joined, self._ends = np.concatenate(emissions, dtype=float), np.cumsum(self._lengths)
        joined[self._ends - self._lengths] += transitions[BOUNDARY_INDEX, :BOUNDARY_INDEX]
        joined[self._ends - 1] += transitions[:BOUNDARY_INDEX, BOUNDARY_INDEX]
        between = transitions[:BOUNDARY_INDEX, :BOUNDARY_INDEX]
        self._emissions = torch.as_tensor(joined, dtype=torch.float64, device=viterbi.fused_device)
        self._transitions = torch.as_tensor(between, dtype=torch.float64, device=viterbi.fused_device)

    def best_paths(self) -> list[list[int]]:
        """Returns the tag ids of each sentence's highest-scoring path."""
        tag_ids = viterbi(self._emissions, self._transitions, self._lengths)
        return [path.tolist() for path in self._split_by_sentence(tag_ids)]

    def marginals(self) -> list[Array]:
        """Returns, for each sentence, the probability of each tag at each word."""
        return self._split_by_sentence(compute_marginals(self._emissions, self._transitions, self._lengths))

    def _split_by_sentence(self, words: torch.Tensor) -> list[Array]:
        return np.split(words.cpu().numpy(), self._ends[:-1])
