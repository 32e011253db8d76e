"""Searches for the smallest change to a run's settings after which the run fits in memory."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import yaml

from workflow_lib.config.run_settings import RunSettings
from workflow_lib.core.formatting import join_with_and
from workflow_lib.core.nested_dicts import set_dotted_key, unflatten_dict
from workflow_lib.training.engines.base import ENGINES

Changes = dict[str, Any]
"""Maps a run's dotted keys, such as `parallel.nodes`, to their new values."""
MAX_RANKS_PER_NODE = 8
"""A run on one node is given up to this many ranks there, before more nodes are proposed."""
MAX_RANKS = 1024
"""No layout with more ranks than this is proposed."""


def find_smallest_change(
    run: RunSettings, fits: Callable[[RunSettings], bool], longest: int, layers: str | None, can_add_ranks: bool
) -> Changes | None:
    """Returns the changes after which `fits` is true, or None if none was found.

    It prefers smaller micro-batches to recomputation, that to sharding, that to quantising, and that to more ranks.
    `longest` is the number of tokens in the longest sample, and `layers` is the pattern of the model's layers.
    """
    budgets = [run.batching.micro_batch_tokens]
    while budgets[-1] > longest:
        budgets.append(max(budgets[-1] // 2, longest))
    batches: list[Changes] = [{}, *({"batching.micro_batch_tokens": tokens} for tokens in budgets[1:])]
    recompute = {"parallel.recompute": layers} if layers and layers not in run.parallel.recompute else {}

    def fits_after(changes: Changes) -> bool:
        return fits(apply_changes(run, changes))

    layouts = _iter_layouts(run, can_add_ranks)
    layout = next((layout for layout in layouts if fits_after(batches[-1] | recompute | layout)), None)
    if layout is None:
        return None
    needed = layout if fits_after(batches[-1] | layout) else recompute | layout
    return batches[bisect_left(batches, True, hi=len(batches) - 1, key=lambda b: fits_after(b | needed))] | needed


def _iter_layouts(run: RunSettings, can_add_ranks: bool) -> Iterator[Changes]:
    parallel, lora = run.parallel, run.training.lora
    sharding = {f"parallel.{key}": value for key, value in parallel.full_sharding_changes().items()}
    in_place = sharding if parallel.dp_size > 1 else {}
    yield {}
    if in_place:
        yield in_place
    if lora and not lora.quantize and parallel.engine != "deepspeed" and parallel.tensor_parallel_size == 1:
        yield in_place | {"training.lora.quantize": "nf4"}
    nodes, ranks = parallel.nodes, parallel.ranks_per_node
    while can_add_ranks and 2 * nodes * ranks <= MAX_RANKS:
        nodes, ranks = (1, 2 * ranks) if nodes == 1 and 2 * ranks <= MAX_RANKS_PER_NODE else (2 * nodes, ranks)
        changes = sharding | {"parallel.nodes": nodes, "parallel.ranks_per_node": ranks}
        if 0 < (run.resources.gpus_per_node or 0) < ranks:
            changes["resources.gpus_per_node"] = ranks
        if run.staging.partition_by == "local" and nodes > run.batching.lanes:
            changes["staging.partition_by"] = "global"
        yield changes


def apply_changes(run: RunSettings, changes: Changes) -> RunSettings:
    """Returns the run's settings with the changes made."""
    blocks = {name: getattr(run, name).model_dump(exclude_defaults=True) for name in unflatten_dict(changes)}
    for key, value in changes.items():
        set_dotted_key(blocks, key, value)
    parse = {"parallel": ENGINES.parse}
    parsed = {name: parse.get(name, type(getattr(run, name)).model_validate)(block) for name, block in blocks.items()}
    return run.model_copy(update=parsed)


def format_changes(changes: Changes) -> str:
    """Returns the changes as a sentence, with a piece of YAML for each of the run's blocks."""
    blocks = unflatten_dict(changes)
    dump = partial(yaml.safe_dump, default_flow_style=True, sort_keys=False, width=1000)
    pieces = [f"`{name}: {str(dump(block)).strip()}`" for name, block in blocks.items()]
    return f"Set {join_with_and(pieces)}{', which changes the result a little' if 'training' in blocks else ''}."
