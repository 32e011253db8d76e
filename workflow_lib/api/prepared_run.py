"""The batches and the model of a planned run, for a loop of your own."""

from pathlib import Path

import torch

from workflow_lib.batching.generator import BatchGenerator
from workflow_lib.batching.placement import Topology
from workflow_lib.config.loading import load_config
from workflow_lib.inference.predictor import Predictor
from workflow_lib.models.tokenizer import open_tokenizer
from workflow_lib.tasks.learner import TaskModel
from workflow_lib.training import assembly
from workflow_lib.training.baselines import Baselines
from workflow_lib.training.store import Store
from workflow_lib.training.world import choose_device


class PreparedRun:
    """A run of the config, as `snakemake prepare` last planned it."""

    def __init__(self, name: str, configfile: str | Path | None = None) -> None:
        config = load_config([Path(configfile)] if configfile else [])
        batching = config.run(name).batching
        self._store = Store.of_run(config.layout.absolute(), name)
        self._batching = self._store.spec.batching_for(batching)

    def batches(self, rank: int = 0, world_size: int = 1) -> BatchGenerator:
        """For DPO, the first call also scores the samples with the starting model."""
        if unscored := (baselines := Baselines(store := self._store)).missing():
            learner, model = store.spec.task.learner(store.spec.head), assembly.build_model(store, packed=False)
            device = torch.device(choose_device("auto", 1, given_gpus=False))
            predictor = Predictor(learner, model, open_tokenizer(store.tokenizer), store.spec.tokenizer.pad_id, device)
            baselines.compute(unscored, predictor.predict)
        return assembly.open_batches(self._store, self._batching, rank, Topology(world_size))

    def model(self) -> TaskModel:
        """Untrained, on CPU. `model(micro_batch).loss` is the summed loss; `model.net` is the transformers model."""
        assembly.verify_model(
            assembly.build_model(self._store, packed=False), self._store, self._batching.packed, "cpu"
        )
        return assembly.build_model(self._store, self._batching.packed)
