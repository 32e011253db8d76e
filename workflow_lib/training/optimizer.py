"""AdamW's parameter groups, and its state by parameter name."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from workflow_lib.training.settings import TrainingSettings

MOMENTS = ("exp_avg", "exp_avg_sq")
UPDATES = "optimizer_updates"
"""Adam's own step count. It lags the run's where fp16 skipped a step."""


def weight_key(name: str) -> str:
    return f"model.{name}"


def moment_key(name: str, moment: str) -> str:
    return f"optimizer.{name}.{moment}"


def spared_from_decay(net: nn.Module) -> set[str]:
    """Biases and norms' gains, known by being vectors: names such as `ln_f` and `norm` vary by family."""
    return {name for name, weight in net.named_parameters() if len(getattr(weight, "ds_shape", weight.shape)) < 2}


def parameter_groups(
    named: Iterable[tuple[str, nn.Parameter]], spared: set[str], settings: TrainingSettings
) -> list[dict[str, Any]]:
    groups: dict[float, list[nn.Parameter]] = {}
    for name, weight in named:
        if weight.requires_grad:
            groups.setdefault(0.0 if name in spared else settings.weight_decay, []).append(weight)
    return [{"params": weights, "weight_decay": decay} for decay, weights in groups.items()]


def torch_adamw(groups: list[dict[str, Any]], settings: TrainingSettings) -> torch.optim.AdamW:
    return torch.optim.AdamW(groups, settings.learning_rate, settings.betas, settings.epsilon, fused=True)


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate


def allocate_state(optimizer: torch.optim.Optimizer) -> None:
    """torch would wait for the first step, but a checkpoint is loaded into it before that."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            moments = {moment: torch.zeros_like(weight) for moment in MOMENTS}
            optimizer.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}


def named_state(named: Iterable[tuple[str, nn.Parameter]], optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """The live tensors, so that loading into them restores the training."""
    state = {UPDATES: next(iter(optimizer.state.values()))["step"].cpu().clone()}
    for name, weight in named:
        state[weight_key(name)] = weight.detach()
        if weight.requires_grad:
            state |= {moment_key(name, moment): optimizer.state[weight][moment] for moment in MOMENTS}
    return state


def set_updates(optimizer: torch.optim.Optimizer, updates: Tensor) -> None:
    for state in optimizer.state.values():
        state["step"].copy_(updates)
