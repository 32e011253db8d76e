"""For each type and each pair of a first and a last word, whether that is an entity. Any spans may overlap."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array, join
from workflow_lib.tasks.learner import Output
from workflow_lib.tasks.ner.encode import Words
from workflow_lib.tasks.ner.heads.base import NerHead, Scores
from workflow_lib.tasks.ner.heads.candidates import PRIOR, best_disjoint, positive, sigmoid
from workflow_lib.tasks.ner.heads.losses import decision_loss
from workflow_lib.tasks.ner.predictions import Prediction


class Biaffine(nn.Module):
    """Scores only the band of widths that entities have, so memory is linear in a packed row's length."""

    def __init__(self, size: int, types: int, widest: int) -> None:
        super().__init__()
        self.pairing = nn.Linear(size, types * (size + 1))
        self.width_bias = nn.Parameter(torch.zeros(widest * types))
        self._types, self._widest = types, widest

    def forward(self, features: Tensor) -> Tensor:
        """From (words, 2 * size) to (first word, further words, type)."""
        first, last = functional.gelu(features).chunk(2, dim=1)
        asking = self.pairing(first).unflatten(1, (self._types, last.shape[1] + 1))
        last = functional.pad(functional.pad(last, (0, 1), value=1), (0, 0, 0, self._widest))[:, :, None]
        band = [(asking @ last[further : further + len(first)])[:, :, 0] for further in range(self._widest)]
        return torch.stack(band, dim=1).float() + self.width_bias.view(self._widest, self._types) + PRIOR


class BiaffineHead(NerHead):
    """An entity belongs to the window that owns its first word, and may end in that window's context."""

    reads_context = True

    def layer(self) -> nn.Module:
        return Biaffine(len(self.outputs) // 2, len(self.type_ids), self.shape.widest)

    def targets(self, samples: Sequence[Words]) -> Batch:
        return {
            "labels": join(map(self._cells, samples), self.shape.widest, len(self.type_ids), dtype=bool),
            "is_owned": join((np.arange(len(words.starts)) < words.owned for words in samples), dtype=bool),
            "words_left": join(len(words.starts) - np.arange(words.owned) for words in samples),
        }

    def forward(self, rows: Tensor, batch: Batch, layer: Any) -> Output:
        logits = layer(rows)[batch["is_owned"]]
        real = torch.arange(self.shape.widest, device=rows.device) < batch["words_left"][:, None]
        loss = decision_loss(logits[real], batch["labels"][real], self.settings.loss_type)
        return Output(loss, (logits.detach().masked_fill(~real[:, :, None], -torch.inf),))

    def decode(self, records: Sequence[Scores]) -> list[Prediction]:
        return list(map(self._spans, records))

    def _spans(self, scores: Scores) -> Prediction:
        gains = positive(scores[0], self.shape.types)
        return Prediction(
            {span: sigmoid(gains[span]) for span in (gains if self.shape.overlapping else best_disjoint(gains))}
        )

    def _cells(self, words: Words) -> Array:
        cells = np.zeros((words.owned, self.shape.widest, len(self.type_ids)), dtype=bool)
        for label, start, end in self.known(words.spans):
            if start >= 0 and end - start <= self.shape.widest:
                cells[start, end - start - 1, self.type_ids[label]] = True
        return cells
