"""The loss of the masked tokens, and of the sentences' order."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import AutoModelForMaskedLM, AutoModelForPreTraining

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array, Ragged
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.models.loading import Pretrained
from workflow_lib.models.pooling import first_tokens_apart
from workflow_lib.models.rows import NO_LABEL, Rows
from workflow_lib.shards.cache import TARGETS, Sample
from workflow_lib.tasks.language.model import LOSS, LanguageLearner, LanguageModel, Lesson, collate_lessons
from workflow_lib.tasks.learner import Loaded, Output, TaskModel
from workflow_lib.tasks.masked_lm.masking import Masker

GUESSES = 5


class OrderingModel(LanguageModel):
    """A sample's order weighs as much as its masked tokens together, so that the loss is the sum of two means."""

    def forward(self, batch: Batch) -> Output:
        with first_tokens_apart(self.net, batch):
            sums, outputs = self.sums(batch)
        logits, swapped = outputs[1][: batch["owners"]].float(), batch["swapped"]
        order = functional.cross_entropy(logits, swapped, reduction="none", ignore_index=NO_LABEL)
        counts = torch.stack([swapped != NO_LABEL, logits.argmax(-1) == swapped], dim=1)
        return Output(sums[:, LOSS].sum() + (order * batch["targets"]).sum(), (torch.cat([sums.detach(), counts], 1),))


class MaskedLearner(LanguageLearner):
    def __init__(self, masker: Masker, orders: bool) -> None:
        self._masker = masker
        self._orders = orders

    def build_model(self, base: Pretrained) -> TaskModel:
        if self._orders:
            return OrderingModel(base.load(AutoModelForPreTraining))
        return LanguageModel(base.load(AutoModelForMaskedLM))

    def collate(self, samples: Sequence[Sample], rows: Rows) -> Batch:
        masked = list(map(self._masker, samples))
        targets = np.array([sample.fields[TARGETS][0] for sample in samples], dtype=np.int64)
        # Whole words may not fill the planned count exactly. Then those that are masked stand for the rest.
        lessons = [
            [Lesson(each.ids, each.positions, each.labels, planned / len(each.labels))]
            for each, planned in zip(masked, targets, strict=True)
        ]
        batch = collate_lessons(lessons, rows)
        if self._orders:
            swapped = np.array([each.swapped for each in masked], dtype=np.int64)
            batch |= rows.token_types(Ragged.of([each.types for each in masked]))
            batch |= {"swapped": swapped, "targets": targets}
        return batch

    def prediction(self, record: Record, results: list[Array]) -> dict[str, Any]:
        order = {"ordered": 3, "order_correct": 4} if self._orders else {}
        counts = {name: int(sum(result[column] for result in results)) for name, column in order.items()}
        return super().prediction(record, [result[:3] for result in results]) | counts

    @torch.inference_mode()
    def answer(self, model: Loaded, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        encoder, receipt = model.encoder, model.encoder.setup.receipt
        mask = receipt.named_tokens["mask_token"]
        for text in texts:
            if mask not in text:
                raise ShardlineError(f"'{text[:60]}' has nothing to fill in. Write {mask} for a missing token.")
            first, *others = encoder.plain([piece.rstrip() for piece in text.split(mask)])
            rest = (token for tokens in others for token in (receipt.mask_id, *tokens.ids))
            ids = torch.tensor([*encoder.plain.opening, *first.ids, *rest, *encoder.plain.closing])
            if len(ids) > encoder.setup.cutoff_len:
                raise ShardlineError(f"'{text[:60]}' is longer than the model's {encoder.setup.cutoff_len} tokens.")
            best = (
                model.net(input_ids=ids[None].to(model.net.device))[0][0]
                .cpu()[ids == receipt.mask_id]
                .softmax(-1)
                .topk(GUESSES)
            )
            masks = [
                {encoder.decode([token]).strip(): round(chance, 4) for chance, token in zip(*row, strict=True)}
                for row in zip(best.values.tolist(), best.indices.tolist(), strict=True)
            ]
            yield {"output": " | ".join(next(iter(guesses)) for guesses in masks), "masks": masks}
