"""Supplies the model and the micro-batches for a rehearsal: a planned run's heaviest, or made-up ones without data."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch

from workflow_lib.batching.generator import Batch
from workflow_lib.batching.placement import (
    Topology,
    assign_microbatches,
    estimate_step_costs,
    split_microbatches,
)
from workflow_lib.batching.settings import BatchingSettings
from workflow_lib.config.run_settings import RunSettings
from workflow_lib.core.formatting import format_count
from workflow_lib.models.chunked_lm_head import score_labels
from workflow_lib.models.collator import SequenceCollator
from workflow_lib.models.packing import build_model_inputs
from workflow_lib.models.weight_sources import set_weight_source
from workflow_lib.tasks.learner import TaskModel, TaskOutput
from workflow_lib.training.builders import ModelBuilder
from workflow_lib.training.engines.base import ParallelSettings
from workflow_lib.training.store import RunStore

NUM_CANDIDATE_STEPS = 16
"""The heaviest micro-batch is sought in this many of the costliest steps, and in a step with the longest sample."""


class MicroBatch(NamedTuple):
    """Names the samples of one forward pass."""

    samples: tuple[int, ...]
    """The samples' indices in the plan."""
    lengths: tuple[int, ...]
    """The number of tokens in each sample, with any padding."""
    accumulates: bool = False
    """Whether its step has other micro-batches on the same rank."""

    def __str__(self) -> str:
        return f"{format_count(sum(self.lengths), 'token')} in {format_count(len(self.lengths), 'sample')}"


class Workload(ABC):
    """Builds one run's model and micro-batches, for any layout and micro-batch size."""

    def __init__(self, builder: ModelBuilder, longest: int) -> None:
        self.builder = replace(builder, loader=replace(builder.loader, config_only=True))
        self.longest = longest
        """The number of tokens in the longest sample."""

    def build_model(self, run: RunSettings, parallel: ParallelSettings) -> TaskModel:
        """Returns a new model on the meta device, with the run's LoRA settings and `parallel`'s recomputation."""
        builder = replace(self.builder, training=run.training)
        model, sources = builder.build_for_engine(parallel, run.batching.packed)
        for name, weight in model.net.named_parameters():
            set_weight_source(weight, sources[name])
        return model

    @abstractmethod
    def find_heaviest(self, run: RunSettings) -> list[MicroBatch]:
        """Returns the micro-batch with the most tokens, and another if its samples are much longer."""

    @abstractmethod
    def collate(self, batch: MicroBatch, packed: bool) -> Batch:
        """Returns the model's input."""

    def fill(self, batch: MicroBatch, batching: BatchingSettings) -> MicroBatch:
        """Returns a micro-batch of the same samples, repeated or cut to be as full as `batching` allows."""
        count = batching.micro_batch_tokens // min(batch.lengths) + 1
        samples, lengths = (tuple(islice(cycle(values), count)) for values in (batch.samples, batch.lengths))
        size = len(split_microbatches(list(range(count)), np.array(lengths), batching)[0])
        return MicroBatch(samples[:size], lengths[:size])


class PlannedWorkload(Workload):
    """Takes the samples from a planned run, and collates them as its task does."""

    def __init__(self, store: RunStore) -> None:
        super().__init__(ModelBuilder.from_store(store), store.spec.longest)
        self._store = store

    def find_heaviest(self, run: RunSettings) -> list[MicroBatch]:
        """Returns the micro-batch with the most tokens, and another if its samples are much longer."""
        plan, parallel, found = self._store.plan, run.parallel, []
        topology = Topology(parallel.dp_size, parallel.num_data_groups if run.staging.partition_by == "local" else 1)
        for step in self._candidate_steps:
            for batches in assign_microbatches(plan, step, topology, run.batching):
                for samples in filter(None, batches):
                    lengths = plan.lengths[samples].tolist()
                    padded = lengths if run.batching.packed else [max(lengths)] * len(lengths)
                    found.append(MicroBatch(tuple(samples), tuple(padded), len(batches) > 1))
        fullest = max(found, key=lambda batch: (sum(batch.lengths), batch.accumulates))
        longest = max(found, key=_count_attention_scores)
        has_longer = _count_attention_scores(longest) > 1.25 * _count_attention_scores(fullest)
        return [fullest, longest] if has_longer else [fullest]

    def collate(self, batch: MicroBatch, packed: bool) -> Batch:
        """Reads the samples, and returns the task's batch."""
        spec = self._store.spec
        samples = self._store.open_sample_reader().select(batch.samples, spec.training.seed, 1)
        return spec.task.learner(spec.head).collate(samples, SequenceCollator(packed, spec.tokenizer.pad_id))

    @cached_property
    def _candidate_steps(self) -> list[int]:
        plan = self._store.plan
        costs, longest = estimate_step_costs(plan), plan.lengths.max()
        with_longest = plan.sum_per_step(plan.lengths, lambda lengths: lengths == longest).argmax()
        return sorted({int(index) + 1 for index in (*costs.argsort()[-NUM_CANDIDATE_STEPS:], with_longest)})


def _count_attention_scores(batch: MicroBatch) -> int:
    return sum(length**2 for length in batch.lengths)


class SyntheticWorkload(Workload):
    """Makes up samples of `longest` tokens, with a loss on every token. It has no media, and not the task's loss."""

    def build_model(self, run: RunSettings, parallel: ParallelSettings) -> TaskModel:
        """Returns the run's model, with a loss that needs no labels."""
        return _ModelWithoutLabels(super().build_model(run, parallel).net)

    def find_heaviest(self, run: RunSettings) -> list[MicroBatch]:
        """Returns the first micro-batch of a rank's share of a step."""
        batching = run.batching
        per_step = (batching.global_batch_tokens or 0) // batching.cutoff_len or batching.global_batch_size
        count = -(-per_step // run.parallel.dp_size)
        first, *others = split_microbatches(list(range(count)), np.full(count, self.longest), batching)
        return [MicroBatch(tuple(first), (self.longest,) * len(first), bool(others))]

    def collate(self, batch: MicroBatch, packed: bool) -> Batch:
        """Returns the token ids, packed or padded."""
        sequences = [np.ones(length, dtype=np.int64) for length in batch.lengths]
        return SequenceCollator(packed, 0).collate(sequences)[0]


class _ModelWithoutLabels(TaskModel):
    def forward(self, batch: Batch) -> TaskOutput:
        """Returns the sum of the model's outputs, or for a language model, of its tokens' log-probabilities."""
        if self.net.config.is_encoder_decoder:
            batch = batch | {f"decoder_{name}": value for name, value in batch.items()}
        inputs, labels = build_model_inputs(self.net, batch), batch["input_ids"].flatten()
        if self.net.get_output_embeddings() is None:
            return TaskOutput(self.net(**inputs)[0].float().sum(), ())
        return TaskOutput(score_labels(self.net, inputs, torch.arange(len(labels)), labels)[0].log_probs.sum(), ())
