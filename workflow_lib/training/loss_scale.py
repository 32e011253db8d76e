"""Scales the loss dynamically for fp16, with a state that every engine can save and load.

Nothing here imports torch, since reading a DeepSpeed config needs the two constants.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

INIT_SCALE = 2**16
"""The loss scale at the start of a training."""
GROWTH_INTERVAL = 1000
"""The scale doubles after this many steps without an overflow."""


class DynamicLossScaler:
    """Halves the loss scale on an overflow, and doubles it after a run of stable steps. Disabled, its scale stays 1.

    The state stays on the device of `like`, so that no step waits to learn of an overflow. torch's GradScaler detects
    overflow on each device. Here the global gradient norm shows it, so all ranks agree.
    """

    def __init__(self, enabled: bool, like: Tensor) -> None:
        self._enabled = enabled
        self.scale = like.new_full((), INIT_SCALE if enabled else 1)
        """The factor by which the loss is multiplied before the backward pass."""
        self._steps_at_scale = like.new_zeros(())

    @property
    def state(self) -> tuple[float, int]:
        """Returns the scale and the steps since it changed, or zeros if scaling is disabled."""
        return (float(self.scale), int(self._steps_at_scale)) if self._enabled else (0.0, 0)

    def load_state(self, scale: float, steps_at_scale: int) -> None:
        """Restores a saved `state`, unless it was saved without scaling."""
        if self._enabled and scale:
            self.scale.fill_(scale)
            self._steps_at_scale.fill_(steps_at_scale)

    def update(self, overflowed: Tensor) -> Tensor:
        """Adjusts the scale, and returns whether the step is skipped. At a scale of 1, an overflow is divergence."""
        skipped = overflowed & (self.scale > 1)
        if self._enabled:
            steps = self._steps_at_scale + 1
            grows = (steps == GROWTH_INTERVAL) & ~skipped
            self.scale = (self.scale / 2).where(skipped, (self.scale * 2).where(grows, self.scale))
            self._steps_at_scale = steps.masked_fill(skipped | grows, 0)
        return skipped
