"""Converts weights that torch pickled, as in `pytorch_model.bin`, to safetensors, without running code from them."""

import json
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_write_text, reset_mode_to_umask
from workflow_lib.models.files import SAFETENSORS_FILE, SAFETENSORS_INDEX


def convert_to_safetensors(paths: Sequence[Path], folder: Path, model_name: str) -> None:
    """Writes a safetensors file to `folder` for each pickled file, and an index if there are several.

    One file is open at a time, and the same tensors always give the same bytes. `model_name` is for error messages.
    """
    weight_map, total_size = dict[str, str](), 0
    for number, path in enumerate(paths, start=1):
        name = f"model-{number:05d}-of-{len(paths):05d}.safetensors" if len(paths) > 1 else SAFETENSORS_FILE
        tensors = _unshare(_load_tensors(path, model_name))
        save_file(tensors, folder / name, {"format": "pt"})
        reset_mode_to_umask(folder / name)
        weight_map |= dict.fromkeys(tensors, name)
        total_size += sum(tensor.nbytes for tensor in tensors.values())
        del tensors
    if len(paths) > 1:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        atomic_write_text(folder / SAFETENSORS_INDEX, json.dumps(index, indent=2, sort_keys=True) + "\n")


def _load_tensors(path: Path, model_name: str) -> dict[str, Tensor]:
    subject = f"{path.name} of the model '{model_name}'"
    try:  # only torch's zip format can be mapped; files from before torch 1.6 are plain pickles
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can raise anything
        if called := re.search(r"GLOBAL (\S+)", str(error)):
            raise ShardlineError(
                f"{subject} is refused: loading it would run code ({called[1]}), and Shardline reads only tensors. "
                "Name a copy of the model that has safetensors weights."
            ) from None
        problem = f"is damaged, or is not a file of torch's ({type(error).__name__})"
        raise ShardlineError(f"{subject} {problem}. Copy or fetch the model again.") from None
    is_state_dict = isinstance(state, dict) and all(isinstance(value, Tensor) for value in state.values())
    if not (is_state_dict and state and all(isinstance(key, str) for key in state)):
        raise ShardlineError(f"{subject} is not a dict of tensors by name. Save the model with `save_pretrained`.")
    return dict(state)


def _unshare(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies tied weights, since safetensors refuses shared memory. Every key stays, so any head finds its own."""
    seen, tensors = set[int](), {}
    for key, tensor in state.items():
        address = tensor.untyped_storage().data_ptr()
        tensors[key] = (tensor.clone() if address in seen else tensor).detach().contiguous()
        seen.add(address)
    return tensors
