"""Rehearses a training step or a prediction on fake tensors, to find its peak memory without a GPU or any weights.

The run's own model, loss, engine and optimizer run, as rank 0 of a process group that sends nothing. A deep model runs
twice with only its first few layers, and the memory is extrapolated to all of them.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from workflow_lib.batching.generator import Batch, Step, as_tensors
from workflow_lib.checks.fake_tensors import MemoryTracker, gpu_kernels
from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.autocast import autocast, upcast_frozen_weights
from workflow_lib.models.dropout import disable_dropout
from workflow_lib.models.modules import find_layer_list
from workflow_lib.models.weight_sources import allocate, get_weight_source, replace_parameters
from workflow_lib.tasks.learner import TaskModel
from workflow_lib.training.builders import CPU
from workflow_lib.training.distributed import DTYPES, DistributedContext
from workflow_lib.training.engines.base import ParallelSettings
from workflow_lib.training.engines.interface import EngineSetup
from workflow_lib.training.optimizer import get_trainable_parameters, materialize_grads
from workflow_lib.training.settings import Precision, TrainingSettings

MIN_LAYERS = 3
"""The fewest layers that are rehearsed: a first, a last, and one that has both neighbours, as most layers do."""


@dataclass(frozen=True)
class Rehearsal:
    """Finds one rank's peak memory for one micro-batch. It raises whatever the model's code raises on fake tensors."""

    build_model: Callable[[], TaskModel]
    """Returns a new model on the meta device, as `ModelBuilder.build_for_engine` does."""
    batch: Batch
    precision: Precision
    on_gpu: bool
    """Whether attention and dropout take the memory that they take on a GPU."""

    def train(self, parallel: ParallelSettings, training: TrainingSettings, accumulates: bool) -> float:
        """Returns the peak bytes of a step. With `accumulates`, an earlier micro-batch has left its gradients."""
        model = self.build_model()
        layers = _find_layers(model)
        num_layers, (depth, period) = len(layers), _choose_depth(layers, model.net.config)
        shallow = self._trace_step(model, depth, parallel, training, accumulates)
        if depth == num_layers:
            return max(map(max, shallow))
        deeper = self._trace_step(self.build_model(), depth + period, parallel, training, accumulates)
        # Memory is linear in the depth at any one point of the step, but the point of the peak changes with the depth.
        return max(
            low + (high - low) * (num_layers - depth) / period
            for lows, highs in zip(shallow, deeper, strict=True)
            for low, high in zip(lows[:3] + lows[-2:], highs[:3] + highs[-2:], strict=True)
        )

    def predict(self) -> float:
        """Returns the peak bytes of a forward pass without gradients, besides the weights."""
        model, dtype = self.build_model().requires_grad_(False).eval(), DTYPES[self.precision]
        layers = _find_layers(model)
        del layers[_choose_depth(layers, model.net.config)[0] :]
        replace_parameters(model, lambda weight: weight.to(get_weight_source(weight).dtype))
        upcast_frozen_weights(model, dtype)
        with self._fake_device(model) as tracker, torch.no_grad(), autocast(CPU, dtype):
            weights = tracker.live_bytes
            model(as_tensors(self.batch))
        return max(tracker.peaks) - weights

    def _trace_step(
        self, model: TaskModel, depth: int, parallel: ParallelSettings, training: TrainingSettings, accumulates: bool
    ) -> list[list[int]]:
        """Runs a step on the first `depth` layers, and returns the peaks of its forward pass, backward pass and update.

        A pass has one peak for the time before its first layer starts, and one from each layer's start to the next's.
        """
        layers, starts = _find_layers(model), list[int]()
        del layers[depth:]
        world = DistributedContext(CPU, world_size=parallel.world_size)
        with _fake_process_group(parallel.world_size), self._fake_device(model) as tracker:
            engine = parallel.build_engine(EngineSetup(model, training, self.precision, world))
            if accumulates:
                materialize_grads(get_trainable_parameters(model.net).values())

            def start_phase(*_: object) -> None:
                starts.append(len(tracker.peaks))
                tracker.start_interval()

            def watch_backward(layer: nn.Module, args: Any, output: Any) -> None:
                states = next(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
                if states.requires_grad:
                    states.register_hook(lambda _: tracker.start_interval())

            for layer in layers:
                # A layer that is recomputed as a whole calls its `forward` directly, and so runs no hook again.
                layer.register_forward_pre_hook(lambda *_: tracker.start_interval(), prepend=True)
                layer.register_forward_hook(watch_backward)
            engine.train_step(Step(1, [as_tensors(self.batch)], 1, [], 0), training.learning_rate, start_phase)
        return [tracker.peaks[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]

    @contextmanager
    def _fake_device(self, model: TaskModel) -> Iterator[MemoryTracker]:
        """Gives the model fake weights, and tracks the memory of all that is computed inside the block."""
        tracker = MemoryTracker()
        if self.on_gpu:
            _disable_fused_attention_dropout(model)
        with (
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng(devices=[]),
            patch.object(model, "to"),  # torch cannot move fake parameters, and they are on the device already
            gpu_kernels() if self.on_gpu else nullcontext(),
            tracker.activate(),
        ):
            allocate(model, CPU)
            yield tracker


def _find_layers(model: TaskModel) -> nn.ModuleList:
    try:
        return find_layer_list(model.net)[1]
    except ShardlineError:  # a model without a list of layers is rehearsed whole
        return nn.ModuleList()


def _choose_depth(layers: nn.ModuleList, config: Any) -> tuple[int, int]:
    """Returns how many of the first layers to rehearse, and the length of the pattern that the other layers repeat.

    That length is 1 if all layers are alike, and 2 if, say, every second one has a sliding window. It is 0 if the model
    is to be rehearsed whole.
    """
    types = getattr(config.get_text_config(), "layer_types", None) or ()
    kinds = [
        (
            types[index : index + 1],
            [(weight.shape, weight.requires_grad) for weight in layer.parameters()],
            ["forward" in vars(module) for module in layer.modules()],  # whether it is recomputed
        )
        for index, layer in enumerate(layers)
    ]
    choices = (
        (depth, period)
        for depth in range(MIN_LAYERS, len(layers))
        for period in range(1, len(layers) - 2 * depth)
        if (len(layers) - depth) % period == 0 and kinds[depth - 2 : -period] == kinds[depth - 2 + period :]
    )
    return min(choices, key=lambda choice: 2 * choice[0] + choice[1], default=(len(layers), 0))


def _disable_fused_attention_dropout(model: nn.Module) -> None:
    """A GPU's fused attention keeps nothing for its dropout, whereas on a CPU any dropout rules that kernel out."""
    for module in model.modules():
        implementation = getattr(getattr(module, "config", None), "_attn_implementation", None)
        if hasattr(module, "is_causal") and implementation in ("sdpa", "shardline_packed"):
            disable_dropout(module)


@contextmanager
def _fake_process_group(world_size: int) -> Iterator[None]:
    import torch.testing._internal.distributed.fake_pg  # noqa: F401 - registers the backend

    excepthook = sys.excepthook  # torch replaces it, to put the rank before each line of a traceback
    dist.init_process_group("fake", rank=0, world_size=world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = excepthook
