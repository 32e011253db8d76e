"""Dynamic loss scaling for fp16, in terms that every engine's checkpoint shares."""

FIRST_SCALE = 2**16
GROWTH_STEPS = 1000


class LossScale:
    """Not torch's GradScaler, which judges overflow per device: here the global gradient norm says it."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self.value = float(FIRST_SCALE) if enabled else 1.0
        self._steps = 0

    @property
    def state(self) -> tuple[float, int]:
        return (self.value, self._steps) if self._enabled else (0.0, 0)

    def restore(self, value: float, steps: int) -> None:
        if self._enabled and value:
            self.value, self._steps = value, steps

    def update(self, overflowed: bool) -> bool:
        """Whether to skip the step. An overflow with no scale left to lower is a real one."""
        if not self._enabled or (overflowed and self.value <= 1):
            return False
        self._steps += 1
        if overflowed or self._steps == GROWTH_STEPS:
            self.value, self._steps = self.value * (0.5 if overflowed else 2), 0
        return overflowed
