"""Defines the model, the batches and the greedy generation of every task that predicts tokens."""

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array, concat_arrays
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.models.chunked_lm_head import check_chunked_lm_head, score_labels, sum_label_losses
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.packing import build_model_inputs
from workflow_lib.models.router_loss import ROUTING_STATS_KEY, RouterLoss, RoutingStats
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.learner import InferenceContext, Learner, TaskModel, TaskOutput

LOSS_COLUMN, COUNT_COLUMN, CORRECT_COLUMN = range(3)
"""The columns of a `LanguageModel`'s scores, which have a row for each sample.

They hold the sum of its labels' weighted cross-entropies, its number of labels, and how many of those labels were the
model's likeliest token. Neither count is weighted. The last is NaN in a training pass, which has no use for it.
"""


GREEDY: Mapping[str, Any] = MappingProxyType({"do_sample": False})
"""The default decoding of the tasks that generate text."""


class LabelledSequence(NamedTuple):
    """A sequence of token ids, in which the output at `positions[i]` must predict the token `labels[i]`."""

    ids: Array
    positions: Array
    """The indices into `ids` whose outputs are in the loss. In a causal model, each is one before its label's token."""
    labels: Array
    weights: Array | float = 1.0
    """The weight of each label in the loss, or one weight for all the labels."""


class LanguageModel(TaskModel):
    """Computes the cross-entropy at the labelled positions, for a causal, masked or encoder-decoder model.

    `net` is the wrapped transformers model. `router_loss` is the load-balancing loss of a mixture of experts, or None
    unless it is turned on.
    """

    def forward(self, batch: Batch) -> TaskOutput:
        """Returns the summed loss. The scores have a row per sample: its loss, label count and correct count.

        A training pass, which is one in training mode and with gradients, returns no scores.
        """
        if self._is_training_pass():
            labels = batch["label_positions"], batch["labels"], batch["label_weights"]
            loss, outputs = sum_label_losses(self.net, self._prepare_all_inputs(batch), *labels)
            output = TaskOutput(loss, ())
        else:
            sums, outputs = self.compute_sample_sums(batch)
            output = TaskOutput(sums[:, LOSS_COLUMN].sum(), (sums.detach(),))
        return self.add_router_loss(output, outputs, batch, len(batch["labels"]))

    def add_router_loss(self, output: TaskOutput, net_outputs: Any, batch: Batch, num_targets: int) -> TaskOutput:
        """Returns `output` plus the router loss, if enabled. In evaluation, adds only the token counts per expert.

        The router loss balances the load of a mixture of experts. `num_targets` is the number of terms in this batch's
        main loss, and is used only if the batch lacks the totals of the whole step.
        """
        if not self.router_loss:
            return output
        is_real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).flatten() * bool(batch["owners"])
        counts = self.router_loss.count_tokens_per_expert(net_outputs.router_logits, is_real)
        if not self.training:
            return output._replace(expert_counts=counts)
        stats = batch.get(ROUTING_STATS_KEY, RoutingStats(counts, num_targets))
        router_loss = self.router_loss.compute_summed_loss(net_outputs.router_logits, is_real, stats)
        return output._replace(loss=output.loss + router_loss)

    def prepare_inputs(self, batch: Batch) -> dict[str, Any]:
        """Returns the keyword arguments with which the transformers model is called. They hold no labels."""
        return build_model_inputs(self.net, batch)

    def compute_sample_sums(self, batch: Batch) -> tuple[Tensor, Any]:
        """Runs the model. Returns a (groups, 3) tensor of the score columns, and the transformers model's outputs.

        A group is the sequences that `LanguageLearner.collate_labelled` was given together, usually one sample's.
        """
        inputs, with_argmax = self._prepare_all_inputs(batch), not self._is_training_pass()
        scores, outputs = score_labels(self.net, inputs, batch["label_positions"], batch["labels"], with_argmax)
        losses = -scores.log_probs * batch["label_weights"]
        correct = torch.full_like(losses, torch.nan) if scores.is_argmax is None else scores.is_argmax.float()
        terms = torch.stack([losses, torch.ones_like(losses), correct], dim=1)
        return terms.new_zeros(batch["owners"], 3).index_add(0, batch["label_owners"], terms), outputs

    def check_architecture(self, model_name: str) -> None:
        """Raises if computing the logits in chunks would not give the model's real logits."""
        check_chunked_lm_head(self.net, model_name)

    def _prepare_all_inputs(self, batch: Batch) -> dict[str, Any]:
        return self.prepare_inputs(batch) | ({"output_router_logits": True} if self.router_loss else {})

    def _is_training_pass(self) -> bool:
        return self.training and torch.is_grad_enabled()


class CausalLanguageModel(LanguageModel):
    """A decoder-only `LanguageModel`, which may be a mixture of experts."""

    def enable_router_loss(self, coefficient: float) -> None:
        """Turns on the experts' load-balancing loss, with `coefficient` as its weight."""
        self.router_loss = RouterLoss(coefficient, self.net.config.get_text_config().num_experts_per_tok)

    @torch.no_grad()
    def check_architecture(self, model_name: str) -> None:
        """Raises if the chunked logits or the router loss would be wrong, or if the model attends to later tokens.

        transformers builds a "causal" BERT that still looks ahead, and so learns nothing.
        """
        super().check_architecture(model_name)
        if self.router_loss:
            self.router_loss.check_matches_model(self.net, model_name)
        ids = torch.tensor([[5, 6, 7, 8], [5, 6, 9, 10]], device=self.net.device)
        first, second = self.net.base_model(input_ids=ids)[0][:, :2]
        if not torch.allclose(first, second, atol=1e-4 * float(first.abs().max())):
            raise ShardlineError(f"{model_name} sees the tokens that it must predict. Choose a decoder, such as Llama.")


class LanguageLearner(Learner):
    """The base learner of the tasks that predict tokens. By default it builds a causal language model."""

    auto_class: ClassVar[Any] = AutoModelForCausalLM
    """The transformers Auto class that loads the weights."""
    model_class: ClassVar[type[LanguageModel]] = CausalLanguageModel
    """The class that wraps the loaded model with the loss."""

    def build_model(self, base: ModelLoader) -> TaskModel:
        """Loads the base model with a language-model head."""
        return self.model_class(base.load(self.auto_class))

    def collate_labelled(
        self, groups: Sequence[Sequence[LabelledSequence]], rows: SequenceCollator, prefix: str = ""
    ) -> Batch:
        """Builds a micro-batch whose scores will have one row for each group of sequences, usually a sample.

        No sequence attends to another, even within a group. `prefix` goes before the names of the model's inputs.
        In the batch, `owners` is the number of groups, and `label_owners` is the group of each label.
        """
        sequences = [seq for group in groups for seq in group]
        inputs, starts = rows.collate([seq.ids for seq in sequences])
        positions = [start + seq.positions for start, seq in zip(starts, sequences, strict=True)]
        weights = [np.broadcast_to(seq.weights, len(seq.labels)) for seq in sequences]
        sizes = [sum(len(seq.labels) for seq in group) for group in groups]
        return {f"{prefix}{name}": value for name, value in inputs.items()} | {
            "label_positions": concat_arrays(positions),
            "labels": concat_arrays([seq.labels for seq in sequences]),
            "label_weights": concat_arrays(weights, dtype=np.float32),
            "label_owners": np.repeat(np.arange(len(groups)), sizes),
            "owners": len(groups),
        }

    def prediction(self, record: Record, results: list[Array]) -> dict[str, Any]:
        """Returns a record's line of the predictions file, with sums over the record's samples.

        `summed_loss` is the labels' loss, `tokens` their number, and `correct` how many were the likeliest token. All
        are 0 for a record that gave no sample.
        """
        loss, count, correct = np.sum([np.zeros(3), *results], axis=0)
        return {"summed_loss": float(loss), "tokens": int(count), "correct": int(correct)}

    def measure(self, samples: Sequence[Sample], results: Sequence[Array]) -> dict[str, float]:
        """Returns the validation accuracy: the share of labels that were the model's likeliest token."""
        sums = np.sum(results, axis=0)
        return {"accuracy": float(sums[CORRECT_COLUMN] / sums[COUNT_COLUMN])}


class EncoderDecoderLearner(LanguageLearner):
    """The base learner of the tasks that train an encoder-decoder, such as T5, with teacher forcing."""

    auto_class = AutoModelForSeq2SeqLM
    """The transformers Auto class that loads the weights."""
    model_class = LanguageModel
    """The class that wraps the loaded model with the loss. It has no router loss and no check of causality."""

    decoding = GREEDY

    def __init__(self, decoder_start_id: int) -> None:
        self._decoder_start_id = decoder_start_id

    def collate_pairs(self, pairs: Sequence[tuple[Array, Array]], rows: SequenceCollator) -> Batch:
        """Builds a micro-batch from each sample's source and target ids. The decoder reads the target shifted right."""
        start = self._decoder_start_id
        targets = [[LabelledSequence(np.append(start, ids[:-1]), np.arange(len(ids)), ids)] for _, ids in pairs]
        return rows.collate([source for source, _ in pairs])[0] | self.collate_labelled(targets, rows, "decoder_")


def generate(model: InferenceContext, prompts: Sequence[list[int]], **decoding: Any) -> Iterator[list[int]]:
    """Yields the token ids that the model generates for each prompt, without the prompt and the stop token.

    An encoder-decoder reads the prompt with its encoder. A prompt that fills all the model's positions is counted, and
    gets no tokens.
    """
    net, metadata = model.net, model.encoder.metadata
    limit = getattr(net.config.get_text_config(), "max_position_embeddings", None) or 10**9
    eos = net.generation_config.eos_token_id
    stop_ids = {*metadata.stop_ids, metadata.eos_id, *(eos if isinstance(eos, list) else [eos])} - {None}
    for prompt in prompts:
        prefix_len = 1 if net.config.is_encoder_decoder else len(prompt)
        if len(prompt) >= limit:
            model.encoder.issue_counts[f"prompts that fill the model's {limit:,} positions, left unanswered"] += 1
            yield []
            continue
        ids = torch.tensor([prompt], device=net.device)
        output = net.generate(  # type: ignore[operator]
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(model.max_new_tokens, limit - prefix_len),
            eos_token_id=list(stop_ids) or None,
            pad_token_id=metadata.pad_id,
            **decoding,
        )
        new_ids = output[0, prefix_len:].tolist()
        yield new_ids[:-1] if new_ids[-1] in stop_ids else new_ids
