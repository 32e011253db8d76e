"""Computes the loss of the masked tokens and, optionally, of sentence-order prediction.

In a batch, `owners` is the number of samples, and `targets` is each sample's planned number of masked tokens. `swapped`
is 1 for a sample whose halves were swapped, 0 if they were not, and `IGNORE_INDEX` if it has no halves.
"""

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
from workflow_lib.tasks.language.model import LOSS_COLUMN, LabelledSequence, LanguageLearner, LanguageModel
from workflow_lib.tasks.learner import InferenceContext, TaskModel, TaskOutput
from workflow_lib.tasks.masked_lm.masking import Masker

FILL_MASK_TOP_K = 5
"""The number of candidate tokens that `shardline predict` lists for each mask."""


class SentenceOrderModel(LanguageModel):
    """A masked language model that also predicts whether a sample's two halves were swapped.

    A sample's order loss weighs as much as all its masked tokens, so that a step's loss is the sum of two means.
    `net` is the wrapped transformers model.
    """

    def forward(self, batch: Batch) -> TaskOutput:
        """Returns the summed loss, and five scores for each sample.

        They are the masked tokens' summed loss, their number and how many were right, and then whether the sample has
        an order to predict, and whether that was right.
        """
        with pool_first_tokens(self.net, batch):
            sums, outputs = self.compute_sample_sums(batch)
        logits, swapped = outputs[1][: batch["owners"]].float(), batch["swapped"]
        order_losses = functional.cross_entropy(logits, swapped, reduction="none", ignore_index=IGNORE_INDEX)
        counts = torch.stack([swapped != IGNORE_INDEX, logits.argmax(-1) == swapped], dim=1)
        loss = sums[:, LOSS_COLUMN].sum() + (order_losses * batch["targets"]).sum()
        return TaskOutput(loss, (torch.cat([sums.detach(), counts], 1),))


class MaskedLmLearner(LanguageLearner):
    """The learner of the `masked_lm` task."""

    def __init__(self, masker: Masker, sentence_order: bool) -> None:
        self._masker = masker
        self._sentence_order = sentence_order

    def build_model(self, base: ModelLoader) -> TaskModel:
        """Loads the base model with its masked-LM head, and with its sentence-order head if that is trained."""
        if self._sentence_order:
            return SentenceOrderModel(base.load(AutoModelForPreTraining))
        return LanguageModel(base.load(AutoModelForMaskedLM))

    def collate(self, samples: Sequence[Sample], rows: SequenceCollator) -> Batch:
        """Masks the samples, and builds a micro-batch whose labels are the original tokens."""
        masked = list(map(self._masker, samples))
        targets = np.array([sample.fields[NUM_TARGETS_FIELD][0] for sample in samples], dtype=np.int64)
        # Whole words may not fill the planned count exactly. The masked tokens are then weighted up to that count.
        pairs = zip(masked, targets, strict=True)
        groups = [[LabelledSequence(seq.ids, seq.positions, seq.labels, n / len(seq.labels))] for seq, n in pairs]
        batch = self.collate_labelled(groups, rows)
        if self._sentence_order:
            swapped = np.array([seq.sentence_order_label for seq in masked], dtype=np.int64)
            batch |= rows.collate_token_types(RaggedArray.from_sequences([seq.token_type_ids for seq in masked]))
            batch |= {"swapped": swapped, "targets": targets}
        return batch

    def prediction(self, record: Record, results: list[Array]) -> dict[str, Any]:
        """Returns a record's line of the predictions file, with sums over the record's samples.

        `summed_loss`, `tokens` and `correct` are the masked tokens' loss, their number and how many were right. With
        sentence order, `ordered` counts the samples that had an order to predict, and `order_correct` those that were
        right.
        """
        columns = {"ordered": 3, "order_correct": 4} if self._sentence_order else {}
        counts = {name: int(sum(result[column] for result in results)) for name, column in columns.items()}
        return super().prediction(record, [result[:3] for result in results]) | counts

    @torch.inference_mode()
    def answer(self, model: InferenceContext, texts: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Fills the mask tokens in each text. Yields the best tokens as `output`, and the candidates as `masks`."""
        encoder, mask_id = model.encoder, model.encoder.metadata.mask_id
        mask = encoder.metadata.named_tokens["mask_token"]
        for text in texts:
            if mask not in text:
                raise ShardlineError(f"'{text[:60]}' has nothing to fill in. Write {mask} for a missing token.")
            first, *others = encoder.plain_tokenizer([piece.rstrip() for piece in text.split(mask)])
            rest = (token for tokens in others for token in (mask_id, *tokens.ids))
            ids = torch.tensor([*encoder.prefix_ids, *first.ids, *rest, *encoder.suffix_ids])
            if len(ids) > encoder.setup.cutoff_len:
                raise ShardlineError(f"'{text[:60]}' is longer than the model's {encoder.setup.cutoff_len} tokens.")
            logits = model.net(input_ids=ids[None].to(model.net.device))[0][0].cpu()
            best = logits[ids == mask_id].softmax(-1).topk(FILL_MASK_TOP_K)
            masks = [
                {encoder.decode([token]).strip(): round(prob, 4) for prob, token in zip(*row, strict=True)}
                for row in zip(best.values.tolist(), best.indices.tolist(), strict=True)
            ]
            yield {"output": " | ".join(next(iter(guesses)) for guesses in masks), "masks": masks}
