"""Draws the masks of a sample, and the order of its two halves, anew each time that the sample is trained on."""

from typing import NamedTuple

import numpy as np

from workflow_lib.core.arrays import Array
from workflow_lib.models.collator import IGNORE_INDEX
from workflow_lib.shards.cache import INPUT_IDS, NUM_TARGETS_FIELD, Sample

TOKEN_ROLES = "roles"
"""The sample field with each token's role, which is one of the four values below."""
SPECIAL, WORD_START, INSIDE_WORD, SENTENCE_START = range(4)
"""The roles: a special token, a word's first token, a later token of a word, and a sentence's first token.

`SENTENCE_START` marks where a sample may be split in two. It occurs only with `task.sentence_order`, and never at a
sample's first word. With `task.whole_words` off, every token counts as a word.
"""


class MaskedSequence(NamedTuple):
    """A sample after masking: the input `ids`, the `positions` to predict, and their original tokens as `labels`."""

    ids: Array
    positions: Array
    labels: Array
    token_type_ids: Array
    """For each token, whether it is in the half that comes second in `ids`. All 0 if the sample is not split."""
    sentence_order_label: int
    """1 if the halves were swapped, and 0 if not.

    It is `IGNORE_INDEX` if the sample has fewer than two sentences, or if `task.sentence_order` is off.
    """


class Masker:
    """Applies BERT's masking to runs of up to `max_ngram` words.

    `mask_id` is the mask token, and `vocabulary` is the vocabulary's size. `special_ids` are never drawn as random
    replacements.
    """

    def __init__(self, max_ngram: int, mask_id: int, vocabulary: int, special_ids: list[int]) -> None:
        weights = 1 / np.arange(1, max_ngram + 1)
        self._ngram_probs = weights / weights.sum()
        self._mask_id = mask_id
        self._non_special_ids = np.setdiff1d(np.arange(vocabulary), special_ids)

    def __call__(self, sample: Sample) -> MaskedSequence:
        """Picks tokens with the sample's RNG. 80% become the mask token, 10% a random token, and 10% stay."""
        rng, roles = sample.make_rng(), sample.fields[TOKEN_ROLES]
        order, types, swapped = _sample_sentence_order(roles, rng)
        original = sample.fields[INPUT_IDS][order].astype(np.int64)
        positions = self._sample_mask_positions(roles[order], int(sample.fields[NUM_TARGETS_FIELD][0]), rng)
        ids, draws = original.copy(), rng.random_sample(len(positions))
        ids[positions[draws < 0.8]] = self._mask_id
        ids[positions[draws >= 0.9]] = rng.choice(self._non_special_ids, (draws >= 0.9).sum())
        return MaskedSequence(ids, positions, original[positions], types, swapped)

    def _sample_mask_positions(self, roles: Array, budget: int, rng: np.random.RandomState) -> Array:
        """Picks runs of whole words, up to `budget` tokens. A run is shortened to fit, and runs are kept apart."""
        edges = np.append(np.flatnonzero(roles != INSIDE_WORD), len(roles))
        sizes, is_word = np.diff(edges).tolist(), (roles[edges[:-1]] != SPECIAL).tolist()
        chosen = [False] * (len(sizes) + 1)
        runs = rng.choice(len(self._ngram_probs), len(sizes), p=self._ngram_probs) + 1
        firsts = rng.permutation(len(sizes)).tolist()
        for apart in (True, False):  # runs may touch only if the budget cannot be spent otherwise
            for first in firsts:
                if not budget:
                    break
                for word in range(first, min(first + runs[first], len(sizes))):
                    touches = chosen[word + 1] or (word == first and chosen[word - 1])
                    if chosen[word] or not is_word[word] or sizes[word] > budget or (apart and touches):
                        break
                    chosen[word], budget = True, budget - sizes[word]
        return np.flatnonzero(np.repeat(chosen[:-1], sizes))


def _sample_sentence_order(roles: Array, rng: np.random.RandomState) -> tuple[Array, Array, int]:
    """Splits a sample at a random sentence and may swap the halves. Returns the token order, types and label.

    A sample with sentence starts ends in a spare separator, which is moved between the halves.
    """
    order, sentence_starts = np.arange(len(roles)), np.flatnonzero(roles == SENTENCE_START)
    if not len(sentence_starts):
        return order, np.zeros_like(order), IGNORE_INDEX
    split, swapped, text = rng.choice(sentence_starts), rng.randint(2), np.flatnonzero(roles != SPECIAL)
    first, second = text[text < split], text[text >= split]
    if swapped:
        first, second = second, first
    prefix, separator, suffix = order[: text[0]], order[-1:], order[text[-1] + 1 : -1]
    return np.concatenate([prefix, first, separator, second, suffix]), order > len(prefix) + len(first), swapped
