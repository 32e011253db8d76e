"""Turns a checkpoint's provenance into a tree of text, which the terminal, the report and the model card show.

The plan fixes the samples of every step. A segment is the range of steps that one launch of the training ran.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from workflow_lib.core.digests import digest_value
from workflow_lib.core.formatting import format_bytes, format_count
from workflow_lib.training.provenance import DatasetProvenance, Provenance, TrainingSegment

MAX_LISTED_ITEMS = 5
"""How many files or hosts are named. The rest are only counted."""


class LineageNode(NamedTuple):
    """Holds one line of the tree, such as a dataset or a range of steps, and the lines nested under it."""

    title: str
    """The start of the line, which says what the line is about, such as "plan" or "steps 1 to 100"."""
    details: str = ""
    """The rest of the line, after the title."""
    children: Sequence["LineageNode"] = ()


def build_lineage_tree(provenance: Provenance, relation: str = "") -> LineageNode:
    """Returns a tree of the checkpoint's data, base model, plan, training segments and parent checkpoint.

    `relation` is put before the root's title, as in "resumed from tagger".
    """
    children = [_dataset_node(dataset, "data") for dataset in provenance.datasets]
    children += [_dataset_node(dataset, "selected on") for dataset in provenance.selected_on]
    weights, tokenizer, seed = provenance.weights, provenance.tokenizer, provenance.run_config["training"]["seed"]
    for title, fetched in {"weights": weights, "vision model": weights.vision, "tokenizer": tokenizer}.items():
        if fetched:
            children.append(LineageNode(title, f"{fetched}, {digest_value(fetched.files or fetched.read_from)[:12]}"))
    plan = LineageNode("plan", f"{format_count(provenance.steps, 'step')}, seed {seed}, {provenance.plan[:12]}")
    children += [plan, *_segment_nodes(provenance.segments_since_parent)]
    if parent := provenance.resumed_from or provenance.initialised_from:
        children.append(build_lineage_tree(parent, "resumed from " if provenance.resumed_from else "initialised from "))
    details = f"{provenance.identity}, step {provenance.step:,} of {provenance.steps:,}"
    return LineageNode(f"{relation}{provenance.run}", details, children)


def describe_segment(segment: TrainingSegment) -> str:
    """Returns one line with the engine, ranks, device, precision and SLURM job that trained a range of steps."""
    parallel = segment.parallel
    ranks = f"{format_count(parallel['nodes'], 'node')} of {format_count(parallel['ranks_per_node'], 'rank')}"
    job = f", SLURM job {segment.slurm_job}" if segment.slurm_job else ""
    return f"{parallel['engine']}, {ranks}, {segment.device}, {segment.precision}{job}"


def _dataset_node(dataset: DatasetProvenance, role: str) -> LineageNode:
    files = [
        LineageNode(file.name, file.sha256[:12] + (f", commit {file.commit[:12]}" if file.commit else ""))
        for file in dataset.files[:MAX_LISTED_ITEMS]
    ]
    if len(dataset.files) > MAX_LISTED_ITEMS:
        files.append(LineageNode(f"{len(dataset.files) - MAX_LISTED_ITEMS:,} more files"))
    size, details = sum(shard.bytes for shard in dataset.shards), format_count(dataset.samples, "sample")
    if role == "data":
        details += f"; consumed {format_count(dataset.consumed_samples, 'sample')}"
        details += f", {format_count(dataset.consumed_tokens, 'token')}"
    shards = LineageNode(format_count(len(dataset.shards), "shard"), format_bytes(size))
    return LineageNode(f"{role} {dataset.name}/{dataset.split}", details, [*files, shards])


def _segment_nodes(segments: list[TrainingSegment]) -> Iterator[LineageNode]:
    """Yields a node for each segment, with the hardware, code and packages where they differ from the last one's."""
    previous: dict[str, str] = {}
    for segment in segments:
        software, hardware = segment.software, segment.hardware
        num_unlisted = len(hardware.hosts) - MAX_LISTED_ITEMS
        hosts = ", ".join(hardware.hosts[:MAX_LISTED_ITEMS]) + (f" and {num_unlisted} more" if num_unlisted > 0 else "")
        libraries = ", ".join(f"{name} {software.packages.get(name)}" for name in ("torch", "transformers"))
        current = {
            "hardware": f"{hosts}; {hardware.cpu}, {format_count(segment.threads, 'thread')} a rank",
            "code": str(software),
            "packages": f"Python {software.python}, {libraries}, and {len(software.packages) - 2} more",
        }
        changes = [LineageNode(title, text) for title, text in current.items() if previous.get(title) != text]
        details = f"{segment.began:%Y-%m-%d %H:%M} UTC, {describe_segment(segment)}"
        yield LineageNode(f"steps {segment.first_step:,} to {segment.last_step:,}", details, changes)
        previous = current
