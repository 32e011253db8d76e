"""`BatchGenerator`, its state, and the workers that load steps ahead."""

import contextlib
import multiprocessing
import os
import signal
import time
from itertools import islice

import pytest
import torch

from tests.support.language import use_rows, use_task
from workflow_lib.api import PreparedRun, ShardlineError
from workflow_lib.batching import prefetch
from workflow_lib.shards.sample_batch import gather_field, gather_label_names
from workflow_lib.staging.blocks import BlockReader, StagingManifest, read_verified_block
from workflow_lib.training.trainer import Trainer


def prefetched(load_item, indices, num_workers):
    with contextlib.closing(prefetch.Prefetcher(load_item, num_workers)) as prefetcher:
        yield from prefetcher.map(indices)


def open_run(project, **batching):
    with contextlib.chdir(project.configure(batching=batching).root):
        return PreparedRun("tagger")


def keys_by_step(generators, steps=None):
    return [sorted(key for part in step for key in part.keys) for step in islice(zip(*generators, strict=True), steps)]


def test_a_state_moves_between_world_sizes_and_worker_counts(project):
    uninterrupted = keys_by_step([open_run(project.prepare()).batches()])
    state, resumed = None, []
    for ranks, workers, steps in [(4, 1, 7), (2, 3, 3), (3, 0, None)]:  # the second ends with an epoch
        run = open_run(project, workers=workers, micro_batch_size=ranks)
        generators = [run.batches(rank, ranks) for rank in range(ranks)]
        if state:
            for generator in generators:
                generator.load_state_dict(state)
        resumed += keys_by_step(generators, steps)
        state = generators[-1].state_dict()
    assert resumed == uninterrupted
    assert len(uninterrupted) == len(generators[0]) == state["step"] == 20


def test_after_a_resume_only_the_samples_of_later_steps_are_read(project, monkeypatch):
    batches = open_run(project.prepare()).batches()
    read, select = [], BlockReader.select
    monkeypatch.setattr(BlockReader, "select", lambda self, ids, *args: read.extend(ids) or select(self, ids, *args))
    batches.load_state_dict(batches.state_dict() | {"step": 18})
    assert [step.number for step in batches] == [19, 20]
    assert sorted(read) == sorted(project.store.plan.order[-9:])


@pytest.mark.parametrize("staged", [False, True])
def test_fields_gathered_from_a_lazy_batch_equal_those_of_its_samples(project, language_models, tmp_path, staged):
    use_task(project, "classification", language_models)
    for name, labels in {"news": "bc", "mail": "ab"}.items():  # `b` has another number in each
        rows = [{"text": "the " * (n + 1), "text_pair": name, "label": labels[n % 2]} for n in range(7)]
        use_rows(project, {"train": rows}, name, shard_samples=3)
    store = project.configure(data={"datasets": ["news", "mail"]}).prepare().store
    for block in StagingManifest.read(store.staging_path).blocks:
        (tmp_path / block.sha256).write_bytes(
            b"".join(read_verified_block(store.train_readers[block.dataset].folder, block))
        )
    reader = store.open_sample_reader(tmp_path if staged else None)
    for indices, gold in [([13, 0, 8, 1, 5], "abbcc"), ([], "")]:
        batch, samples = reader.select(indices, 5, 2), list(map(reader, indices))
        assert batch.keys() == [sample.key for sample in samples]
        assert [sample.rng_key for sample in batch] == [(5, 2, index) for index in indices]
        assert gather_label_names(batch, "label") == gather_label_names(samples, "label") == list(gold)
        for field in ("input_ids", "token_type_ids"):
            joined, one_by_one = gather_field(batch, field), gather_field(samples, field)
            assert (joined.lengths, joined.values.tolist()) == (one_by_one.lengths, one_by_one.values.tolist())


def test_an_error_in_a_worker_comes_in_its_turn_with_its_traceback():
    def load_item(number):
        if number == 50:
            raise KeyError("odd")
        return number

    yielded = []
    with pytest.raises(KeyError, match="odd") as raised:
        yielded.extend(prefetched(load_item, range(90), num_workers=2))
    assert yielded == list(range(50))
    assert "in load_item" in str(raised.value.__cause__)


def test_a_killed_worker_is_reported_without_waiting_for_workers_that_survive_term(tmp_path):
    def load_item(number):
        if number == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60)
        (tmp_path / "waited").touch()

    previous = signal.signal(signal.SIGTERM, lambda *_: None)  # as in a rank
    try:
        with pytest.raises(ShardlineError, match="has died"):
            list(prefetched(load_item, range(2), num_workers=2))
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert not (tmp_path / "waited").exists()


def test_a_worker_runs_torch_on_one_thread_since_a_forked_pool_hangs():
    torch.set_num_threads(2)
    try:
        assert list(prefetched(lambda _: torch.get_num_threads(), [0], num_workers=1)) == [1]
    finally:
        torch.set_num_threads(1)


def test_workers_compute_only_a_few_items_ahead():
    submitted = []
    items = prefetched(str, (submitted.append(number) or number for number in range(30)), num_workers=2)
    assert max(len(submitted) - done for done, _ in enumerate(items)) == 2 * prefetch.PREFETCH_FACTOR + 1


def test_a_training_forks_its_workers_before_it_builds_the_model(project, monkeypatch):
    """A worker that is forked later keeps the pages of the weights and of Adam's state once a step changes them."""
    setup, before, workers = Trainer.setup, set(multiprocessing.active_children()), set()
    monkeypatch.setattr(Trainer, "setup", lambda self: workers.update(multiprocessing.active_children()) or setup(self))
    project.configure(batching={"workers": 2}, training={"epochs": 1}).prepare().train()
    assert len(workers - before) == 2
    assert set(multiprocessing.active_children()) <= before


def test_the_state_of_another_run_is_refused(project):
    state = open_run(project.prepare()).batches().state_dict()
    other = open_run(project.configure(training={"seed": 1}).prepare()).batches()
    with pytest.raises(ShardlineError, match="belongs to the run"):
        other.load_state_dict(state)


def test_a_state_from_a_newer_version_is_refused(project):
    batches = open_run(project.prepare()).batches()
    with pytest.raises(ShardlineError, match="newer Shardline"):
        batches.load_state_dict(batches.state_dict() | {"format_version": 2})


def test_a_rank_with_nothing_to_do_still_gets_a_batch_that_adds_nothing(project):
    run = open_run(project.prepare())
    step, model = run.batches(rank=1, world_size=2).load_step(10).to("cpu"), run.model()
    loss = model(step[0]).loss
    loss.backward()
    assert (step.keys, len(step), loss.item()) == ([], 1, 0)
    assert all(torch.count_nonzero(weight.grad) == 0 for weight in model.parameters())
