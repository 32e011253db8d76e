"""Computes the learning rate as a pure function of the step, so that a checkpoint needs no scheduler state."""

import math

from workflow_lib.training.settings import TrainingSettings


def compute_lr(settings: TrainingSettings, step: int, total_steps: int) -> float:
    """Returns the learning rate of a step, counted from 1. As in transformers, a warmup starts from zero."""
    peak, floor, done = settings.learning_rate, settings.min_learning_rate, step - 1
    warmup = math.ceil(settings.warmup_ratio * total_steps) if settings.warmup_steps is None else settings.warmup_steps
    horizon = settings.decay_steps or math.ceil(settings.decay_ratio * total_steps)
    if settings.schedule == "constant":
        return peak
    if done < warmup:
        return peak * done / warmup
    if settings.schedule == "inverse_sqrt":
        return max(floor, peak * math.sqrt(max(warmup, 1) / max(min(done, horizon), warmup, 1)))
    progress = min(1.0, (done - warmup) / max(1, horizon - warmup))
    return floor + (peak - floor) * _decay_factor(settings, progress)


def _decay_factor(settings: TrainingSettings, progress: float) -> float:
    """Returns the remaining fraction of the rate, as `progress` through the decay goes from 0 to 1."""
    match settings.schedule:
        case "linear":
            return 1 - progress
        case "polynomial":
            return float((1 - progress) ** settings.power)
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        case "cosine_with_restarts":
            return 0.0 if progress == 1 else (1 + math.cos(math.pi * (settings.cycles * progress % 1))) / 2
        case "warmup_stable_decay":
            return min(1.0, (1 - progress) / settings.cooldown_ratio)
        case _:
            return 1.0
