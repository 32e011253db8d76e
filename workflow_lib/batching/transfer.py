"""Copies each step's batches to a GPU while that GPU still computes the step before."""

import torch

from workflow_lib.batching.generator import Step


class StepCopier:
    """Moves steps to a device without making the host wait. On a GPU, the copies run in a stream of their own.

    The host is a step ahead of the GPU, so a step's copies overlap with the kernels of the step before.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, step: Step) -> Step:
        if self._stream is None:
            return step.to(self._device, non_blocking=True)
        with torch.cuda.stream(self._stream):
            step = step.to(self._device, non_blocking=True)
        compute = torch.cuda.current_stream(self._device)
        compute.wait_stream(self._stream)
        for tensor in (value for batch in step for value in batch.values() if torch.is_tensor(value)):
            tensor.record_stream(compute)  # or its memory could be reused for the next copy while it is being read
        return step
