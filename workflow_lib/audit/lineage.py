"""A checkpoint's origins as a tree, for the terminal and the report."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from workflow_lib.core.digests import digest_value
from workflow_lib.core.formatting import format_bytes, format_count
from workflow_lib.models.settings import FetchMetadata
from workflow_lib.training.provenance import DatasetProvenance, Provenance, TrainingSegment

MAX_LISTED_ITEMS = 5


class LineageNode(NamedTuple):
    title: str
    details: str = ""
    children: Sequence["LineageNode"] = ()


def build_lineage_tree(provenance: Provenance, relation: str = "") -> LineageNode:
    parent = provenance.resumed_from or provenance.initialised_from
    children = [
        *(_dataset_node(dataset, "data") for dataset in provenance.datasets),
        *(_dataset_node(dataset, "selected on") for dataset in provenance.selected_on),
        _metadata_node("weights", provenance.weights),
        *([_metadata_node("vision model", provenance.weights.vision)] if provenance.weights.vision else []),
        _metadata_node("tokenizer", provenance.tokenizer),
        LineageNode(
            "plan",
            f"{format_count(provenance.steps, 'step')}, seed {provenance.run_config['training']['seed']}, {provenance.plan[:12]}",
        ),
        *_segment_nodes(provenance.segments_since_parent),
        *(
            [build_lineage_tree(parent, "resumed from " if provenance.resumed_from else "initialised from ")]
            if parent
            else []
        ),
    ]
    return LineageNode(
        f"{relation}{provenance.run}",
        f"{provenance.identity}, step {provenance.step:,} of {provenance.steps:,}",
        children,
    )


def describe_segment(segment: TrainingSegment) -> str:
    parallel = segment.parallel
    ranks = f"{format_count(parallel['nodes'], 'node')} of {format_count(parallel['ranks_per_node'], 'rank')}"
    job = f", SLURM job {segment.slurm_job}" if segment.slurm_job else ""
    return f"{parallel['engine']}, {ranks}, {segment.device}, {segment.precision}{job}"


def _dataset_node(dataset: DatasetProvenance, title: str) -> LineageNode:
    files = [
        LineageNode(file.name, file.sha256[:12] + (f", commit {file.commit[:12]}" if file.commit else ""))
        for file in dataset.files[:MAX_LISTED_ITEMS]
    ]
    if len(dataset.files) > MAX_LISTED_ITEMS:
        files.append(LineageNode(f"{len(dataset.files) - MAX_LISTED_ITEMS:,} more files"))
    shards = LineageNode(
        format_count(len(dataset.shards), "shard"), format_bytes(sum(shard.bytes for shard in dataset.shards))
    )
    consumed = f"; consumed {format_count(dataset.consumed_samples, 'sample')}, {format_count(dataset.consumed_tokens, 'token')}"
    facts = format_count(dataset.samples, "sample") + consumed * (title == "data")
    return LineageNode(f"{title} {dataset.name}/{dataset.split}", facts, [*files, shards])


def _metadata_node(title: str, receipt: FetchMetadata) -> LineageNode:
    return LineageNode(title, f"{receipt}, {digest_value(receipt.files or receipt.read_from)[:12]}")


def _segment_nodes(stretches: list[TrainingSegment]) -> Iterator[LineageNode]:
    """Hardware and code are shown where they change."""
    shown: dict[str, str] = {}
    for stretch in stretches:
        software, hardware = stretch.software, stretch.hardware
        hosts = ", ".join(hardware.hosts[:MAX_LISTED_ITEMS]) + f" and {len(hardware.hosts) - MAX_LISTED_ITEMS} more" * (
            len(hardware.hosts) > MAX_LISTED_ITEMS
        )
        libraries = (f"{name} {software.packages.get(name)}" for name in ("torch", "transformers"))
        facts = {
            "hardware": f"{hosts}; {hardware.cpu}, {format_count(stretch.threads, 'thread')} a rank",
            "code": str(software),
            "packages": f"Python {software.python}, {', '.join(libraries)}, and {len(software.packages) - 2} more",
        }
        yield LineageNode(
            f"steps {stretch.first_step:,} to {stretch.last_step:,}",
            f"{stretch.began:%Y-%m-%d %H:%M} UTC, {describe_segment(stretch)}",
            [LineageNode(title, text) for title, text in facts.items() if shown.get(title) != text],
        )
        shown = facts
