"""Provides `MultiWebDataset`, which mixes, stages and loads any WebDataset shards without a config.

To stage is to copy the data to a node's own disk before reading it.
"""

import os
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch.distributed as dist
from PIL.Image import Image
from pydantic import TypeAdapter, ValidationError

from workflow_lib.batching.generator import Batch, BatchGenerator
from workflow_lib.batching.mixing import MixtureSpec, compute_nonzero_quotas, compute_subset_sizes
from workflow_lib.batching.placement import Topology, lanes_to_groups
from workflow_lib.batching.plan import CorpusIndex, Plan, make_plan
from workflow_lib.batching.settings import BatchingSettings, PlanLength
from workflow_lib.batching.transforms import apply_seeded_transform
from workflow_lib.batching.web_index import SIZES_FIELD, decode_record, load_or_build_index
from workflow_lib.core.arrays import Array
from workflow_lib.core.content import RecordContent
from workflow_lib.core.conversation import Conversation, Message
from workflow_lib.core.digests import digest_value
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.media import GraphChat, MediaChat, RobotStep, SeriesChat
from workflow_lib.formats.base import FORMATS
from workflow_lib.media.decoding import decode_series
from workflow_lib.media.graphs import Graph, decode_graph
from workflow_lib.media.images import decode_image
from workflow_lib.shards.cache import Sample
from workflow_lib.shards.cache_reader import CacheReader
from workflow_lib.staging.blocks import Block, BlockReader, StagingManifest, build_staging_manifest
from workflow_lib.staging.node import stage_blocks
from workflow_lib.staging.settings import StagingSettings

ShardPaths = str | Path | Sequence[str | Path]
"""The shards of one dataset: a tar, a folder of tars or a pattern such as `{000..009}.tar`, or a list of those."""


@dataclass(frozen=True)
class WebSample:
    """Holds one sample with its media decoded. Fields that its kind of record lacks are empty or None."""

    dataset: str
    """The name of the sample's dataset, as `MultiWebDataset` was given it."""
    key: str
    """The sample's key in its tar."""
    shard: str
    """The path of the sample's tar."""
    text: str
    """The caption or last answer, the instruction, or the document."""
    content: RecordContent
    """The whole record, without its media."""
    messages: list[Message] = field(default_factory=list)
    """The conversation, if the record has one. A caption is one message from the assistant."""
    images: list[Image] = field(default_factory=list)
    """The images, in RGB. A robot's cameras are in the order of their names."""
    series: Array | None = None
    """The time series, as float32 and in the shape that it was stored in."""
    graph: Graph | None = None
    pose: Array | None = None
    """The robot's state at this step of its episode, as a float32 vector."""
    action: Array | None = None
    """The action that the robot should take from this step, as a float32 vector."""


class WebBatch(NamedTuple):
    """Holds one rank's share of one step."""

    step: int
    """The step's number, counted from 1."""
    samples: list[Any]
    """This rank's `WebSample`s, or the transform's results. In an epoch's short last step there may be none."""
    global_size: int
    """The number of samples in the step, over all ranks."""


class MultiWebDataset:
    """Yields one rank's share of every step, all epochs included. Every rank gets the same number of steps.

    `datasets` gives the shards of each dataset by name. `weights` mixes them as a config's `data.datasets` does, and
    `options` has each one's settings for the `webdataset` format. The tars are indexed on first use, into `index_dir`.
    `bucket_by` gives a step samples of similar size, and `transform` is applied to each sample in the workers.
    `local_shards_dir` copies the data to the node first; `partition_by="local"` copies only the node's share.
    That share is some of the `lanes`, the fixed partitions of the data, of which there are as many as `nodes` by
    default. `rank` and `world_size` default to those of `torch.distributed`. `max_steps` overrules `epochs`.
    """

    def __init__(
        self,
        datasets: Mapping[str, ShardPaths],
        *,
        weights: Mapping[str, Any] | None = None,
        split: str = "train",
        options: Mapping[str, Mapping[str, Any]] | None = None,
        global_batch_size: int = 32,
        epochs: int = 1,
        max_steps: int | None = None,
        seed: int = 0,
        bucket_by: Literal["text", "media"] | None = None,
        transform: Callable[[WebSample], Any] | None = None,
        workers: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
        partition_by: Literal["global", "local"] = "global",
        local_shards_dir: str | Path | None = None,
        nodes: int = 1,
        lanes: int | None = None,
        index_dir: str | Path = "~/.cache/shardline/indexes",
    ) -> None:
        rank, world_size = _resolve_rank_and_world_size(rank, world_size)
        if not isinstance(datasets, Mapping):
            raise ShardlineError(f"Give each dataset a name, as in MultiWebDataset({{'mine': {datasets!r}}}).")
        weights, options = weights or {}, options or {}
        if unknown := {*weights, *options} - datasets.keys():
            raise ShardlineError(f"`weights` or `options` names '{min(unknown)}', which is not among the datasets.")
        if bucket_by not in (None, "text", "media"):
            raise ShardlineError(f"bucket_by is {bucket_by!r}. Give 'text', 'media' or None.")
        groups = nodes if partition_by == "local" else 1
        lanes = lanes or groups
        if world_size % groups or lanes < groups:
            raise ShardlineError(f"nodes is {nodes}. It must divide world_size ({world_size}), and not exceed lanes.")
        try:
            mixture = TypeAdapter[Any](MixtureSpec).validate_python({name: weights.get(name) for name in datasets})
            strategy = "bucketed" if bucket_by else "packed"
            sizes = {"global_batch_size": global_batch_size, "micro_batch_tokens": 2**62}
            batching = BatchingSettings(strategy=strategy, lanes=lanes, workers=workers, **sizes)
            staging = StagingSettings(partition_by=partition_by, dir=local_shards_dir and str(local_shards_dir))
            settings = {name: _parse_settings(datasets[name], split, options.get(name, {})) for name in datasets}
        except ValidationError as error:
            problem = error.errors()[0]
            raise ShardlineError(f"{'.'.join(map(str, problem['loc'])) or 'weights'}: {problem['msg']}") from None

        index_dir = Path(index_dir).expanduser()
        readers = [load_or_build_index(name, settings[name], split, index_dir) for name in datasets]
        corpus = _build_corpus(readers, mixture, bucket_by)
        plan = make_plan(corpus, batching.global_batch_spec, seed, PlanLength(epochs=epochs, max_steps=max_steps))
        blocks, self._exit_stack, staged = _load_or_describe_blocks(readers, plan, index_dir), ExitStack(), None
        if local_shards_dir or partition_by == "local":
            is_local = lanes_to_groups(plan.block_lanes, groups) == rank // (world_size // groups)
            local = [block for block, wanted in zip(blocks, is_local, strict=True) if wanted]
            folders, total = [reader.folder for reader in readers], sum(block.bytes for block in blocks)
            staged = self._exit_stack.enter_context(stage_blocks(local, folders, staging, socket.gethostname(), total))

        def decode(samples: Sequence[Sample]) -> Batch:
            if transform is None:
                return {"samples": list(map(_decode_sample, samples))}
            return {"samples": apply_seeded_transform(samples, lambda sample: transform(_decode_sample(sample)))}

        identity = digest_value([plan.digest, [[tar.sha256 for tar in index.cache.sources] for index in readers]])[:16]
        reader, topology = BlockReader(readers, blocks, staged), Topology(world_size, groups)
        self._generator = BatchGenerator(
            plan, reader, decode, batching, rank=rank, topology=topology, identity=identity, seed=seed
        )

    def __len__(self) -> int:
        return len(self._generator)

    def __iter__(self) -> Iterator[WebBatch]:
        """Yields the steps after the last one yielded."""
        for step in self._generator:
            yield WebBatch(step.number, [sample for batch in step for sample in batch["samples"]], step.targets)

    def state_dict(self) -> dict[str, Any]:
        """Returns the position, which is the same on every rank and valid for any other number of ranks and workers."""
        return self._generator.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores a position from `state_dict`. Raises if the data or its order has changed."""
        self._generator.load_state_dict(state)

    def close(self) -> None:
        """Lets other jobs evict the copies that were staged on this node, as the end of the process also does."""
        self._exit_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _resolve_rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is not None and world_size is not None:
        return rank, world_size
    if rank is None and world_size is None:
        if dist.is_initialized():
            return dist.get_rank(), dist.get_world_size()
        if os.environ.get("WORLD_SIZE") in (None, "", "1"):
            return 0, 1
    raise ShardlineError("Give both rank and world_size, or start torch.distributed, so that ranks share no data.")


def _parse_settings(shards: ShardPaths, split: str, options: Mapping[str, Any]) -> Any:
    if unused := {"divide", "leaks", "duplicates", "sensitive"} & options.keys():
        raise ShardlineError(f"`{min(unused)}` works only in a config's dataset. Take it out of `options`.")
    sources = list(map(str, [shards] if isinstance(shards, str | Path) else shards))
    return FORMATS.parse({**options, "format": "webdataset", "splits": {split: sources}}).for_split(split)


def _build_corpus(readers: Sequence[CacheReader], mixture: MixtureSpec, bucket_by: str | None) -> CorpusIndex:
    """Returns the corpus to plan. Without buckets every sample has length 1, so that ranks get equally many."""
    sizes = {reader.cache.dataset: reader.cache.num_samples for reader in readers}
    lengths = ones = np.ones(sum(sizes.values()), dtype=np.int64)
    if bucket_by:
        column = 1 if bucket_by == "media" else 0
        lengths = np.concatenate([reader.read_values(SIZES_FIELD)[column::2] for reader in readers]).clip(min=1)
    chunks = [[chunk.samples for chunk in reader.cache.chunks] for reader in readers]
    quotas, subsets = compute_nonzero_quotas(mixture, sizes), compute_subset_sizes(mixture, sizes)
    return CorpusIndex(chunks, lengths, ones, list(quotas.values()), list(subsets.values()))


def _load_or_describe_blocks(readers: Sequence[CacheReader], plan: Plan, index_dir: Path) -> list[Block]:
    """Returns the plan's blocks. They are cached in `index_dir`, since computing their digests reads all the data."""
    key = digest_value(
        [[index.folder.name for index in readers], plan.block_bounds.tolist(), plan.block_lanes.tolist()]
    )
    if not (path := index_dir / f"{key[:24]}.blocks.json").exists():
        build_staging_manifest(readers, plan.block_bounds, plan.block_lanes).write(path)
    return StagingManifest.read(path).blocks


def _decode_sample(sample: Sample) -> WebSample:
    record = decode_record(sample)
    content, payloads = record.content, [payload.tobytes() for payload in sample.media]
    conversation = content.conversation if isinstance(content, MediaChat) else content
    messages = conversation.messages if isinstance(conversation, Conversation) else []
    media: dict[str, Any] = {}
    if isinstance(content, SeriesChat):
        media["series"] = decode_series(payloads[0])
    elif isinstance(content, GraphChat):
        media["graph"] = decode_graph(payloads[0])
    else:
        media["images"] = list(map(decode_image, payloads))
    if isinstance(content, RobotStep):
        media |= {"pose": np.array(content.pose, np.float32), "action": np.array(content.action, np.float32)}
    return WebSample(
        dataset=sample.cache.dataset,
        key=str(record.item).removeprefix("key "),
        shard=sample.cache.sources[record.file_index].name,
        text=messages[-1].text if messages else getattr(content, "text", content.input_key),
        content=content,
        messages=messages,
        **media,
    )
