"""Gives a custom training loop the batches and the model of a planned run."""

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
    """Opens one run of the config, as `snakemake prepare` last planned it. The plan fixes each step's samples.

    `name` is the run's key under `runs`. Without a `configfile`, config/config.yaml is read.
    """

    def __init__(self, name: str, configfile: str | Path | None = None) -> None:
        config = load_config([Path(configfile)] if configfile else [])
        batching = config.get_run(name).batching
        self._store = RunStore.for_run(config.layout.absolute(), name)
        self._batching = self._store.spec.resolve_batching(batching)

    def batches(self, rank: int = 0, world_size: int = 1) -> BatchGenerator:
        """Returns the generator of one data-parallel rank's batches.

        The generator starts at step 1, or for a run with `resume_from`, after that checkpoint's step.
        For DPO, the first call also computes the reference log-probabilities with the starting model, and saves them.
        """
        store, spec, reference = self._store, self._store.spec, ReferenceLogProbs(self._store)
        if missing := reference.find_missing_chunks():
            device = torch.device(resolve_device_type("auto", 1, gpus_allocated=False))
            learner, model = spec.task.learner(spec.head), builders.ModelBuilder.from_store(store, device).build()
            tokenizer = load_fast_tokenizer(store.tokenizer_dir)
            predictor = Predictor(learner, model, tokenizer, spec.tokenizer.pad_id, device, spec.training.precision)
            reference.compute(missing, predictor.predict)
        return builders.build_batch_generator(store, self._batching, rank, Topology(world_size))

    def model(self) -> TaskModel:
        """Returns the run's starting model, in fp32 on the CPU.

        `model(micro_batch).loss` is the summed loss, and `model.net` is the transformers model.
        """
        return builders.build_model(self._store, self._batching.packed)
