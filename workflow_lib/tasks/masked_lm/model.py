"""The loss of the masked tokens, and of the sentences' order."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import AutoModelForMaskedLM, AutoModelForPreTraining

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array, RaggedArray
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.models.collator import IGNORE_INDEX, SequenceCollator
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.pooling import pool_first_tokens
from workflow_lib.shards.cache import NUM_TARGETS_FIELD, Sample
from workflow_lib.tasks.language.model import (
    LOSS_COLUMN,
    LabelledSequence,
    LanguageLearner,
    LanguageModel,
    collate_labelled_sequences,
)
from workflow_lib.tasks.learner import InferenceContext, TaskModel, TaskOutput
from workflow_lib.tasks.masked_lm.masking import Masker

FILL_MASK_TOP_K = 5


class SentenceOrderModel(LanguageModel):
    """A sample's order weighs as much as its masked tokens together, so that the loss is the sum of two means."""

    def forward(self, batch: Batch) -> TaskOutput:
        with pool_first_tokens(self.net, batch):
            sums, outputs = self.compute_sample_sums(batch)
        logits, swapped = outputs[1][: batch["owners"]].float(), batch["swapped"]
        order = functional.cross_entropy(logits, swapped, reduction="none", ignore_index=IGNORE_INDEX)
        counts = torch.stack([swapped != IGNORE_INDEX, logits.argmax(-1) == swapped], dim=1)
        return TaskOutput(
            sums[:, LOSS_COLUMN].sum() + (order * batch["targets"]).sum(), (torch.cat([sums.detach(), counts], 1),)
        )


class MaskedLmLearner(LanguageLearner):
    def __init__(self, masker: Masker, sentence_order: bool) -> None:
        self._masker = masker
        self._sentence_order = sentence_order

    def build_model(self, base: ModelLoader) -> TaskModel:
        if self._sentence_order:
            return SentenceOrderModel(base.load(AutoModelForPreTraining))
        return LanguageModel(base.load(AutoModelForMaskedLM))

    def collate(self, samples: Sequence[Sample], rows: SequenceCollator) -> Batch:
        masked = list(map(self._masker, samples))
        targets = np.array([sample.fields[NUM_TARGETS_FIELD][0] for sample in samples], dtype=np.int64)
        # Whole words may not fill the planned count exactly. Then those that are masked stand for the rest.
        lessons = [
            [LabelledSequence(each.ids, each.positions, each.labels, planned / len(each.labels))]
            for each, planned in zip(masked, targets, strict=True)
        ]
        batch = collate_labelled_sequences(lessons, rows)
        if self._sentence_order:
            swapped = np.array([each.sentence_order_label for each in masked], dtype=np.int64)
            batch |= rows.collate_token_types(RaggedArray.from_sequences([each.token_type_ids for each in masked]))
            batch |= {"swapped": swapped, "targets": targets}
        return batch

    def prediction(self, record: Record, results: list[Array]) -> dict[str, Any]:
        order = {"ordered": 3, "order_correct": 4} if self._sentence_order else {}
        counts = {name: int(sum(result[column] for result in results)) for name, column in order.items()}
        return super().prediction(record, [result[:3] for result in results]) | counts

    @torch.inference_mode()
    def answer(self, model: InferenceContext, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        encoder, receipt = model.encoder, model.encoder.setup.tokenizer_metadata
        mask = receipt.named_tokens["mask_token"]
        for text in texts:
            if mask not in text:
                raise ShardlineError(f"'{text[:60]}' has nothing to fill in. Write {mask} for a missing token.")
            first, *others = encoder.plain_tokenizer([piece.rstrip() for piece in text.split(mask)])
            rest = (token for tokens in others for token in (receipt.mask_id, *tokens.ids))
            ids = torch.tensor(
                [*encoder.plain_tokenizer.prefix_ids, *first.ids, *rest, *encoder.plain_tokenizer.suffix_ids]
            )
            if len(ids) > encoder.setup.cutoff_len:
                raise ShardlineError(f"'{text[:60]}' is longer than the model's {encoder.setup.cutoff_len} tokens.")
            best = (
                model.net(input_ids=ids[None].to(model.net.device))[0][0]
                .cpu()[ids == receipt.mask_id]
                .softmax(-1)
                .topk(FILL_MASK_TOP_K)
            )
            masks = [
                {encoder.decode([token]).strip(): round(chance, 4) for chance, token in zip(*row, strict=True)}
                for row in zip(best.values.tolist(), best.indices.tolist(), strict=True)
            ]
            yield {"output": " | ".join(next(iter(guesses)) for guesses in masks), "masks": masks}
