"""Cuts a transformers model down to one pipeline stage, without rewriting it as a flat list of layers.

The model's own forward pass still runs, so masks and rotary tables come out as ever. What belongs to
earlier stages hands over the incoming activations instead, and the first layer of a later stage ends the pass.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.modules import find_layer_list


class StageBoundaryReached(Exception):
    def __init__(self, activations: Tensor) -> None:
        super().__init__()
        self.activations = activations


class _EarlierStageStub(nn.Module):
    def __init__(self, incoming: Callable[[], Tensor]) -> None:
        super().__init__()
        self._get_activations = incoming

    def forward(self, *_: Any, **__: Any) -> Tensor:
        return self._get_activations()


class _LaterStageStub(nn.Module):
    def forward(self, activations: Tensor, *_: Any, **__: Any) -> Tensor:
        raise StageBoundaryReached(activations)


def prune_to_stage(net: nn.Module, stage: int, num_stages: int, get_activations: Callable[[], Tensor]) -> None:
    for name, home in assign_modules_to_stages(net, num_stages).items():
        if home != stage:
            net.set_submodule(name, _EarlierStageStub(get_activations) if home < stage else _LaterStageStub())


def assign_modules_to_stages(net: nn.Module, num_stages: int) -> dict[str, int]:
    """Layers are dealt evenly. What comes before them goes with the first, and what follows with the last."""
    prefix, layers = find_layer_list(net)
    homes = {f"{prefix}.{number}": number * num_stages // len(layers) for number in range(len(layers))}
    homes |= {name: 0 if is_before else num_stages - 1 for name, is_before in _modules_outside_layers(net, prefix)}
    owners: dict[nn.Parameter, int] = {}
    for name, home in homes.items():
        for weight in net.get_submodule(name).parameters():
            if owners.setdefault(weight, home) != home:
                raise ShardlineError(
                    f"parallel.pipeline_parallel_size: {name} shares weights with another stage. Set it to 1."
                )
    if stray := [name for name, weight in net.named_parameters() if weight not in owners]:
        raise ShardlineError(f"parallel.pipeline_parallel_size: no stage can own {stray[0]}. Set it to 1.")
    if idle := set(range(num_stages)) - {home for weight, home in owners.items() if weight.requires_grad}:
        raise ShardlineError(f"training.freeze leaves pipeline stage {min(idle)} nothing to train. Use fewer stages.")
    return homes


def _modules_outside_layers(net: nn.Module, stack: str) -> Iterator[tuple[str, bool]]:
    """The modules with weights beside the way down to the layers, and whether each is declared before them."""
    path = stack.split(".")
    for depth, onward in enumerate(path):
        is_before = True
        for name, child in net.get_submodule(".".join(path[:depth])).named_children():
            if name == onward:
                is_before = False
            elif next(child.parameters(), None) is not None:
                yield ".".join([*path[:depth], name]), is_before
