"""Cuts a transformers model down to one pipeline stage, without rewriting it as a flat list of layers.

The model's own forward pass still runs, so masks and rotary tables come out as ever. What belongs to
earlier stages hands over the incoming activations instead, and the first layer of a later stage ends the pass.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from workflow_lib.core.errors import ShardlineError
from workflow_lib.models.modules import layer_stack


class StageEnded(Exception):
    def __init__(self, activations: Tensor) -> None:
        super().__init__()
        self.activations = activations


class _Earlier(nn.Module):
    def __init__(self, incoming: Callable[[], Tensor]) -> None:
        super().__init__()
        self._incoming = incoming

    def forward(self, *_: Any, **__: Any) -> Tensor:
        return self._incoming()


class _Later(nn.Module):
    def forward(self, activations: Tensor, *_: Any, **__: Any) -> Tensor:
        raise StageEnded(activations)


def keep_stage(net: nn.Module, stage: int, stages: int, incoming: Callable[[], Tensor]) -> None:
    for name, home in deal_modules(net, stages).items():
        if home != stage:
            net.set_submodule(name, _Earlier(incoming) if home < stage else _Later())


def deal_modules(net: nn.Module, stages: int) -> dict[str, int]:
    """Layers are dealt evenly. What comes before them goes with the first, and what follows with the last."""
    prefix, layers = layer_stack(net)
    homes = {f"{prefix}.{number}": number * stages // len(layers) for number in range(len(layers))}
    homes |= {name: 0 if is_before else stages - 1 for name, is_before in _around(net, prefix)}
    owners: dict[nn.Parameter, int] = {}
    for name, home in homes.items():
        for weight in net.get_submodule(name).parameters():
            if owners.setdefault(weight, home) != home:
                raise ShardlineError(
                    f"parallel.pipeline_parallel_size: {name} shares weights with another stage. Set it to 1."
                )
    if stray := [name for name, weight in net.named_parameters() if weight not in owners]:
        raise ShardlineError(f"parallel.pipeline_parallel_size: no stage can own {stray[0]}. Set it to 1.")
    if idle := set(range(stages)) - {home for weight, home in owners.items() if weight.requires_grad}:
        raise ShardlineError(f"training.freeze leaves pipeline stage {min(idle)} nothing to train. Use fewer stages.")
    return homes


def _around(net: nn.Module, stack: str) -> Iterator[tuple[str, bool]]:
    """The modules with weights beside the way down to the layers, and whether each is declared before them."""
    path = stack.split(".")
    for depth, onward in enumerate(path):
        is_before = True
        for name, child in net.get_submodule(".".join(path[:depth])).named_children():
            if name == onward:
                is_before = False
            elif next(child.parameters(), None) is not None:
                yield ".".join([*path[:depth], name]), is_before
