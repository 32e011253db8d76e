"""Whole sentences under a table of transitions: the best tags of each, and how likely each tag is."""

from collections.abc import Sequence

import numpy as np
import torch

from workflow_lib.core.arrays import Array
from workflow_lib.kernels.crf import compute_marginals, viterbi
from workflow_lib.tagging.transitions import BOUNDARY_INDEX


class LinearChainDecoder:
    def __init__(self, emissions: Sequence[Array], transitions: Array) -> None:
        """Both are in logarithms, with minus infinity for what is forbidden."""
        self._lengths = list(map(len, emissions))
        joined, self._ends = np.concatenate(emissions, dtype=float), np.cumsum(self._lengths)
        joined[self._ends - self._lengths] += transitions[BOUNDARY_INDEX, :BOUNDARY_INDEX]
        joined[self._ends - 1] += transitions[:BOUNDARY_INDEX, BOUNDARY_INDEX]
        self._scores = [
            torch.as_tensor(scores, dtype=torch.float64, device=viterbi.fused_device)
            for scores in (joined, transitions[:BOUNDARY_INDEX, :BOUNDARY_INDEX])
        ]

    def best_paths(self) -> list[list[int]]:
        emissions, between = self._scores
        return [path.tolist() for path in self._split_by_sentence(viterbi(emissions, between, self._lengths))]

    def marginals(self) -> list[Array]:
        emissions, between = self._scores
        return self._split_by_sentence(compute_marginals(emissions, between, self._lengths))

    def _split_by_sentence(self, words: torch.Tensor) -> list[Array]:
        return np.split(words.cpu().numpy(), self._ends[:-1])
