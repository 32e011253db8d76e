"""Defines the biaffine head, which classifies each pair of a first and a last word as an entity of each type or not.

A long record is split into windows, one for each sample. A window's target words are the ones that it is trained on and
predicts, and the words around them are only context.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn
from torch.nn import functional

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array, concat_arrays
from workflow_lib.tasks.learner import TaskOutput
from workflow_lib.tasks.ner.encode import SampleWords
from workflow_lib.tasks.ner.heads.base import HeadScores, NerHead
from workflow_lib.tasks.ner.heads.losses import binary_loss
from workflow_lib.tasks.ner.heads.span_decoding import PRIOR_LOGIT, find_positive_spans, select_non_overlapping, sigmoid
from workflow_lib.tasks.ner.predictions import NerPrediction


class Biaffine(nn.Module):
    """Scores spans of up to `max_width` words only, so that memory is linear in the length of a packed row.

    `hidden_size` is the number of features that a word has as a start, and as an end. It is not the transformer's
    hidden size. `num_types` is the number of entity types.
    """

    def __init__(self, hidden_size: int, num_types: int, max_width: int) -> None:
        super().__init__()
        self.pairing = nn.Linear(hidden_size, num_types * (hidden_size + 1))
        """Maps a first word's features to a vector for each type, whose product with a last word's is the score."""
        self.width_bias = nn.Parameter(torch.zeros(max_width * num_types))
        """A learned bias for each width and type of span, flattened."""
        self._num_types, self._max_width = num_types, max_width

    def project(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each word's vectors as a start, one for each type, and as an end. Their product is a span's score."""
        first, last = functional.gelu(features).chunk(2, dim=-1)
        queries = self.pairing(first).unflatten(-1, (self._num_types, last.shape[-1] + 1))
        return queries, functional.pad(last, (0, 1), value=1)

    def forward(self, features: Tensor) -> Tensor:
        """Maps start and end features, `(words, 2 * hidden_size)`, to logits, `(first word, width - 1, type)`."""
        queries, last = self.project(features)
        last = functional.pad(last, (0, 0, 0, self._max_width))[:, :, None]
        band = [(queries @ last[extra : extra + len(queries)])[:, :, 0] for extra in range(self._max_width)]
        return torch.stack(band, dim=1).float() + self.width_bias.view(self._max_width, self._num_types) + PRIOR_LOGIT


class BiaffineHead(NerHead):
    """Decides on every span separately, so entities may overlap in any way.

    An entity belongs to the window in which its first word is a target, and may end in that window's context.
    `settings` is the run's `task` block, `output_names` names the classifier's outputs, and `type_ids` has the index of
    each entity type. `config` holds the types, the most words in an entity (`widest`), and whether entities may
    overlap.
    """

    uses_right_context = True
    """`forward` also gets a row for each context word after a window's targets, since an entity may end there."""

    def build_module(self) -> nn.Module:
        """Returns a newly initialised `Biaffine` module, which holds the head's weights beyond the token classifier."""
        return Biaffine(len(self.output_names) // 2, len(self.type_ids), self.config.widest)

    def collate_targets(self, samples: Sequence[SampleWords]) -> Batch:
        """Returns the arrays that `forward` needs for its loss.

        `labels` says which spans are entities, as `(target word, width - 1, type)`. `target_rows` lists the rows of
        `word_outputs` that are target words. `words_left` has, for each target word, the number of words from it to its
        window's end, itself and the context included. Where labels are partial, `known` says which spans count.
        """
        labels = concat_arrays(map(self._span_labels, samples), self.config.widest, len(self.type_ids), dtype=bool)
        is_target = (np.arange(len(words.token_positions)) < words.num_targets for words in samples)
        words_left = concat_arrays(len(words.token_positions) - np.arange(words.num_targets) for words in samples)
        target_rows = np.flatnonzero(concat_arrays(is_target, dtype=bool))
        targets: Batch = {"labels": labels, "target_rows": target_rows, "words_left": words_left}
        if self.has_partial_labels(samples):
            targets["known"] = labels | np.concatenate(list(map(self._mask_known, samples)))
        return targets

    def forward(self, word_outputs: Tensor, batch: Batch, module: Any) -> TaskOutput:
        """Returns the summed binary loss of the spans inside their window. The scores are the spans' logits.

        `word_outputs` has the token classifier's outputs, one row for each word, and `module` is the `Biaffine` from
        `build_module`. A span that runs past its window's end has the logit minus infinity.
        """
        logits = module(word_outputs)[batch["target_rows"]]
        in_window = torch.arange(self.config.widest, device=word_outputs.device) < batch["words_left"][:, None]
        counted = in_window[:, :, None] & batch.get("known", True)
        loss = binary_loss(logits, batch["labels"], self.settings.loss_type, mask=counted)
        return TaskOutput(loss, (logits.detach().masked_fill(~in_window[:, :, None], -torch.inf),))

    def decode(self, records: Sequence[HeadScores]) -> list[NerPrediction]:
        """Returns each record's entities, given the scores of `forward` with the rows of its windows joined.

        The entities are all the spans with a positive logit if training entities overlapped, and otherwise the disjoint
        set of those spans that has the greatest sum of logits.
        """
        return list(map(self._decode_record, records))

    def describe_decoding(self, module: Any) -> dict[str, Any]:
        """Returns the `span_bias` of each width and type."""
        return {"span_bias": (module.width_bias.view(self.config.widest, -1) + PRIOR_LOGIT).tolist()}

    def _decode_record(self, scores: HeadScores) -> NerPrediction:
        logits = find_positive_spans(scores[0], self.config.types)
        spans = list(logits) if self.config.overlapping else select_non_overlapping(logits)
        return NerPrediction({span: sigmoid(logits[span]) for span in spans})

    def _mask_known(self, words: SampleWords) -> Array:
        """A span is open only if all its words are unknown, since one that has a word of no entity is none either."""
        by_width = sliding_window_view(np.pad(words.mask_unknown(), (0, self.config.widest)), self.config.widest)
        is_open = np.logical_and.accumulate(by_width[: words.num_targets], axis=1)
        return np.asarray(~(is_open[:, :, None] | np.isin(self.config.types, self.list_missing_types(words))))

    def _span_labels(self, words: SampleWords) -> Array:
        labels = np.zeros((words.num_targets, self.config.widest, len(self.type_ids)), dtype=bool)
        for label, start, end in self.filter_known_types(words.spans):
            if start >= 0 and end - start <= self.config.widest:
                labels[start, end - start - 1, self.type_ids[label]] = True
        return labels
