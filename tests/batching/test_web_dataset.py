"""`MultiWebDataset`, which loads any WebDataset shards without a config."""

import os
import random
from collections import Counter

import numpy as np
import pytest
import torch

from tests.support import media
from workflow_lib.api import MultiWebDataset, ShardlineError


@pytest.fixture
def open_dataset(tmp_path):
    for shard in range(3):
        media.write_tar(tmp_path / f"images/{shard}.tar", media.image_members(range(16 * shard, 16 * shard + 16)))
    series = [
        (f"s{n}.{suffix}", value)
        for n in range(16)
        for suffix, value in (("ts.npy", media.npy(range(n + 1))), ("txt", "up"))
    ]
    media.write_tar(tmp_path / "series/0.tar", series)

    def make(names=("images", "series"), **options):
        defaults = {"global_batch_size": 8, "workers": 0, "index_dir": tmp_path / "index"}
        return MultiWebDataset({name: tmp_path / name for name in names}, **defaults | options)

    return make


def keys_by_step(*ranks):
    return [sorted(sample.key for batch in step for sample in batch.samples) for step in zip(*ranks, strict=True)]


def test_every_sample_comes_once_an_epoch_on_any_number_of_ranks_and_decoded(open_dataset):
    steps = keys_by_step(open_dataset(epochs=2))
    assert Counter(Counter(key for step in steps for key in step).values()) == {2: 64}
    assert keys_by_step(*(open_dataset(epochs=2, rank=rank, world_size=5) for rank in range(5))) == steps
    samples = {sample.key: sample for batch in open_dataset() for sample in batch.samples}
    image, series = samples["00000017"], samples["s3"]
    assert (image.dataset, image.text, image.images[0].size, image.shard[-5:]) == ("images", "blue", (16, 12), "1.tar")
    assert (series.series.tolist(), series.images) == ([0, 1, 2, 3], [])


def test_weights_are_met_in_every_step(open_dataset):
    batches = open_dataset(weights={"images": 1, "series": 3})
    assert {tuple(sorted(Counter(s.dataset for s in batch.samples).items())) for batch in batches} == {
        (("images", 2), ("series", 6))
    }


@pytest.mark.parametrize("limit", [{"max_samples": 12}, {"proportion": 0.25}])
def test_a_cap_or_a_proportion_is_the_same_subset_in_every_epoch(open_dataset, limit):
    steps = keys_by_step(open_dataset(["images"], weights={"images": limit}, epochs=3))
    assert list(Counter(key for step in steps for key in step).values()) == [3] * 12


def test_a_resume_is_exact_at_another_world_size_and_only_on_the_same_data(open_dataset):
    first = open_dataset(workers=1)
    next(steps := iter(first)), next(steps), next(steps)
    ranks = [open_dataset(rank=rank, world_size=2) for rank in range(2)]
    for rank in ranks:
        rank.load_state_dict(first.state_dict())
    assert keys_by_step(*ranks) == keys_by_step(open_dataset())[3:]
    with pytest.raises(ShardlineError, match="have changed"):
        open_dataset(seed=1).load_state_dict(first.state_dict())


def test_workers_decode_and_transform(open_dataset):
    pids = {pid for batch in open_dataset(workers=2, transform=lambda sample: os.getpid()) for pid in batch.samples}
    assert pids
    assert os.getpid() not in pids


def test_a_transform_draws_anew_at_each_visit_and_alike_on_any_workers_and_ranks(open_dataset):
    def draw(sample=None):
        return random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()

    def draws(ranks=1, **options):
        loaders = (open_dataset(epochs=2, transform=draw, rank=at, world_size=ranks, **options) for at in range(ranks))
        return sorted(drawn for loader in loaders for batch in loader for drawn in batch.samples)

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, alone = states(), draws()
    assert states() == before
    assert len({number for drawn in alone for number in drawn}) == 3 * 128
    assert draws(workers=2) == draws(ranks=3) == alone != draws(seed=1)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stop_iteration_in_a_transform_is_not_taken_for_the_end(open_dataset, workers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(open_dataset(workers=workers, transform=lambda sample: next(iter(()))))


def test_a_state_loaded_while_iterating_takes_effect(open_dataset):
    steps = iter(data := open_dataset(workers=1))
    next(steps)
    state = data.state_dict()
    next(steps), next(steps)
    data.load_state_dict(state)
    assert [batch.step for batch in steps] == list(range(2, 9))


def test_buckets_hold_similar_sizes(open_dataset):
    batches = open_dataset(["series"], global_batch_size=4, bucket_by="media")
    lengths = sorted(sorted(len(sample.series) for sample in batch.samples) for batch in batches)
    assert lengths == [list(range(start, start + 4)) for start in (1, 5, 9, 13)]


def test_each_node_copies_only_its_half_and_reads_it_there(open_dataset, tmp_path):
    unstaged = keys_by_step(open_dataset(["images"], lanes=2))
    local = {"partition_by": "local", "nodes": 2, "world_size": 4}
    ranks = [open_dataset(["images"], rank=n, local_shards_dir=tmp_path / f"node{n // 2}", **local) for n in range(4)]
    (tmp_path / "images").rename(tmp_path / "gone")
    assert keys_by_step(*ranks) == unstaged
    copies = [{path.name for path in (tmp_path / node).glob("*/blocks/*")} for node in ("node0", "node1")]
    assert copies[0]
    assert (len(copies[0]), copies[0] & copies[1]) == (len(copies[1]), set())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"imags": 1}}, "names 'imags'"),
        ({"weights": {"images": 1}}, "every dataset a weight"),
        ({"rank": 1}, "both rank and world_size"),
        ({"rank": 0, "world_size": 3, "nodes": 2, "partition_by": "local"}, "must divide world_size"),
        ({"names": ["absent"]}, "no file or folder"),
    ],
)
def test_mistakes_are_named(open_dataset, options, message):
    with pytest.raises(ShardlineError, match=message):
        open_dataset(**options)
