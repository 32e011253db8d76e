"""Dynamic loss scaling for fp16, in terms that every engine's checkpoint shares."""

INIT_SCALE = 2**16
GROWTH_INTERVAL = 1000


class DynamicLossScaler:
    """Not torch's GradScaler, which judges overflow per device: here the global gradient norm says it."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self.scale = float(INIT_SCALE) if enabled else 1.0
        self._steps_at_scale = 0

    @property
    def state(self) -> tuple[float, int]:
        return (self.scale, self._steps_at_scale) if self._enabled else (0.0, 0)

    def load_state(self, scale: float, steps_at_scale: int) -> None:
        if self._enabled and scale:
            self.scale, self._steps_at_scale = scale, steps_at_scale

    def update(self, overflowed: bool) -> bool:
        """Whether to skip the step. An overflow with no scale left to lower is a real one."""
        if not self._enabled or (overflowed and self.scale <= 1):
            return False
        self._steps_at_scale += 1
        if overflowed or self._steps_at_scale == GROWTH_INTERVAL:
            self.scale, self._steps_at_scale = self.scale * (0.5 if overflowed else 2), 0
        return overflowed
