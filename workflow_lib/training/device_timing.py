"""Times work on a device without waiting for it. A GPU runs behind the host, so the host's clock cannot."""

import time
from collections import defaultdict, deque
from typing import Self

import torch

from workflow_lib.training.phase_tracker import Phase


class Timestamp:
    """Marks the moment at which a device has finished all the work that has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._host_seconds = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    @property
    def is_reached(self) -> bool:
        """Returns at once whether the device has come this far."""
        return not self._event or self._event.query()

    def wait(self) -> None:
        """Blocks until the device has come this far. Work that was queued later goes on meanwhile."""
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: Self) -> float:
        """Returns the time between two timestamps, both of which the device must have reached."""
        if self._event and earlier._event:
            return float(earlier._event.elapsed_time(self._event)) / 1000
        return self._host_seconds - earlier._host_seconds


class PhaseTimer:
    """Adds up the time that a device spends in each phase of a step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._starts: deque[tuple[Phase, Timestamp]] = deque()

    def enter(self, phase: Phase) -> None:
        """Ends the current phase and begins another."""
        self._starts.append((phase, Timestamp(self._device)))

    def pop_seconds(self) -> dict[Phase, float]:
        """Returns the time of the phases that the device has finished since the last call."""
        seconds = defaultdict[Phase, float](float)
        while len(self._starts) > 1 and self._starts[1][1].is_reached:
            phase, began = self._starts.popleft()
            seconds[phase] += self._starts[0][1].seconds_since(began)
        return seconds
