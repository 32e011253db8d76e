"""Prunes a transformers model to one pipeline stage, without rewriting it as a flat list of layers.

The model's usual forward pass still runs, so masks and rotary tables are computed as always. Stubs for the modules of
earlier stages return the incoming activations, and the stub for the first layer of a later stage ends the pass.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.modules import find_layer_list


class StageBoundaryReached(Exception):
    """Raised to end a forward pass at the end of the stage. `activations` are the input of the next stage."""

    def __init__(self, activations: Tensor) -> None:
        super().__init__()
        self.activations = activations


class _EarlierStageStub(nn.Module):
    def __init__(self, get_activations: Callable[[], Tensor]) -> None:
        super().__init__()
        self._get_activations = get_activations

    def forward(self, *_: Any, **__: Any) -> Tensor:
        """Ignores its arguments, and returns the activations that the previous stage sent."""
        return self._get_activations()


class _LaterStageStub(nn.Module):
    def forward(self, activations: Tensor, *_: Any, **__: Any) -> Tensor:
        """Ends the forward pass, by raising `StageBoundaryReached` with this stage's output."""
        raise StageBoundaryReached(activations)


def prune_to_stage(model: nn.Module, stage: int, num_stages: int, get_activations: Callable[[], Tensor]) -> None:
    """Replaces the modules of all other stages by stubs. `get_activations` returns the previous stage's output."""
    for name, owner in assign_modules_to_stages(model, num_stages).items():
        if owner != stage:
            model.set_submodule(name, _EarlierStageStub(get_activations) if owner < stage else _LaterStageStub())


def assign_modules_to_stages(model: nn.Module, num_stages: int) -> dict[str, int]:
    """Returns the pipeline stage of each module, by name. Raises if the model cannot be split like this.

    The layers are divided evenly. Modules declared before them go to the first stage, and the rest to the last.
    """
    prefix, layers = find_layer_list(model)
    stages = {f"{prefix}.{index}": index * num_stages // len(layers) for index in range(len(layers))}
    stages |= {name: 0 if is_before else num_stages - 1 for name, is_before in _modules_outside_layers(model, prefix)}
    owners: dict[nn.Parameter, int] = {}
    for name, stage in stages.items():
        for weight in model.get_submodule(name).parameters():
            if owners.setdefault(weight, stage) != stage:
                problem = f"{name} shares weights with another stage"
                raise ShardlineError(f"parallel.pipeline_parallel_size: {problem}. Set it to 1.")
    if stray := [name for name, weight in model.named_parameters() if weight not in owners]:
        raise ShardlineError(f"parallel.pipeline_parallel_size: no stage can own {stray[0]}. Set it to 1.")
    if idle := set(range(num_stages)) - {stage for weight, stage in owners.items() if weight.requires_grad}:
        raise ShardlineError(f"training.freeze leaves pipeline stage {min(idle)} nothing to train. Use fewer stages.")
    return stages


def _modules_outside_layers(model: nn.Module, layers_name: str) -> Iterator[tuple[str, bool]]:
    """Yields the name of each module with weights outside the layer list, and whether it is declared before it."""
    path = layers_name.split(".")
    for depth, next_name in enumerate(path):
        is_before = True
        for name, child in model.get_submodule(".".join(path[:depth])).named_children():
            if name == next_name:
                is_before = False
            elif next(child.parameters(), None) is not None:
                yield ".".join([*path[:depth], name]), is_before
