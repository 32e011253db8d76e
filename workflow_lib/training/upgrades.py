"""Carries trainings over from earlier releases: finds those that a bug made wrong, and upgrades the others' files.

The engine and the batching strategy are not part of an identity, so bugs are found from each training's provenance.

An identity is the hash of a training's inputs, and names its folder in the store. A segment is the range of steps that
one launch trained.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from workflow_lib.core.content import PlainText, TokenizedDocument
from workflow_lib.core.files import atomic_write_text, list_dir
from workflow_lib.core.layout import ResultsLayout
from workflow_lib.core.nested_dicts import flatten_dict
from workflow_lib.core.settings import CorruptFileError
from workflow_lib.models.router_config import get_router_loss_coefficient
from workflow_lib.models.settings import PROVENANCE_FILE, TokenizerMetadata
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.tasks.language import LanguageTaskSettings
from workflow_lib.tasks.language.reply_spans import REPLY_WEIGHTS
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.spec import RunSpec
from workflow_lib.training.store import RunStore

log = logging.getLogger(__name__)


def resolve_spec_against_store(spec: RunSpec, layout: ResultsLayout) -> RunSpec:
    """Returns `spec`, adjusted so that its identity reuses an earlier release's training unless a bug affected it.

    It may write the digest of the plugins' imports into the folder of a training from before that was recorded.
    """
    if spec.plugin_imports and not layout.store_dir(spec.identity).exists():
        earlier = spec.model_copy(update={"plugin_imports": None})
        if _adopt_plugin_imports(RunStore(layout.store_dir(earlier.identity)), spec.plugin_imports):
            spec = earlier
    store, successor = RunStore(layout.store_dir(spec.identity)), spec.model_copy(update={"replaces": spec.identity})
    return successor if layout.store_dir(successor.identity).exists() or any(find_known_bugs(store)) else spec


def find_earlier_tokens(
    reader: CacheReader, config: dict[str, Any], run: str, tokenizer: TokenizerMetadata, layout: ResultsLayout
) -> CacheReader:
    """Returns a launched training's tokens if the first release made them of the same input, and else `reader`.

    That release filled shards across the bounds of files. Text is packed into samples, and dealt to lanes, by shard, so
    the same documents would now give another identity. `config` is the run's resolved config.
    """
    cache, wanted = reader.cache, _describe_encoding(config, run, reader.cache.dataset)
    for store in map(RunStore, layout.list_store_dirs() if len(cache.shards) > 1 else ()):
        if not store.attempts_dir.exists() or not store.spec_path.exists():
            continue
        with suppress(CorruptFileError):
            for earlier in store.train_readers:
                if earlier.cache.format_version == 1 and _holds_same_documents(earlier, reader):
                    stored = json.loads(store.spec_path.read_bytes())
                    made_with = _describe_encoding(stored["config"], stored["run"], earlier.cache.dataset)
                    same_tokenizer = stored["tokenizer"]["files"]["tokenizer.json"] == tokenizer.files["tokenizer.json"]
                    if same_tokenizer and all(wanted.get(key) == value for key, value in made_with.items()):
                        log.info("%s keeps the samples that the training %s has.", cache.name, store.identity)
                        return CacheReader(earlier.folder, earlier.cache.model_copy(update={"sources": cache.sources}))
    return reader


def _describe_encoding(config: dict[str, Any], run: str, dataset: str) -> dict[str, Any]:
    """Returns the settings that decide a dataset's samples, by their dotted names."""
    settings = config["runs"][run]
    reading = {key: value for key, value in config["datasets"][dataset].items() if key not in ("splits", "parts")}
    return flatten_dict({"dataset": reading, "task": settings["task"], "cutoff": settings["batching"]["cutoff_len"]})


def _holds_same_documents(earlier: CacheReader, reader: CacheReader) -> bool:
    """Returns whether two caches are of the same records, in other shards."""
    facts = [
        (cache.name, [file.sha256 for file in cache.sources], sum(shard.samples for shard in cache.shards), cache.noted)
        for cache in (earlier.cache, reader.cache)
    ]
    sizes = [[shard.samples for shard in cache.shards] for cache in (earlier.cache, reader.cache)]
    if facts[0] != facts[1] or sizes[0] == sizes[1] or earlier.cache.counts != reader.cache.counts:
        return False
    is_packed = reader.cache.holds in (PlainText.kind, TokenizedDocument.kind)
    return is_packed or earlier.content_digest() == reader.content_digest()


def find_known_bugs(store: RunStore) -> Iterator[str]:
    """Yields a clause for each bug, since fixed, that changed this training's result."""
    provenance = store.latest_provenance() if store.spec_path.exists() else None
    segments = [s for s in provenance.segments_since_parent if s.loop_version == 1] if provenance else []
    if not segments:
        return
    spec = store.spec
    if any(s.parallel["engine"] == "fsdp2" and s.precision != "fp32" for s in segments) and _batches_need_fp32(store):
        yield "FSDP2 rounded the targets or weights of its loss to half precision"
    predicts_tokens = isinstance(spec.task, LanguageTaskSettings) or spec.task.kind == "multimodal"
    if predicts_tokens and get_router_loss_coefficient(spec.weights.config, spec.overrides):
        yield "its mixture of experts was trained without the router loss"
    is_packed = any(s.batching["strategy"] == "packed" for s in segments)
    if is_packed and (reason := _explain_wrong_v1_packing(spec.hf_config, spec.longest)):
        yield f"it was packed, though {reason}"


def upgrade_v1_provenance(store: RunStore) -> None:
    """Rewrites provenance of version 1 without its URLs and uncommitted diffs. The diffs go to the private folder."""
    if store.spec.format_version > 1:
        return
    for folder in list_dir(store.root, lambda name: not name.startswith(".")):
        # A damaged checkpoint is reported where it is needed.
        with suppress(CorruptFileError, FileNotFoundError, NotADirectoryError, ValueError, KeyError):
            if json.loads((folder / PROVENANCE_FILE).read_bytes())["format_version"] == 1:
                provenance = Provenance.read(folder / PROVENANCE_FILE)
                store.private.save_diffs(provenance.uncommitted_diffs())
                provenance.write(folder / PROVENANCE_FILE)
    if (weights := store.spec.weights).provenance and weights.provenance["format_version"] == 1:
        provenance = Provenance.model_validate(weights.provenance)
        store.private.save_diffs(provenance.uncommitted_diffs())
        weights = weights.model_copy(update={"provenance": provenance.model_dump(mode="json")})
        store.spec.model_copy(update={"weights": weights}).write(store.spec_path)


def _adopt_plugin_imports(store: RunStore, digest: str) -> bool:
    """Returns whether a store of version 1 matches `digest`. It recorded none, so the first one seen is adopted."""
    if not store.spec_path.exists() or store.spec.format_version > 1:
        return False
    if not (path := store.root / "plugin-imports").exists():
        atomic_write_text(path, digest)
    return path.read_text() == digest


def _explain_wrong_v1_packing(config: dict[str, Any], max_length: int) -> str | None:
    """Returns the feature of the model's attention that the first release's packed attention ignored, or None."""
    if config.get("attn_logit_softcapping"):
        return "its attention scores have a soft cap"
    window = config.get("sliding_window")
    if window and max_length > (window // 2 if config.get("use_bidirectional_attention") else window):
        return f"its sliding window of {window:,} tokens is shorter than its longest sample"
    if config["model_type"] in ("llama4", "llama4_text"):
        return "its attention depends on a token's place in the row"
    return "its attention has sinks" if config["model_type"] == "gpt_oss" else None


def _batches_need_fp32(store: RunStore) -> bool:
    """Returns whether the batches held targets or loss weights that half precision cannot represent."""
    task = store.spec.task
    if task.needs_baseline or task.kind == "vla" or getattr(task, "whole_words", False):
        return True
    weights = (r.read_values(REPLY_WEIGHTS) for r in store.train_readers if REPLY_WEIGHTS in r.cache.dtypes)
    return any((values.view(np.uint32) & 0xFFFF).any() for values in weights)  # bf16 keeps a float's upper half
