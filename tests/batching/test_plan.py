"""The plan, its division among ranks, and the statistics that `analyze` computes from it."""

import errno
from collections import Counter
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from workflow_lib.batching.continuation import compute_progress, continue_plan
from workflow_lib.batching.lengths import SplitLengthStats, compute_exposure, estimate_strategies, limit_corpus
from workflow_lib.batching.placement import Topology, assign_microbatches, estimate_cost
from workflow_lib.batching.plan import CorpusIndex, Plan, make_plan
from workflow_lib.batching.settings import BatchingSettings, GlobalBatchSpec, PlanLength
from workflow_lib.core import arrays
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.mapped_arrays import concat_to_disk


def corpus_of(chunks, quotas=None):
    lengths = np.random.default_rng(0).lognormal(3, 0.7, sum(map(sum, chunks))).astype(np.int32) + 1
    return CorpusIndex(chunks, lengths, lengths, quotas)


CHUNKS = st.lists(st.lists(st.integers(1, 60), min_size=1, max_size=3), min_size=1, max_size=3)
SETTINGS = st.builds(
    BatchingSettings,
    strategy=st.sampled_from(["packed", "padded", "bucketed"]),
    global_batch_size=st.integers(4, 400),
    micro_batch_size=st.none() | st.integers(1, 9),
    micro_batch_tokens=st.integers(16, 2000),
    lanes=st.integers(1, 8),
)


BATCH_SPECS = st.builds(
    GlobalBatchSpec,
    size=st.integers(1, 9),
    tokens=st.none() | st.integers(10, 900),
    lanes=st.integers(1, 8),
    bucketed=st.booleans(),
)


@given(chunks=CHUNKS, spec=BATCH_SPECS, quota=st.integers(1, 200), slice_size=st.integers(1, 40))
def test_a_plan_that_is_made_in_slices_is_the_same(chunks, spec, quota, slice_size):
    corpus = corpus_of(chunks, [quota] * len(chunks))
    whole = make_plan(corpus, spec, 0, PlanLength(epochs=2))
    totals = [whole.lengths[whole.step_samples(step + 1)].sum() for step in range(whole.num_steps)]
    digest = whole.digest
    with mock.patch.object(arrays, "SLICE_SIZE", slice_size):
        sliced = make_plan(corpus, spec, 0, PlanLength(epochs=2))
        assert (sliced.digest, sliced.sum_per_step(sliced.lengths).tolist()) == (digest, totals)


@given(chunks=CHUNKS, spec=BATCH_SPECS, quota=st.integers(1, 200), slice_size=st.integers(1, 9))
def test_a_continued_plan_that_is_made_in_slices_is_the_same(chunks, spec, quota, slice_size):
    corpus = replace(corpus_of(chunks, [quota] * len(chunks)), subset_sizes=[1 + sum(each) // 2 for each in chunks])

    def continue_halfway():
        parent = make_plan(corpus, spec, 0, PlanLength(epochs=2))
        past = compute_progress(parent, 1 + parent.num_steps // 3, 0, 0)
        plan = continue_plan(corpus, spec, 1, past, PlanLength(epochs=3))
        return plan.digest, plan.earlier_visits.tolist()

    whole = continue_halfway()
    with mock.patch.object(arrays, "SLICE_SIZE", slice_size):
        assert continue_halfway() == whole


def test_a_plan_of_many_samples_is_not_in_memory():
    size = 20_000_000
    lengths = concat_to_disk([np.broadcast_to(np.int32(7), size)], np.int32)
    before = psutil.Process().memory_info().rss
    plan = make_plan(CorpusIndex([[size]], lengths, lengths), GlobalBatchSpec(size=16384), 0)
    assert plan.count_consumed(plan.num_steps, [size]) == [(size, 7 * size)]
    assert psutil.Process().memory_info().rss - before < plan.order.nbytes


def test_a_full_temporary_folder_is_named_with_the_fix():
    full = OSError(errno.ENOSPC, "No space left on device")
    with (
        mock.patch("tempfile.TemporaryFile", side_effect=full),
        mock.patch.object(arrays, "SLICE_SIZE", 1),
        pytest.raises(ShardlineError, match=r"No space left on device\. Point TMPDIR"),
    ):
        make_plan(corpus_of([[50]]), GlobalBatchSpec(size=4), 0)


def test_strategies_are_compared_on_the_first_samples_of_a_large_corpus():
    corpus, settings = corpus_of([[20_000]]), BatchingSettings(global_batch_size=32)
    with mock.patch("workflow_lib.batching.lengths.MAX_COMPARED_SAMPLES", 5000):
        drawn = limit_corpus(corpus, make_plan(corpus, settings.global_batch_spec, 0))
    whole, part = (estimate_strategies(each, settings, 0)["padded"].padding for each in (corpus, drawn))
    assert len(drawn.lengths) == 5000
    assert part == pytest.approx(whole, abs=0.02)


@given(chunks=CHUNKS, spec=BATCH_SPECS, budget=st.integers(1, 5000))
def test_a_token_budget_ends_the_plan_with_the_step_that_reaches_it(chunks, spec, budget):
    plan = make_plan(corpus := corpus_of(chunks), spec, 0, PlanLength(max_tokens=budget))
    tokens = plan.sum_per_step(plan.lengths)
    assert tokens[:-1].sum() < budget <= tokens.sum()
    assert plan.digest == make_plan(corpus, spec, 0, PlanLength(max_steps=plan.num_steps)).digest


@given(chunks=CHUNKS, settings=SETTINGS, ranks=st.integers(1, 1024), seed=st.integers(0, 99))
@example(chunks=[[1, 2, 20]], settings=BatchingSettings(global_batch_size=4), ranks=1, seed=0)
@example(chunks=[[5000]], settings=BatchingSettings(global_batch_size=2048), ranks=1024, seed=0)
def test_every_sample_is_trained_once_an_epoch_at_any_world_size(chunks, settings, ranks, seed):
    corpus = corpus_of(chunks)
    plan = make_plan(corpus, settings.global_batch_spec, seed, length=PlanLength(epochs=2))
    for first, last in zip([0, *plan.epoch_ends], plan.epoch_ends, strict=False):
        seen = []
        for step in range(first + 1, last + 1):
            by_rank = assign_microbatches(plan, step, Topology(ranks), settings)
            assert len(by_rank) == ranks
            assert len({len(batches) for batches in by_rank}) == 1, "ranks must make the same collective calls"
            for batch in filter(None, chain.from_iterable(by_rank)):
                lengths = corpus.lengths[batch]
                tokens = lengths.sum() if settings.packed else lengths.max() * len(batch)
                assert len(batch) == 1 or tokens <= settings.micro_batch_tokens
                assert len(batch) <= (settings.micro_batch_size or len(batch))
                seen += batch
        assert sorted(seen) == list(range(len(corpus.lengths)))
    assert len(plan.epoch_ends) == 2


@given(chunks=CHUNKS, settings=SETTINGS, data=st.data())
def test_under_local_partitioning_a_node_gets_only_its_lanes_and_the_steps_stay(chunks, settings, data):
    plan = make_plan(corpus_of(chunks), settings.global_batch_spec, 0)
    nodes, per_node = data.draw(st.integers(1, settings.lanes)), data.draw(st.integers(1, 4))
    for step in range(1, plan.num_steps + 1):
        by_rank = assign_microbatches(plan, step, Topology(nodes * per_node, nodes), settings)
        rank_samples = [list(chain(*batches)) for batches in by_rank]
        assert sorted(chain(*rank_samples)) == sorted(plan.step_samples(step))
        for rank, samples in enumerate(rank_samples):
            assert (plan.sample_lanes(np.array(samples, dtype=int)) % nodes == rank // per_node).all()


@pytest.mark.parametrize("bucketed", [False, True])
def test_lanes_are_even_and_every_step_draws_from_them_evenly(bucketed):
    plan = make_plan(corpus_of([[3000, 500], [700]]), GlobalBatchSpec(size=32, lanes=4, bucketed=bucketed), 0)
    assert np.ptp(np.bincount(plan.sample_lanes(plan.order))) < 0.07 * 4200 / 4
    assert (
        max(np.ptp(np.bincount(plan.sample_lanes(plan.step_samples(step)))) for step in range(1, plan.num_steps)) <= 2
    )


def test_weights_are_met_by_whole_passes_and_a_draw_evenly_through_the_epoch():
    plan = make_plan(
        corpus_of([[300], [100]], quotas=[150, 250]), GlobalBatchSpec(size=8), 0, length=PlanLength(epochs=2)
    )
    for epoch in plan.order.reshape(2, 400):
        visits = np.bincount(epoch, minlength=400)
        assert (Counter(visits[:300].tolist()), Counter(visits[300:].tolist())) == ({0: 150, 1: 150}, {2: 50, 3: 50})
    assert {int((plan.step_samples(step) < 300).sum()) for step in range(1, 101)} == {3}
    exposure = compute_exposure(plan, {"large": 300, "small": 100})
    assert [(seen.share, seen.passes, seen.unseen) for seen in exposure.values()] == [(3 / 8, 1, 0), (5 / 8, 5, 0)]


def test_the_order_follows_the_seed_and_the_epoch_and_never_changes():
    corpus = corpus_of([[50]])
    orders = [
        make_plan(corpus, GlobalBatchSpec(size=8), seed, length=PlanLength(epochs=3)).order.reshape(3, 50)
        for seed in (1, 2)
    ]
    assert len({epoch.tobytes() for order in orders for epoch in order}) == 6
    assert orders[0][0, :6].tolist() == [47, 2, 34, 15, 8, 6]


def test_max_steps_is_a_prefix_of_the_longer_plan():
    corpus, spec = corpus_of([[50]]), GlobalBatchSpec(size=8)
    short, long = (
        make_plan(corpus, spec, 0, length=PlanLength(max_steps=9)),
        make_plan(corpus, spec, 0, length=PlanLength(epochs=2)),
    )
    assert (short.num_steps, short.epoch_ends.tolist(), short.order.tolist()) == (9, [7], long.order[:66].tolist())


def test_a_saved_plan_is_opened_without_reading_it(tmp_path):
    plan = make_plan(corpus_of([[50]]), GlobalBatchSpec(size=8), 0)
    plan.save(tmp_path / "plan")
    opened = Plan.load(tmp_path / "plan")
    assert (opened.digest, type(opened.order.base)) == (plan.digest, np.memmap)


def test_ranks_get_even_work():
    settings = BatchingSettings(global_batch_size=64 * 32)
    plan = make_plan(corpus_of([[64 * 32]]), settings.global_batch_spec, 0)
    work = [
        estimate_cost(plan.lengths[list(chain(*batches))]).sum()
        for batches in assign_microbatches(plan, 1, Topology(64), settings)
    ]
    assert max(work) / min(work) < 1.02


def test_the_estimate_is_exact_on_a_small_corpus():
    lengths = np.array([10, 10, 10, 30] * 2)
    estimates = estimate_strategies(CorpusIndex([[8]], lengths, lengths), BatchingSettings(global_batch_size=8), 0)
    assert {name: estimate.padding for name, estimate in estimates.items()} == {
        "packed": 0,
        "padded": 0.5,
        "bucketed": 0.5,
    }
    assert estimates["packed"].imbalance[2] == 1


@pytest.mark.parametrize("size", [1, 2, 10, 99, 100, 1000])
def test_length_statistics_agree_with_numpy(size):
    lengths = np.random.default_rng(size).integers(1, 300, size).tolist()
    cache = SimpleNamespace(dataset="news", split="train", counts={})
    stats = SplitLengthStats.from_reader(
        SimpleNamespace(cache=cache, iter_lengths=lambda: np.array_split(np.int32(lengths), 3))
    )
    assert [stats.median, stats.p90, stats.p99] == np.quantile(
        lengths, [0.5, 0.9, 0.99], method="inverted_cdf"
    ).tolist()
    assert (stats.min, stats.mean, stats.max) == (min(lengths), np.mean(lengths), max(lengths))
    assert list(stats.histogram.items()) == sorted(Counter(lengths).items())


def test_bucketing_removes_most_padding():
    estimates = estimate_strategies(corpus_of([[5000]]), BatchingSettings(), 0)
    assert estimates["bucketed"].padding < 0.15 < 0.6 < estimates["padded"].padding
