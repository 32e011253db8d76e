"""A checkpoint's origins as a tree, for the terminal and the report."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from workflow_lib.core.digests import digest_value
from workflow_lib.core.units import human_bytes, plural
from workflow_lib.models.settings import Receipt
from workflow_lib.training.provenance import DatasetOrigin, Provenance, Stretch

LISTED = 5


class Node(NamedTuple):
    title: str
    facts: str = ""
    children: Sequence["Node"] = ()


def lineage_tree(made: Provenance, relation: str = "") -> Node:
    parent = made.resumed_from or made.initialised_from
    children = [
        *(_dataset(dataset, "data") for dataset in made.datasets),
        *(_dataset(dataset, "selected on") for dataset in made.selected_on),
        _receipt("weights", made.weights),
        *([_receipt("vision model", made.weights.vision)] if made.weights.vision else []),
        _receipt("tokenizer", made.tokenizer),
        Node("plan", f"{plural(made.steps, 'step')}, seed {made.settings['training']['seed']}, {made.plan[:12]}"),
        *_stretches(made.own_stretches),
        *([lineage_tree(parent, "resumed from " if made.resumed_from else "initialised from ")] if parent else []),
    ]
    return Node(f"{relation}{made.run}", f"{made.identity}, step {made.step:,} of {made.steps:,}", children)


def describe_stretch(stretch: Stretch) -> str:
    parallel = stretch.parallel
    ranks = f"{plural(parallel['nodes'], 'node')} of {plural(parallel['ranks_per_node'], 'rank')}"
    job = f", SLURM job {stretch.slurm_job}" if stretch.slurm_job else ""
    return f"{parallel['engine']}, {ranks}, {stretch.device}, {stretch.precision}{job}"


def _dataset(dataset: DatasetOrigin, title: str) -> Node:
    files = [
        Node(file.name, file.sha256[:12] + (f", commit {file.commit[:12]}" if file.commit else ""))
        for file in dataset.files[:LISTED]
    ]
    if len(dataset.files) > LISTED:
        files.append(Node(f"{len(dataset.files) - LISTED:,} more files"))
    shards = Node(plural(len(dataset.shards), "shard"), human_bytes(sum(shard.bytes for shard in dataset.shards)))
    consumed = f"; consumed {plural(dataset.consumed_samples, 'sample')}, {plural(dataset.consumed_tokens, 'token')}"
    facts = plural(dataset.samples, "sample") + consumed * (title == "data")
    return Node(f"{title} {dataset.name}/{dataset.split}", facts, [*files, shards])


def _receipt(title: str, receipt: Receipt) -> Node:
    return Node(title, f"{receipt}, {digest_value(receipt.files or receipt.read_from)[:12]}")


def _stretches(stretches: list[Stretch]) -> Iterator[Node]:
    """Hardware and code are shown where they change."""
    shown: dict[str, str] = {}
    for stretch in stretches:
        software, hardware = stretch.software, stretch.hardware
        hosts = ", ".join(hardware.hosts[:LISTED]) + f" and {len(hardware.hosts) - LISTED} more" * (
            len(hardware.hosts) > LISTED
        )
        libraries = (f"{name} {software.packages.get(name)}" for name in ("torch", "transformers"))
        facts = {
            "hardware": f"{hosts}; {hardware.cpu}, {plural(stretch.threads, 'thread')} a rank",
            "code": str(software),
            "packages": f"Python {software.python}, {', '.join(libraries)}, and {len(software.packages) - 2} more",
        }
        yield Node(
            f"steps {stretch.first_step:,} to {stretch.last_step:,}",
            f"{stretch.began:%Y-%m-%d %H:%M} UTC, {describe_stretch(stretch)}",
            [Node(title, text) for title, text in facts.items() if shown.get(title) != text],
        )
        shown = facts
