"""Imports DeepSpeed so that it needs no compiler, and builds its Adam kernels where there is one."""

import logging
import os
import platform
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from workflow_lib.core.digests import digest_value
from workflow_lib.core.files import list_visible_files
from workflow_lib.staging.cache import make_private_folder, resolve_cache_root
from workflow_lib.staging.settings import StagingSettings
from workflow_lib.training.engines.deepspeed import DeepSpeedSettings

log = logging.getLogger(__name__)


def import_deepspeed(device: str) -> Any:
    os.environ["DS_ACCELERATOR"] = device
    os.environ.setdefault("TRITON_CACHE_DIR", str(_extensions_dir() / "triton"))
    os.environ["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"  # ninja, where the venv is not activated
    import deepspeed

    # Only inference uses this op, but init_distributed compiles it unless it is marked as unusable.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def preferred_adam_name(settings: DeepSpeedSettings) -> str | None:
    if settings.optimizer == "torch":
        return None
    return "DeepSpeedCPUAdam" if settings.offload_optimizer else "FusedAdam"


def try_build_adam(adam_name: str, device: str) -> str | None:
    """Builds the kernel, or finds it built. Where that fails, says why."""
    deepspeed, folder = import_deepspeed(device), _extensions_dir()
    with FileLock(folder / "building"):
        for path in list_visible_files(folder):
            if path.name == "lock":  # torch's, from a build that was killed. It would be waited on for ever.
                path.unlink()
        try:
            getattr(deepspeed.ops.adam, adam_name)([torch.nn.Parameter(torch.zeros(1, device="cpu"))])
        except Exception as error:  # compilers and DeepSpeed's version checks raise all kinds
            lines = str(error).strip().splitlines() or [""]
            telling = next((line for line in lines[1:] if re.search(r"error:|not found", line)), lines[0])
            return f"{type(error).__name__}: {telling[:300]}"
    return None


def prebuild_cpu_adam(settings: DeepSpeedSettings, device: str) -> None:
    """A slow host optimizer is worth knowing of before the data is copied."""
    if (
        (adam := preferred_adam_name(settings))
        and settings.offload_optimizer
        and (failure := try_build_adam(adam, device))
    ):
        log.warning("%s cannot be built on %s (%s).", adam, platform.node(), failure)


@cache
def _extensions_dir() -> Path:
    """Keyed by the processor, since the kernels are compiled for exactly the one that builds them."""
    cpu = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    base = Path(
        os.environ.get("TORCH_EXTENSIONS_DIR") or make_private_folder(resolve_cache_root(StagingSettings())) / "ops"
    )
    key = digest_value([cpu and cpu[0], torch.__version__, sys.prefix])[:12]
    folder = base if base.name == key else base / key
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
    return folder
