"""Builds the config that reproduces a checkpoint, for `audit --config`."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.core.formatting import format_count
from workflow_lib.sources.patterns import is_pattern
from workflow_lib.sources.settings import get_download_urls
from workflow_lib.training.provenance import DatasetProvenance, Provenance


def build_reproduction_config(checkpoint: AuditedCheckpoint, full_paths: bool = True) -> str:
    """Returns the recorded config as YAML, with hub revisions pinned, under comments that say how to use it.

    With `full_paths`, which is for the owner's own use, local paths are absolute and URLs keep their paths. Without
    it, which is for sharing, local paths stay as they were recorded and URLs have `...` in place of their paths. For a
    checkpoint from mid-training, the `checkpoint` block is changed so that this step is saved and kept.
    """
    provenance, config = checkpoint.provenance, copy.deepcopy(checkpoint.provenance.config)
    root, urls = (checkpoint.project_dir, checkpoint.store.download_urls()) if full_paths else (Path(), {})
    for name, trained in _iter_run_chain(provenance):
        run = config["runs"][name]
        run |= {block: trained.run_config[block] for block in ("parallel", "batching")}
        run["training"]["compile"] = any(segment.compiled for segment in trained.stretches[-1:])
        _pin_models(run, trained, root)
        commits = {file.name: file.commit for data in [*trained.datasets, *trained.selected_on] for file in data.files}
        for dataset in config["datasets"].values():
            _pin_data(dataset, commits, urls, root)
    for data in provenance.datasets:
        _pin_objects(config["datasets"][data.name], data)
    if not provenance.final:  # keep the checkpoint of this step to the end of the training
        saving = {"every_steps": provenance.step, "keep_last": provenance.steps // provenance.step + 1}
        config["runs"][provenance.run]["checkpoint"] |= saving
    notes = list(_header_comments(provenance))
    sources = (source for data in config["datasets"].values() for split in data["splits"].values() for source in split)
    for source in sources:
        if isinstance(source, str) and (is_pattern(source) or Path(source).is_dir()):
            notes.append(
                f"{source!r} must give only the files that it gave then. `shardline audit` lists those trained on."
            )
    if any("/.../" in url for url in get_download_urls(config["datasets"]).values()):
        notes.append("URLs with `...` have lost their path. Write the path in, or put the files in a `mirror` folder.")
    return "".join(f"# {line}\n" for line in notes) + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def _iter_run_chain(provenance: Provenance) -> Iterator[tuple[str, Provenance]]:
    """Yields the name and provenance of the checkpoint's run, and then of each base run in the same config."""
    runs, name = provenance.config["runs"], provenance.run
    yield name, provenance
    while (base := runs[name]["model"]["name"]) in runs.keys() - {name} and provenance.initialised_from:
        name, provenance = base, provenance.initialised_from
        yield name, provenance


def _pin_models(run: dict[str, Any], provenance: Provenance, root: Path) -> None:
    """Edits a run's block to name the recorded hub commit, and to put local models and checkpoints under `root`."""
    model, vision = run["model"], provenance.weights.vision
    model["revision"] = provenance.weights.commit or model["revision"]
    if provenance.weights.read_from:
        model["name"] = str(root / model["name"])
    if model["tokenizer"] and provenance.tokenizer.read_from:
        model["tokenizer"] = str(root / model["tokenizer"])
    if vision and vision.read_from:
        run["task"]["image"]["model"] = str(root / vision.name)
    if resume_from := run["training"]["resume_from"]:
        run["training"]["resume_from"] = str(root / resume_from)


def _pin_data(dataset: dict[str, Any], commits: dict[str, str | None], urls: dict[str, str], root: Path) -> None:
    """Edits a dataset's block to name the recorded hub commits and URLs, and to put local files under `root`."""

    def pin(source: Any) -> Any:
        if isinstance(source, str):
            return source if source.startswith("~") else str(root / source)
        if "uri" in source:
            return source
        if "url" in source:
            return source | {"url": urls.get(source["sha256"], source["url"])}
        prefix = f"hf://datasets/{source.get('hub')}/"
        commit = next((commit for name, commit in commits.items() if name.startswith(prefix)), None)
        return source | {"revision": commit} if commit else source

    dataset["splits"] = {split: list(map(pin, sources)) for split, sources in dataset["splits"].items()}
    if dataset.get("image_root"):
        dataset["image_root"] = pin(dataset["image_root"])


def _pin_objects(dataset: dict[str, Any], trained: DatasetProvenance) -> None:
    """Replaces a split that is all in cloud storage by the objects that it had, each with its version."""
    split = trained.split if trained.split in dataset["splits"] else next(iter(dataset["splits"]))
    if all(isinstance(source, dict) and "uri" in source for source in dataset["splits"][split]):
        anonymous = all(source["anonymous"] for source in dataset["splits"][split])
        versions = {file.name: file.commit for file in (file.archive or file for file in trained.files)}
        dataset["splits"][split] = [{"uri": uri, "anonymous": anonymous, "version": v} for uri, v in versions.items()]


def _header_comments(provenance: Provenance) -> Iterator[str]:
    identity, step = provenance.identity, provenance.step
    yield f"Rebuilds {identity} at step {step:,}. With the same inputs, `plan` gives that identity again."
    yield "In an empty folder, run `shardline init .`, and then save this as config/config.yaml."
    placements = {str((seg.config_blocks, seg.threads, seg.device)) for seg in provenance.segments_since_parent}
    if len(placements) > 1:
        yield f"It was trained at {len(placements)} placements. This config has the last, so the weights will differ."
    for last in provenance.stretches[-1:]:
        cores = last.threads * last.parallel["ranks_per_node"]
        yield f"For the same bits: `snakemake --cores {cores}` ({format_count(last.threads, 'thread')} a rank), on"
        yield f"{last.hardware.cpu if last.device == 'cpu' else last.device}, with the packages in provenance.json."
    if parent := provenance.resumed_from:
        yield f"This needs the `resume_from` checkpoint, which `shardline audit {parent.identity} --config` rebuilds."
    if plugins := provenance.config["plugins"]:
        yield f"The run needs these plugins, as they were: {', '.join(plugins)}."
    if provenance.run_config["model"]["tokenizer"] and provenance.tokenizer.commit:
        yield f"The tokenizer was {provenance.tokenizer.name} at commit {provenance.tokenizer.commit}."
    if (vision := provenance.weights.vision) and vision.commit:
        yield f"The vision model was {vision.name} at commit {vision.commit}."
