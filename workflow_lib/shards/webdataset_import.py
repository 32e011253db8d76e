"""Imports the parts of the `webdataset` library that group tar members, without importing torch.

`import webdataset` imports torch if torch is installed. That would cost a job seconds, and a CUDA build
takes gigabytes of address space. webdataset works without torch, so torch is hidden for this one import.
"""

import sys

if _hides_torch := "torch" not in sys.modules and "webdataset" not in sys.modules:
    sys.modules["torch"] = None  # type: ignore[assignment]
try:
    from webdataset.tariterators import base_plus_ext, group_by_keys
finally:
    if _hides_torch:  # webdataset is forgotten too, so that a user's own import of it gets the torch classes
        for _name in [name for name in sys.modules if name.partition(".")[0] in ("torch", "webdataset")]:
            del sys.modules[_name]

__all__ = ["base_plus_ext", "group_by_keys"]
