"""Draws a sample's masks, and the order of its halves, anew at each visit."""

from typing import NamedTuple

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.models.collator import IGNORE_INDEX
from workflow_lib.shards.cache import INPUT_IDS, NUM_TARGETS_FIELD, Sample

TOKEN_ROLES = "roles"
"""For each token, one of the following."""
SPECIAL, WORD_START, INSIDE_WORD, SENTENCE_START = range(4)


class MaskedSequence(NamedTuple):
    ids: Array
    positions: Array
    labels: Array
    token_type_ids: Array
    sentence_order_label: int
    """1 or 0, or `NO_LABEL` for a sample with no two sentences."""


class Masker:
    def __init__(self, max_ngram: int, mask_id: int, vocabulary: int, special_ids: list[int]) -> None:
        odds = 1 / np.arange(1, max_ngram + 1)
        self._ngram_probs = odds / odds.sum()
        self._mask_id = mask_id
        self._non_special_ids = np.setdiff1d(np.arange(vocabulary), special_ids)

    def __call__(self, sample: Sample) -> MaskedSequence:
        random = sample.make_rng()
        order, types, swapped = _sample_sentence_order(sample.fields[TOKEN_ROLES], random)
        original = sample.fields[INPUT_IDS][order].astype(np.int64)
        positions = self._sample_mask_positions(
            sample.fields[TOKEN_ROLES][order], int(sample.fields[NUM_TARGETS_FIELD][0]), random
        )
        ids, dice = original.copy(), random.random_sample(len(positions))
        ids[positions[dice < 0.8]] = self._mask_id
        ids[positions[dice >= 0.9]] = random.choice(self._non_special_ids, (dice >= 0.9).sum())
        return MaskedSequence(ids, positions, original[positions], types, swapped)

    def _sample_mask_positions(self, roles: Array, budget: int, random: np.random.RandomState) -> Array:
        """Runs of whole words, up to the budget. A run is shortened to fit, and none touches another."""
        edges = np.append(np.flatnonzero(roles != INSIDE_WORD), len(roles))
        sizes, is_word = np.diff(edges).tolist(), (roles[edges[:-1]] != SPECIAL).tolist()
        chosen = [False] * (len(sizes) + 1)
        runs = random.choice(len(self._ngram_probs), len(sizes), p=self._ngram_probs) + 1
        firsts = random.permutation(len(sizes)).tolist()
        for apart in (True, False):  # where there is no other room, runs may touch
            for first in firsts:
                for word in range(first, min(first + runs[first], len(sizes))) if budget else ():
                    touches = chosen[word + 1] or (word == first and chosen[word - 1])
                    if chosen[word] or not is_word[word] or sizes[word] > budget or (apart and touches):
                        break
                    chosen[word], budget = True, budget - sizes[word]
        return np.flatnonzero(np.repeat(chosen[:-1], sizes))


def _sample_sentence_order(roles: Array, random: np.random.RandomState) -> tuple[Array, Array, int]:
    """A sample with sentence starts ends in a spare separator, which moves between its halves."""
    order, cuts = np.arange(len(roles)), np.flatnonzero(roles == SENTENCE_START)
    if not len(cuts):
        return order, np.zeros_like(order), IGNORE_INDEX
    cut, swapped, text = random.choice(cuts), random.randint(2), np.flatnonzero(roles != SPECIAL)
    first, second = (text[text < cut], text[text >= cut])[:: -1 if swapped else 1]
    opening, separator, closing = order[: text[0]], order[-1:], order[text[-1] + 1 : -1]
    return np.concatenate([opening, first, separator, second, closing]), order > len(opening) + len(first), swapped
