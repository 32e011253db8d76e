"""Carries trainings over from earlier releases: finds those that a fault made wrong, and upgrades the others.

An engine or a batching strategy is no part of an identity, so the faults are found from what each training recorded.
"""

import json
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from workflow_lib.core.files import atomic_write_text, list_dir
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.settings import CorruptFileError
from workflow_lib.models.packable import explain_unsupported_attention
from workflow_lib.models.router_config import get_router_loss_coefficient
from workflow_lib.models.settings import PROVENANCE_FILE
from workflow_lib.tasks.language import LanguageTaskSettings
from workflow_lib.tasks.language.reply_spans import REPLY_WEIGHTS
from workflow_lib.training.provenance import LOOP_VERSION, Provenance
from workflow_lib.training.spec import RunSpec
from workflow_lib.training.store import RunStore


def resolve_spec_against_store(spec: RunSpec, layout: ResultsLayout) -> RunSpec:
    """Returns the spec whose identity holds a sound training of this run, or else is free for one."""
    if spec.plugin_imports and not layout.store_dir(spec.identity).exists():
        earlier = spec.model_copy(update={"plugin_imports": None})
        if _adopt_plugin_imports(RunStore(layout.store_dir(earlier.identity)), spec.plugin_imports):
            spec = earlier
    successor = spec.model_copy(update={"replaces": spec.identity})
    is_replaced = layout.store_dir(successor.identity).exists() or any(
        find_known_bugs(RunStore(layout.store_dir(spec.identity)))
    )
    return successor if is_replaced else spec


def find_known_bugs(store: RunStore) -> Iterator[str]:
    """Yields a clause for each fault, fixed since, that changed this training's result."""
    made = store.latest_provenance() if store.spec_path.exists() else None
    stretches = [each for each in made.segments_since_parent if each.loop_version < LOOP_VERSION] if made else []
    if not stretches:
        return
    spec = store.spec
    if any(s.parallel["engine"] == "fsdp2" and s.precision != "fp32" for s in stretches) and _batches_need_fp32(store):
        yield "FSDP2 rounded the targets or weights of its loss to half precision"
    predicts_tokens = isinstance(spec.task, LanguageTaskSettings) or spec.task.kind == "multimodal"
    if predicts_tokens and get_router_loss_coefficient(spec.weights.config, spec.overrides):
        yield "its mixture of experts was trained without the router loss"
    is_packed = any(each.batching["strategy"] == "packed" for each in stretches)
    if is_packed and (obstacle := explain_unsupported_attention(spec.hf_config, spec.longest)):
        yield f"it was packed, though {obstacle}"


def upgrade_v1_provenance(store: RunStore) -> None:
    """Moves the uncommitted diffs and URLs out of provenance of version 1, into the store's private folder."""
    if store.spec.format_version > 1:
        return
    for path in (
        folder / PROVENANCE_FILE for folder in list_dir(store.root) if folder.is_dir() and folder.name[0] != "."
    ):
        with suppress(
            CorruptFileError, FileNotFoundError, ValueError, KeyError
        ):  # a damaged checkpoint is reported where it is needed
            if json.loads(path.read_bytes())["format_version"] == 1:
                store.private.save_diffs((made := Provenance.read(path)).uncommitted_diffs())
                made.write(path)
    if (weights := store.spec.weights).provenance and weights.provenance["format_version"] == 1:
        store.private.save_diffs((parent := Provenance.model_validate(weights.provenance)).uncommitted_diffs())
        weights = weights.model_copy(update={"provenance": parent.model_dump(mode="json")})
        store.spec.model_copy(update={"weights": weights}).write(store.spec_path)


def _adopt_plugin_imports(store: RunStore, digest: str) -> bool:
    """A record of version 1 says nothing of its plugins' imports. They are taken to be as they are first seen."""
    if not store.spec_path.exists() or store.spec.format_version > 1:
        return False
    if not (seen := store.root / "plugin-imports").exists():
        atomic_write_text(seen, digest)
    return seen.read_text() == digest


def _batches_need_fp32(store: RunStore) -> bool:
    """Whether the batches held numbers that half precision cannot, other than the model's inputs."""
    task = store.spec.task
    if task.needs_baseline or task.kind == "vla" or getattr(task, "whole_words", False):
        return True
    weights = (
        reader.read_values(REPLY_WEIGHTS) for reader in store.train_readers if REPLY_WEIGHTS in reader.cache.dtypes
    )
    return any((each.view(np.uint32) & 0xFFFF).any() for each in weights)  # bf16 keeps a float's upper half
