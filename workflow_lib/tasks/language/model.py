"""A model that predicts tokens at some positions, and the batches for it."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from workflow_lib.batching.generator import Batch
from workflow_lib.core.arrays import Array, concat_arrays
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.records import Record
from workflow_lib.models.chunked_lm_head import check_chunked_lm_head, score_labels
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.loading import ModelLoader
from workflow_lib.models.packing import build_model_inputs
from workflow_lib.models.router_loss import ROUTING_STATS_KEY, RouterLoss, RoutingStats
from workflow_lib.shards.cache import Sample
from workflow_lib.tasks.learner import InferenceContext, Learner, TaskModel, TaskOutput

LOSS_COLUMN, COUNT_COLUMN, CORRECT_COLUMN = range(3)
"""The columns of a `LanguageModel`'s scores: sums over a sample's labels."""


class LabelledSequence(NamedTuple):
    """One sequence, and the tokens to predict at some of its positions."""

    ids: Array
    positions: Array
    labels: Array
    weights: Array | float = 1.0


def collate_labelled_sequences(
    groups: Sequence[Sequence[LabelledSequence]], rows: SequenceCollator, prefix: str = ""
) -> Batch:
    """The scores will have a row for each group. No lesson attends to another, even within a group."""
    lessons = [lesson for group in groups for lesson in group]
    inputs, starts = rows.collate([lesson.ids for lesson in lessons])
    sizes = [sum(len(lesson.labels) for lesson in group) for group in groups]
    return {f"{prefix}{name}": value for name, value in inputs.items()} | {
        "label_positions": concat_arrays([start + each.positions for start, each in zip(starts, lessons, strict=True)]),
        "labels": concat_arrays([lesson.labels for lesson in lessons]),
        "label_weights": concat_arrays(
            [np.broadcast_to(each.weights, len(each.labels)) for each in lessons], dtype=np.float32
        ),
        "label_owners": np.repeat(np.arange(len(groups)), sizes),
        "owners": len(groups),
    }


class LanguageModel(TaskModel):
    def forward(self, batch: Batch) -> TaskOutput:
        sums, outputs = self.compute_sample_sums(batch)
        return self.add_router_loss(
            TaskOutput(sums[:, LOSS_COLUMN].sum(), (sums.detach(),)), outputs, batch, len(batch["labels"])
        )

    def add_router_loss(self, output: TaskOutput, outputs: Any, batch: Batch, num_targets: int) -> TaskOutput:
        """Adds it in training. In evaluation the loss stays the task's own, and the experts' counts are returned."""
        if not self.router_loss:
            return output
        is_real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).flatten() * bool(batch["owners"])
        counts = self.router_loss.count_tokens_per_expert(outputs.router_logits, is_real)
        if not self.training:
            return output._replace(expert_counts=counts)
        step = batch.get(ROUTING_STATS_KEY, RoutingStats(counts, num_targets))
        return output._replace(
            loss=output.loss + self.router_loss.compute_summed_loss(outputs.router_logits, is_real, step)
        )

    def prepare_inputs(self, batch: Batch) -> dict[str, Any]:
        return build_model_inputs(self.net, batch)

    def compute_sample_sums(self, batch: Batch) -> tuple[Tensor, Any]:
        """A row for each owner, and the transformers model's other outputs."""
        inputs = self.prepare_inputs(batch) | ({"output_router_logits": True} if self.router_loss else {})
        scores, outputs = score_labels(self.net, inputs, batch["label_positions"], batch["labels"])
        losses = -scores.log_probs * batch["label_weights"]
        terms = torch.stack([losses, torch.ones_like(losses), scores.is_argmax.float()], dim=1)
        return terms.new_zeros(batch["owners"], 3).index_add(0, batch["label_owners"], terms), outputs

    def check_architecture(self, model_name: str) -> None:
        check_chunked_lm_head(self.net, model_name)


class CausalLanguageModel(LanguageModel):
    def enable_router_loss(self, coefficient: float) -> None:
        self.router_loss = RouterLoss(coefficient, self.net.config.num_experts_per_tok)

    @torch.no_grad()
    def check_architecture(self, model_name: str) -> None:
        """transformers builds a "causal" BERT that still looks ahead, and so learns nothing."""
        super().check_architecture(model_name)
        if self.router_loss:
            self.router_loss.check_matches_model(self.net, model_name)
        ids = torch.tensor([[5, 6, 7, 8], [5, 6, 9, 10]], device=self.net.device)
        first, second = self.net.base_model(input_ids=ids)[0][:, :2]
        if not torch.allclose(first, second, atol=1e-4 * float(first.abs().max())):
            raise ShardlineError(
                f"{model_name} sees the tokens that it is to predict. Choose a decoder, such as Llama."
            )


class LanguageLearner(Learner):
    auto_class: ClassVar[Any] = AutoModelForCausalLM
    model_class: ClassVar[type[LanguageModel]] = CausalLanguageModel

    def build_model(self, base: ModelLoader) -> TaskModel:
        return self.model_class(base.load(self.auto_class))

    def prediction(self, record: Record, results: list[Array]) -> dict[str, Any]:
        sums = np.sum([np.zeros(3), *results], axis=0)
        return {
            "summed_loss": float(sums[LOSS_COLUMN]),
            "tokens": int(sums[COUNT_COLUMN]),
            "correct": int(sums[CORRECT_COLUMN]),
        }

    def measure(self, samples: Sequence[Sample], results: Sequence[Array]) -> dict[str, float]:
        sums = np.sum(results, axis=0)
        return {"accuracy": float(sums[CORRECT_COLUMN] / sums[COUNT_COLUMN])}


class EncoderDecoderLearner(LanguageLearner):
    auto_class = AutoModelForSeq2SeqLM
    model_class = LanguageModel

    def __init__(self, decoder_start_id: int) -> None:
        self._decoder_start_id = decoder_start_id

    def collate_pairs(self, pairs: Sequence[tuple[Array, Array]], rows: SequenceCollator) -> Batch:
        """From each sample's source and target."""
        lessons = [
            [LabelledSequence(np.append(self._decoder_start_id, ids[:-1]), np.arange(len(ids)), ids)]
            for _, ids in pairs
        ]
        return rows.collate([source for source, _ in pairs])[0] | collate_labelled_sequences(lessons, rows, "decoder_")


def generate_greedy(model: InferenceContext, prompts: Sequence[list[int]]) -> Iterator[list[int]]:
    """The new tokens after each prompt, greedily. A terminator is left out."""
    net, receipt = model.net, model.encoder.setup.tokenizer_metadata
    limit = getattr(net.config, "max_position_embeddings", None) or 10**9
    configured = net.generation_config.eos_token_id
    stops = {*receipt.stop_ids, receipt.eos_id, *(configured if isinstance(configured, list) else [configured])} - {
        None
    }
    for prompt in prompts:
        given = 1 if net.config.is_encoder_decoder else len(prompt)
        if len(prompt) >= limit:
            raise ShardlineError(f"A prompt has {len(prompt):,} tokens, but the model has {limit:,} positions.")
        ids = torch.tensor([prompt], device=net.device)
        output = net.generate(  # type: ignore[operator]
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(model.max_new_tokens, limit - given),
            do_sample=False,
            eos_token_id=list(stops) or None,
            pad_token_id=receipt.pad_id,
        )
        new = output[0, given:].tolist()
        yield new[:-1] if new[-1] in stops else new
