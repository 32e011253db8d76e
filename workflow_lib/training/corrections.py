"""Carries trainings over from earlier releases: finds those that a fault made wrong, and upgrades the others.

An engine or a batching strategy is no part of an identity, so the faults are found from what each training recorded.
"""

import json
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from workflow_lib.core.files import children, write_text
from workflow_lib.core.layout import Layout
from workflow_lib.core.settings import DamagedFile
from workflow_lib.models.packable import attention_obstacle
from workflow_lib.models.routing import router_loss_coefficient
from workflow_lib.models.settings import PROVENANCE
from workflow_lib.tasks.language import LanguageSettings
from workflow_lib.tasks.language.stretches import WEIGHTS
from workflow_lib.training.provenance import LOOP_VERSION, Provenance
from workflow_lib.training.spec import RunSpec
from workflow_lib.training.store import Store


def with_earlier_trainings(spec: RunSpec, layout: Layout) -> RunSpec:
    """Returns the spec whose identity holds a sound training of this run, or else is free for one."""
    if spec.plugin_imports and not layout.store(spec.identity).exists():
        earlier = spec.model_copy(update={"plugin_imports": None})
        if _adopts_imports(Store(layout.store(earlier.identity)), spec.plugin_imports):
            spec = earlier
    successor = spec.model_copy(update={"replaces": spec.identity})
    is_replaced = layout.store(successor.identity).exists() or any(faults(Store(layout.store(spec.identity))))
    return successor if is_replaced else spec


def faults(store: Store) -> Iterator[str]:
    """Yields a clause for each fault, fixed since, that changed this training's result."""
    made = store.newest_provenance() if store.record.exists() else None
    stretches = [each for each in made.own_stretches if each.loop_version < LOOP_VERSION] if made else []
    if not stretches:
        return
    spec = store.spec
    if any(s.parallel["engine"] == "fsdp2" and s.precision != "fp32" for s in stretches) and _has_exact_floats(store):
        yield "FSDP2 rounded the targets or weights of its loss to half precision"
    predicts_tokens = isinstance(spec.task, LanguageSettings) or spec.task.kind == "multimodal"
    if predicts_tokens and router_loss_coefficient(spec.weights.config, spec.overrides):
        yield "its mixture of experts was trained without the router loss"
    is_packed = any(each.batching["strategy"] == "packed" for each in stretches)
    if is_packed and (obstacle := attention_obstacle(spec.architecture, spec.longest)):
        yield f"it was packed, though {obstacle}"


def upgrade_records(store: Store) -> None:
    """Moves the uncommitted diffs and URLs out of provenance of version 1, into the store's private folder."""
    if store.spec.format_version > 1:
        return
    for path in (folder / PROVENANCE for folder in children(store.root) if folder.is_dir() and folder.name[0] != "."):
        with suppress(
            DamagedFile, FileNotFoundError, ValueError, KeyError
        ):  # a damaged checkpoint is reported where it is needed
            if json.loads(path.read_bytes())["format_version"] == 1:
                store.private.keep_diffs((made := Provenance.read(path)).diffs())
                made.write(path)
    if (weights := store.spec.weights).provenance and weights.provenance["format_version"] == 1:
        store.private.keep_diffs((parent := Provenance.model_validate(weights.provenance)).diffs())
        weights = weights.model_copy(update={"provenance": parent.model_dump(mode="json")})
        store.spec.model_copy(update={"weights": weights}).write(store.record)


def _adopts_imports(store: Store, digest: str) -> bool:
    """A record of version 1 says nothing of its plugins' imports. They are taken to be as they are first seen."""
    if not store.record.exists() or store.spec.format_version > 1:
        return False
    if not (seen := store.root / "plugin-imports").exists():
        write_text(seen, digest)
    return seen.read_text() == digest


def _has_exact_floats(store: Store) -> bool:
    """Whether the batches held numbers that half precision cannot, other than the model's inputs."""
    task = store.spec.task
    if task.needs_baseline or task.kind == "vla" or getattr(task, "whole_words", False):
        return True
    weights = (reader.values(WEIGHTS) for reader in store.data if WEIGHTS in reader.cache.dtypes)
    return any((each.view(np.uint32) & 0xFFFF).any() for each in weights)  # bf16 keeps a float's upper half
