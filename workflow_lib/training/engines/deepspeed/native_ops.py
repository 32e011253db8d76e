"""Imports DeepSpeed so that it needs no compiler, and compiles its Adam kernels where there is a compiler."""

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
from workflow_lib.training.environment import search_cpuinfo

log = logging.getLogger(__name__)


def import_deepspeed(device: str) -> Any:
    """Sets DeepSpeed's environment up for a device type, then imports and returns the module."""
    os.environ["DS_ACCELERATOR"] = device
    os.environ.setdefault("TRITON_CACHE_DIR", str(_extensions_dir() / "triton"))
    if (venv_bin := str(Path(sys.executable).parent)) not in os.get_exec_path():
        os.environ["PATH"] += os.pathsep + venv_bin  # for ninja, where the venv is not activated
    import deepspeed

    # Only inference uses this op, but init_distributed compiles it unless it is marked as unusable.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def preferred_adam_name(settings: DeepSpeedSettings) -> str | None:
    """Returns the name of the class in `deepspeed.ops.adam` that the settings ask for, or None for torch's AdamW."""
    if settings.optimizer == "torch":
        return None
    return "DeepSpeedCPUAdam" if settings.offload_optimizer else "FusedAdam"


def try_build_adam(adam_name: str, device: str) -> str | None:
    """Compiles one of DeepSpeed's Adam kernels unless it is cached. Returns why that failed, or None on success."""
    deepspeed, folder = import_deepspeed(device), _extensions_dir()
    with FileLock(folder / "building"):
        for path in list_visible_files(folder):
            if path.name == "lock":  # left by a killed build, and torch would wait on it for ever
                path.unlink()
        try:
            getattr(deepspeed.ops.adam, adam_name)([torch.nn.Parameter(torch.zeros(1, device="cpu"))])
        except Exception as error:  # compilers and DeepSpeed's version checks raise all kinds
            lines = str(error).strip().splitlines() or [""]
            cause = next((line for line in lines[1:] if re.search(r"error:|not found", line)), lines[0])
            return f"{type(error).__name__}: {cause[:300]}"
    return None


def prebuild_cpu_adam(settings: DeepSpeedSettings, device: str) -> None:
    """Compiles the Adam kernel for offload, so that a warning of a slower optimizer comes before any data is copied."""
    adam = preferred_adam_name(settings)
    if adam and settings.offload_optimizer and (failure := try_build_adam(adam, device)):
        log.warning("%s cannot be built on %s (%s).", adam, platform.node(), failure)


@cache
def _extensions_dir() -> Path:
    """Returns the folder for compiled kernels. Each CPU type has its own, since the kernels are built for that type."""
    cpu = search_cpuinfo(r"^(flags|Features).*")
    configured = os.environ.get("TORCH_EXTENSIONS_DIR")
    base = Path(configured or make_private_folder(resolve_cache_root(StagingSettings())) / "ops")
    key = digest_value([cpu and cpu[0], torch.__version__, sys.prefix])[:12]
    folder = base if base.name == key else base / key
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
    return folder
