"""The config that rebuilds a checkpoint."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from workflow_lib.audit.checkpoint import AuditedCheckpoint
from workflow_lib.core.formatting import format_count
from workflow_lib.sources.settings import get_download_urls
from workflow_lib.training.provenance import Provenance


def build_reproduction_config(checkpoint: AuditedCheckpoint, full_paths: bool = True) -> str:
    """Returns it as YAML. With `anywhere`, for the owner's own use, its paths are absolute and its URLs whole."""
    made, config = checkpoint.provenance, copy.deepcopy(checkpoint.provenance.config)
    root = checkpoint.project_dir if full_paths else Path()
    urls = checkpoint.store.download_urls() if full_paths else {}
    for name, trained in _iter_run_chain(made):
        run = config["runs"][name]
        run |= {block: trained.run_config[block] for block in ("parallel", "batching")}
        _pin_models(run, trained, root)
        commits = {file.name: file.commit for data in [*trained.datasets, *trained.selected_on] for file in data.files}
        for dataset in config["datasets"].values():
            _pin_data(dataset, commits, urls, root)
    if not made.final:
        config["runs"][made.run]["checkpoint"] |= {"every_steps": made.step, "keep_last": made.steps // made.step + 1}
    notes = list(_header_comments(checkpoint))
    if any("/.../" in url for url in get_download_urls(config["datasets"]).values()):
        notes.append("URLs with `...` have lost their path. Write it in, or put their files in a `mirror` folder.")
    comments = "".join(f"# {line}\n" for line in notes)
    return comments + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)


def _iter_run_chain(made: Provenance) -> Iterator[tuple[str, Provenance]]:
    """The runs of its config, each with the record of its training."""
    name, trained = made.run, made
    yield name, trained
    while (base := made.config["runs"][name]["model"]["name"]) in made.config["runs"].keys() - {name}:
        if not trained.initialised_from:
            return
        name, trained = base, trained.initialised_from
        yield name, trained


def _pin_models(run: dict[str, Any], made: Provenance, root: Path) -> None:
    model, vision = run["model"], made.weights.vision
    model["revision"] = made.weights.commit or model["revision"]
    if made.weights.read_from:
        model["name"] = str(root / model["name"])
    if model["tokenizer"] and made.tokenizer.read_from:
        model["tokenizer"] = str(root / model["tokenizer"])
    if vision and vision.read_from:
        run["task"]["image"]["model"] = str(root / vision.name)
    if point := run["training"]["resume_from"]:
        run["training"]["resume_from"] = str(root / point)


def _pin_data(dataset: dict[str, Any], commits: dict[str, str | None], urls: dict[str, str], root: Path) -> None:
    def pinned(source: Any) -> Any:
        if isinstance(source, str):
            return source if source.startswith("~") else str(root / source)
        if "url" in source:
            return source | {"url": urls.get(source["sha256"], source["url"])}
        prefix = f"hf://datasets/{source.get('hub')}/"
        commit = next((commit for name, commit in commits.items() if name.startswith(prefix)), None)
        return source | {"revision": commit} if commit else source

    dataset["splits"] = {split: list(map(pinned, sources)) for split, sources in dataset["splits"].items()}
    if dataset.get("image_root"):
        dataset["image_root"] = pinned(dataset["image_root"])


def _header_comments(subject: AuditedCheckpoint) -> Iterator[str]:
    made = subject.provenance
    yield f"Rebuilds {made.identity} at step {made.step:,}. With the same inputs, `plan` gives that identity again."
    yield "In an empty folder, run `shardline init .`, and then save this as config/config.yaml."
    placements = {
        str((stretch.config_blocks, stretch.threads, stretch.device)) for stretch in made.segments_since_parent
    }
    if len(placements) > 1:
        yield f"It was trained at {len(placements)} placements. This is the last, so the weights will differ."
    for last in made.stretches[-1:]:
        cores = last.threads * last.parallel["ranks_per_node"]
        yield f"For the same bits: `snakemake --cores {cores}` ({format_count(last.threads, 'thread')} a rank), on"
        yield f"{last.hardware.cpu if last.device == 'cpu' else last.device}, with the packages in provenance.json."
    if parent := made.resumed_from:
        yield f"It needs the checkpoint in `resume_from`. `shardline audit {parent.identity} --config` rebuilds that."
    if plugins := made.config["plugins"]:
        yield f"It needs these plugins, as they were: {', '.join(plugins)}."
    if made.run_config["model"]["tokenizer"] and made.tokenizer.commit:
        yield f"The tokenizer was {made.tokenizer.name} at commit {made.tokenizer.commit}."
    if (vision := made.weights.vision) and vision.commit:
        yield f"The vision model was {vision.name} at commit {vision.commit}."
