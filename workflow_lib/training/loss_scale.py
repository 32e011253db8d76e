"""Scales the loss dynamically for fp16, with a state that every engine can save and load."""

INIT_SCALE = 2**16
"""The loss scale at the start of a training."""
GROWTH_INTERVAL = 1000
"""The scale doubles after this many steps without an overflow."""


class DynamicLossScaler:
    """Halves the loss scale on an overflow, and doubles it after a run of stable steps. Disabled, its scale stays 1.

    torch's GradScaler detects overflow on each device. Here the global gradient norm shows it, so all ranks agree.
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self.scale = float(INIT_SCALE) if enabled else 1.0
        """The factor by which the loss is multiplied before the backward pass."""
        self._steps_at_scale = 0

    @property
    def state(self) -> tuple[float, int]:
        """Returns the scale and the steps since it changed, or zeros if scaling is disabled."""
        return (self.scale, self._steps_at_scale) if self._enabled else (0.0, 0)

    def load_state(self, scale: float, steps_at_scale: int) -> None:
        """Restores a saved `state`, unless it was saved without scaling."""
        if self._enabled and scale:
            self.scale, self._steps_at_scale = scale, steps_at_scale

    def update(self, overflowed: bool) -> bool:
        """Adjusts the scale, and returns whether to skip the step. At a scale of 1, an overflow is real divergence."""
        if not self._enabled or (overflowed and self.scale <= 1):
            return False
        self._steps_at_scale += 1
        if overflowed or self._steps_at_scale == GROWTH_INTERVAL:
            self.scale, self._steps_at_scale = self.scale * (0.5 if overflowed else 2), 0
        return overflowed
