"""Holds what all engines share about AdamW: parameter groups, gradient clipping, and the keys of a checkpoint."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from workflow_lib.models.modules import count_layers_above, get_backbone_parameters
from workflow_lib.training.settings import TrainingSettings

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
"""The names of Adam's first and second moment in an optimizer's state."""


def weight_key(name: str) -> str:
    """Returns the checkpoint key of a parameter or buffer."""
    return f"model.{name}"


def moment_key(name: str, moment: str) -> str:
    """Returns the checkpoint key of one of a parameter's `ADAM_MOMENTS`."""
    return f"optimizer.{name}.{moment}"


def get_trainable_parameters(net: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the parameters that require gradients, by name."""
    return {name: param for name, param in net.named_parameters() if param.requires_grad}


class OptimizerCounters(NamedTuple):
    """Holds the scalars of the optimizer's state. The field names are checkpoint keys."""

    updates: int = 0
    """Adam's step count. It lags behind the run's step where fp16 overflowed."""
    loss_scale: float = 0.0
    """The fp16 loss scale, or 0 in other precisions."""
    steps_at_scale: int = 0
    """The number of steps since the loss scale last changed, which decides when it next doubles."""

    def to_tensors(self) -> dict[str, Tensor]:
        """Returns the counters as entries of a checkpoint."""
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in self._asdict().items()}

    @classmethod
    def from_tensors(cls, state: Mapping[str, Tensor]) -> "OptimizerCounters":
        """Returns the counters in a loaded checkpoint."""
        updates, scale, steps = (float(state[name]) for name in cls._fields)
        return cls(int(updates), scale, int(steps))


def build_param_groups(net: Any, settings: TrainingSettings) -> list[dict[str, Any]]:
    """Groups the trainable parameters by weight decay and by `rate_factor`, which scales the learning rate.

    Biases and norm weights get no decay. They are recognised as vectors, since their names vary by model family.
    """
    groups: dict[tuple[float, float, object], list[nn.Parameter]] = {}
    backbone = get_backbone_parameters(net)
    depths = count_layers_above(net) if settings.layer_decay < 1 else {}
    head_factor = (settings.head_learning_rate or settings.learning_rate) / settings.learning_rate
    for param in net.parameters():
        if param.requires_grad:
            is_vector = len(getattr(param, "ds_shape", param.shape)) < 2  # ZeRO-3 empties the tensor itself
            mesh = param.device_mesh if isinstance(param, DTensor) else None  # one fused call takes one mesh
            decay = 0.0 if is_vector else settings.weight_decay
            factor = settings.layer_decay ** depths.get(param, 0) if param in backbone else head_factor
            groups.setdefault((decay, factor, mesh), []).append(param)
    return [{"params": params, "weight_decay": wd, "rate_factor": factor} for (wd, factor, _), params in groups.items()]


def build_adamw(groups: list[dict[str, Any]], settings: TrainingSettings) -> torch.optim.AdamW:
    """Returns torch's fused AdamW for the parameter groups."""
    return torch.optim.AdamW(groups, settings.learning_rate, settings.betas, settings.epsilon, fused=True)


def init_adam_state(param: Tensor, step: Tensor | int) -> dict[str, Any]:
    """Returns a zeroed Adam state. Optimizers create it at their first step, but a checkpoint is loaded before that."""
    return {"step": step, **{moment: torch.zeros_like(param) for moment in ADAM_MOMENTS}}


def set_learning_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    """Sets each parameter group's learning rate to `lr` times the group's `rate_factor`."""
    for group in optimizer.param_groups:
        group["lr"] = lr * group["rate_factor"]


def materialize_grads(params: Iterable[nn.Parameter]) -> list[Tensor]:
    """Returns the gradients. Unused parameters get zeros, so that all share one Adam step count, as under ZeRO."""
    grads = []
    for param in params:
        if param.grad is None:
            param.grad = torch.zeros_like(param)
        grads.append(param.grad)
    return grads


def to_local(tensor: Tensor) -> Tensor:
    """Returns this rank's shard of a DTensor, or a plain tensor unchanged."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def compute_grad_scale(norm: Tensor, max_norm: float | None) -> Tensor:
    """Returns the divisor, at least 1, that clips gradients whose global norm is `norm`."""
    return ((norm + 1e-6) / max_norm).clamp(min=1) if max_norm else torch.ones_like(norm)


def compute_global_norm(shards: Iterable[tuple[Tensor, int]], device: torch.device) -> Tensor:
    """Returns the L2 norm over all ranks. Each rank passes its shards, each with the number of ranks that hold it."""
    by_copies: dict[int, list[Tensor]] = {}
    for shard, copies in shards:
        by_copies.setdefault(copies, []).append(shard)
    squares = [nn.utils.get_total_norm(group).to(device).square() / copies for copies, group in by_copies.items()]
    total = torch.stack(squares).sum()
    torch.distributed.all_reduce(total)
    return total.sqrt()
