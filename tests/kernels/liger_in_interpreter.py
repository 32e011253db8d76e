"""Works around the two things in Liger's kernels that Triton's interpreter lacks. Neither matters on a GPU."""

import triton.language as tl
from liger_kernel.ops import layer_norm, rms_norm
from triton.runtime import interpreter


def adapt(monkeypatch):
    for module in (layer_norm, rms_norm):
        monkeypatch.setattr(module, "rsqrt", lambda values: tl.rsqrt(values))  # there is no libdevice

    def convert(argument, original=interpreter._implicit_cvt):  # a float argument stays a Python float, without `.to`
        return tl.full((), argument, tl.float32) if isinstance(argument, float) else original(argument)

    monkeypatch.setattr(interpreter, "_implicit_cvt", convert)
