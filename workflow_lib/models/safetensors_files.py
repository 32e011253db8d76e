"""Reads and writes a transformers model's safetensors files a part at a time, so that no process holds the model.

A file's keys may differ from the parameters' names, and several stored tensors may form one parameter, as the experts
of a layer do. transformers' conversion mapping translates between the two. `from_pretrained` and `save_pretrained`
apply that mapping only to a whole model, so this module applies it, and the tests compare the results with theirs.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as conversion
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.files import atomic_write_text
from workflow_lib.models.files import read_shard_names
from workflow_lib.models.weight_sources import Rows, WeightSource

MIN_SHARD_BYTES, MAX_SHARD_BYTES, NUM_SHARDS = 10**9, 5 * 10**9, 16
"""A model is saved in `NUM_SHARDS` files, as far as these sizes allow. One file at a time is held in memory."""

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
}
_Inputs = dict[str, dict[str, WeightSource]]
"""The stored tensors of one conversion: by the converter's source pattern, and then by key."""


def open_stored_tensors(folder: Path) -> dict[str, WeightSource]:
    """Returns the source of each tensor in a model's files, by its key. Only the files' headers are read.

    The two tensors of a weight in MXFP4, as gpt-oss has them, become one source in bf16.
    """
    file_names = [SAFE_WEIGHTS_NAME]
    if not (folder / SAFE_WEIGHTS_NAME).exists() and (index := folder / SAFE_WEIGHTS_INDEX_NAME).exists():
        file_names = read_shard_names(index)
    stored = dict(entry for name in file_names for entry in _read_header(folder / name))
    for key in [key.removesuffix("_blocks") for key in stored if key.endswith("_proj_blocks")]:
        stored[key] = _dequantize_mxfp4(stored.pop(f"{key}_blocks"), stored.pop(f"{key}_scales"))
    return stored


def match_stored_tensors(model: PreTrainedModel, stored: Mapping[str, WeightSource]) -> dict[str, WeightSource]:
    """Returns the sources by the names in the model's state dict, and leaves out those that the model does not use."""
    transforms, expected, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    renamings = [transform for transform in transforms if isinstance(transform, conversion.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, conversion.WeightConverter)]
    sources, inputs_by_name = {}, defaultdict[str, _Inputs](lambda: defaultdict(dict))
    for key in sorted(stored, key=conversion.dot_natural_key):
        name, pattern = conversion.rename_source_key(key, renamings, converters, prefix, expected)
        if name not in expected and key in expected:
            name, pattern = conversion.rename_source_key(key, [], [], prefix, expected)
        if name in expected and pattern:
            inputs_by_name[name][pattern][key] = stored[key]
        elif name in expected:
            sources[name] = stored[key]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    for name, inputs in inputs_by_name.items():
        sources |= _convert_lazily(model, name, by_pattern[next(iter(inputs))], inputs)
    # `revert_weight_conversion` reads this attribute, to save the model under the keys that it came with.
    model._weight_conversions = [transform for transform in transforms if transform.was_used()]  # type: ignore[assignment]
    return sources


def write_weights(
    model: PreTrainedModel, sources: Mapping[str, WeightSource], folder: Path, original_keys: bool
) -> None:
    """Writes the tensors to `folder` as `save_pretrained` would, with an index if they take several files.

    `sources` is keyed by the model's names. With `original_keys`, the files get the keys of the base model's files.
    """
    total = sum(source.nbytes for source in sources.values())
    limit = min(max(total // NUM_SHARDS, MIN_SHARD_BYTES), MAX_SHARD_BYTES)
    shards, weight_map = _split_into_shards(sources, limit), dict[str, str]()
    for number, names in enumerate(shards, start=1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else SAFE_WEIGHTS_NAME
        tensors = {name: sources[name].read(...) for name in names}
        if original_keys:
            tensors = conversion.revert_weight_conversion(model, tensors)
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
        del tensors
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        atomic_write_text(folder / SAFE_WEIGHTS_INDEX_NAME, json.dumps(index, indent=2, sort_keys=True) + "\n")


def _split_into_shards(sources: Mapping[str, WeightSource], limit: int) -> list[list[str]]:
    """Returns each file's tensors. Those of one block, such as an attention, stay together, since they may be fused."""
    blocks = defaultdict[str, list[str]](list)
    for name in sources:
        blocks[name.rsplit(".", 2)[0]].append(name)
    shards, used = list[list[str]](), 0
    for names in blocks.values():
        size = sum(sources[name].nbytes for name in names)
        if not shards or used + size > limit:
            shards, used = [*shards, []], 0
        shards[-1] += names
        used += size
    return shards


def _read_header(path: Path) -> Iterator[tuple[str, WeightSource]]:
    try:
        with safe_open(path, "pt") as file:
            views = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 - the file is no dict
            for key, view in views.items():
                yield (
                    key,
                    WeightSource(torch.Size(view.get_shape()), _DTYPES[view.get_dtype()], partial(_read, path, key)),
                )
    except (SafetensorError, FileNotFoundError) as error:
        raise ShardlineError(f"{path} is missing or damaged ({error}). Copy or fetch the model again.") from None


def _read(path: Path, key: str, rows: Rows) -> Tensor:
    """Copies the rows out of the file, which is then unmapped, so that its pages do not count as this process's."""
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(key)
        return tensor[rows].clone()


def _dequantize_mxfp4(blocks: WeightSource, scales: WeightSource) -> WeightSource:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, outputs, groups, bytes_per_group = blocks.shape
    shape = torch.Size([experts, groups * bytes_per_group * 2, outputs])
    return WeightSource(
        shape, torch.bfloat16, lambda rows: convert_moe_packed_tensors(blocks.read(rows), scales.read(rows))
    )


def _convert_lazily(
    model: PreTrainedModel, name: str, converter: conversion.WeightConverter, inputs: _Inputs
) -> dict[str, WeightSource]:
    """Returns the sources of the tensors that a converter makes from `inputs`. The first of them is called `name`."""
    first, *others = converter.operations
    stacks_rows = isinstance(first, conversion.MergeModulelist) and first.dim == 0
    has_input_per_row = stacks_rows and all(isinstance(op, conversion.Concatenate) and op.dim > 0 for op in others)

    def convert(read_input: Callable[[WeightSource], Tensor], chosen: slice) -> dict[str, Tensor]:
        fresh = deepcopy(converter)
        for pattern, sources in inputs.items():
            for key, source in list(sources.items())[chosen]:
                fresh.add_tensor(name, key, pattern, partial(read_input, source))  # type: ignore[arg-type]
        outputs = fresh.convert(name, model=model, config=model.config)
        return {output: value[0] if isinstance(value, list) else value for output, value in outputs.items()}

    def read(output: str, rows: Rows) -> Tensor:
        if has_input_per_row and isinstance(rows, slice):
            return convert(lambda source: source.read(...), rows)[output]
        return convert(lambda source: source.read(...), slice(None))[output][rows]

    outputs = convert(lambda source: torch.empty(source.shape, dtype=source.dtype, device="meta"), slice(None))
    return {output: WeightSource(meta.shape, meta.dtype, partial(read, output)) for output, meta in outputs.items()}
