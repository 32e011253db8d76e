"""For each type and each pair of a first and a last word, whether that is an entity. Any spans may overlap."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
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
    """Scores only the band of widths that entities have, so memory is linear in a packed row's length."""

    def __init__(self, hidden_size: int, num_types: int, max_width: int) -> None:
        super().__init__()
        self.pairing = nn.Linear(hidden_size, num_types * (hidden_size + 1))
        self.width_bias = nn.Parameter(torch.zeros(max_width * num_types))
        self._num_types, self._max_width = num_types, max_width

    def forward(self, features: Tensor) -> Tensor:
        """From (words, 2 * size) to (first word, further words, type)."""
        first, last = functional.gelu(features).chunk(2, dim=1)
        asking = self.pairing(first).unflatten(1, (self._num_types, last.shape[1] + 1))
        last = functional.pad(functional.pad(last, (0, 1), value=1), (0, 0, 0, self._max_width))[:, :, None]
        band = [(asking @ last[further : further + len(first)])[:, :, 0] for further in range(self._max_width)]
        return torch.stack(band, dim=1).float() + self.width_bias.view(self._max_width, self._num_types) + PRIOR_LOGIT


class BiaffineHead(NerHead):
    """An entity belongs to the window that owns its first word, and may end in that window's context."""

    uses_right_context = True

    def build_module(self) -> nn.Module:
        return Biaffine(len(self.output_names) // 2, len(self.type_ids), self.config.widest)

    def collate_targets(self, samples: Sequence[SampleWords]) -> Batch:
        return {
            "labels": concat_arrays(
                map(self._span_labels, samples), self.config.widest, len(self.type_ids), dtype=bool
            ),
            "is_owned": concat_arrays(
                (np.arange(len(words.token_positions)) < words.num_targets for words in samples), dtype=bool
            ),
            "words_left": concat_arrays(len(words.token_positions) - np.arange(words.num_targets) for words in samples),
        }

    def forward(self, word_outputs: Tensor, batch: Batch, module: Any) -> TaskOutput:
        logits = module(word_outputs)[batch["is_owned"]]
        real = torch.arange(self.config.widest, device=word_outputs.device) < batch["words_left"][:, None]
        loss = binary_loss(logits[real], batch["labels"][real], self.settings.loss_type)
        return TaskOutput(loss, (logits.detach().masked_fill(~real[:, :, None], -torch.inf),))

    def decode(self, records: Sequence[HeadScores]) -> list[NerPrediction]:
        return list(map(self._decode_record, records))

    def _decode_record(self, scores: HeadScores) -> NerPrediction:
        gains = find_positive_spans(scores[0], self.config.types)
        return NerPrediction(
            {
                span: sigmoid(gains[span])
                for span in (gains if self.config.overlapping else select_non_overlapping(gains))
            }
        )

    def _span_labels(self, words: SampleWords) -> Array:
        cells = np.zeros((words.num_targets, self.config.widest, len(self.type_ids)), dtype=bool)
        for label, start, end in self.filter_known_types(words.spans):
            if start >= 0 and end - start <= self.config.widest:
                cells[start, end - start - 1, self.type_ids[label]] = True
        return cells
