"""The batches and the model of a planned run, for a loop of your own."""

from pathlib import Path

import torch

from workflow_lib.batching.generator import BatchGenerator
from workflow_lib.batching.placement import Topology
from workflow_lib.config.loading import load_config
from workflow_lib.inference.predictor import Predictor
from workflow_lib.models.tokenizer import load_fast_tokenizer
from workflow_lib.tasks.learner import TaskModel
from workflow_lib.training import builders
from workflow_lib.training.distributed import resolve_device_type
from workflow_lib.training.reference_logprobs import ReferenceLogProbs
from workflow_lib.training.store import RunStore


class PreparedRun:
    """A run of the config, as `snakemake prepare` last planned it."""

    def __init__(self, name: str, configfile: str | Path | None = None) -> None:
        config = load_config([Path(configfile)] if configfile else [])
        batching = config.get_run(name).batching
        self._store = RunStore.for_run(config.layout.absolute(), name)
        self._batching = self._store.spec.resolve_batching(batching)

    def batches(self, rank: int = 0, world_size: int = 1) -> BatchGenerator:
        """For DPO, the first call also scores the samples with the starting model."""
        if unscored := (baselines := ReferenceLogProbs(store := self._store)).find_missing_chunks():
            learner, model = store.spec.task.learner(store.spec.head), builders.build_model(store, packed=False)
            device = torch.device(resolve_device_type("auto", 1, gpus_allocated=False))
            predictor = Predictor(
                learner, model, load_fast_tokenizer(store.tokenizer_dir), store.spec.tokenizer.pad_id, device
            )
            baselines.compute(unscored, predictor.predict)
        return builders.build_batch_generator(self._store, self._batching, rank, Topology(world_size))

    def model(self) -> TaskModel:
        """Untrained, on CPU. `model(micro_batch).loss` is the summed loss; `model.net` is the transformers model."""
        builders.verify_model(
            builders.build_model(self._store, packed=False), self._store, self._batching.packed, "cpu"
        )
        return builders.build_model(self._store, self._batching.packed)
