"""AdamW's parameter groups, its gradients, and the names of its state in a checkpoint."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from workflow_lib.models.modules import get_backbone_parameters
from workflow_lib.training.settings import TrainingSettings

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


def weight_key(name: str) -> str:
    return f"model.{name}"


def moment_key(name: str, moment: str) -> str:
    return f"optimizer.{name}.{moment}"


def filter_parameters(named_parameters: Mapping[str, nn.Parameter], trainable_only: bool) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in named_parameters.items() if weight.requires_grad or not trainable_only}


class OptimizerCounters(NamedTuple):
    updates: int = 0
    """Adam's own step count. It lags the run's where fp16 skipped a step."""
    loss_scale: float = 0.0
    steps_at_scale: int = 0

    def to_tensors(self) -> dict[str, Tensor]:
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in self._asdict().items()}

    @classmethod
    def from_tensors(cls, state: Mapping[str, Tensor]) -> "OptimizerCounters":
        updates, scale, steps = (float(state[name]) for name in cls._fields)
        return cls(int(updates), scale, int(steps))


def build_param_groups(net: Any, settings: TrainingSettings) -> list[dict[str, Any]]:
    """Vectors, which are the biases and the norms' gains, are spared decay: their names vary by family."""
    groups: dict[tuple[float, float, object], list[nn.Parameter]] = {}
    backbone = get_backbone_parameters(net)
    head_factor = (settings.head_learning_rate or settings.learning_rate) / settings.learning_rate
    for weight in net.parameters():
        if weight.requires_grad:
            is_vector = len(getattr(weight, "ds_shape", weight.shape)) < 2  # ZeRO-3 empties the tensor itself
            mesh = weight.device_mesh if isinstance(weight, DTensor) else None  # one fused call takes one mesh
            decay, factor = 0.0 if is_vector else settings.weight_decay, 1.0 if weight in backbone else head_factor
            groups.setdefault((decay, factor, mesh), []).append(weight)
    return [
        {"params": members, "weight_decay": decay, "rate_factor": factor}
        for (decay, factor, _), members in groups.items()
    ]


def build_adamw(groups: list[dict[str, Any]], settings: TrainingSettings) -> torch.optim.AdamW:
    return torch.optim.AdamW(groups, settings.learning_rate, settings.betas, settings.epsilon, fused=True)


def init_adam_state(weight: Tensor, step: Tensor | int) -> dict[str, Any]:
    """Optimizers make it at their first step, but a checkpoint is loaded into it before that."""
    return {"step": step, **{moment: torch.zeros_like(weight) for moment in ADAM_MOMENTS}}


def set_learning_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["rate_factor"]


def materialize_grads(params: Iterable[nn.Parameter]) -> list[Tensor]:
    """Zeros for a weight that the step did not use, so that all share one step count, as under ZeRO."""
    gradients = []
    for weight in params:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        gradients.append(weight.grad)
    return gradients


def to_local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def compute_clip_coef(norm: float, max_norm: float | None) -> float:
    return min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0


def scale_grads_(gradients: list[Tensor], factor: float) -> None:
    if factor != 1:
        torch._foreach_mul_([to_local(gradient) for gradient in gradients], factor)


def compute_global_norm(shards: Iterable[tuple[Tensor, int]], device: torch.device) -> float:
    """Over all ranks, from each one's pieces and the number of ranks that hold that same piece."""
    squares = [torch.linalg.vector_norm(piece).to(device).square() / copies for piece, copies in shards]
    total = torch.stack(squares).sum()
    torch.distributed.all_reduce(total)
    return float(total.sqrt())
