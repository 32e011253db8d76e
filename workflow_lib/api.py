"""Shardline's public Python interface: a prepared run for a loop of your own, prediction, and entity scores."""

from pathlib import Path

from workflow_lib.batching.generator import BatchGenerator, Step
from workflow_lib.batching.placement import Topology
from workflow_lib.config.loading import load_config
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.layout import Layout
from workflow_lib.scoring.accumulators import EntityScore, SeqEntityScore, get_entities
from workflow_lib.tasks.learner import TaskModel
from workflow_lib.training import assembly
from workflow_lib.training.store import Store
from workflow_lib.training.text_inference import TextPredictor

__all__ = [
    "BatchGenerator",
    "EntityScore",
    "PreparedRun",
    "SeqEntityScore",
    "ShardlineError",
    "Step",
    "TextPredictor",
    "get_entities",
]


class PreparedRun:
    """A run of the config, as `snakemake prepare` last planned it."""

    def __init__(self, name: str, configfile: str | Path | None = None) -> None:
        config = load_config([Path(configfile)] if configfile else [])
        self._batching = config.run(name).batching
        self._store = Store.of_run(Layout(Path(config.results).absolute()), name)

    def batches(self, rank: int = 0, world_size: int = 1) -> BatchGenerator:
        return assembly.open_batches(self._store, self._batching, rank, Topology(world_size))

    def model(self) -> TaskModel:
        """Untrained, on CPU. `model(micro_batch).loss` is the summed loss; `model.net` is the transformers model."""
        if self._batching.packed:
            assembly.verify_packing(self._store, "cpu")
        return assembly.build_model(self._store, self._batching.packed)
