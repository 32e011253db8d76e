import contextlib
from itertools import islice

import pytest
import torch

from workflow_lib.api import PreparedRun, ShardlineError
from workflow_lib.staging.blocks import BlockReader


def open_run(project, **batching):
    with contextlib.chdir(project.configure(batching=batching).root):
        return PreparedRun("tagger")


def keys_by_step(generators, steps=None):
    return [sorted(key for part in step for key in part.keys) for step in islice(zip(*generators, strict=True), steps)]


def test_a_state_moves_between_world_sizes_and_worker_counts(project):
    whole = keys_by_step([open_run(project.prepare()).batches()])
    state, resumed = None, []
    for ranks, workers, steps in [(4, 1, 7), (2, 3, 3), (3, 0, None)]:  # the second ends with an epoch
        run = open_run(project, workers=workers, micro_batch_size=ranks)
        generators = [run.batches(rank, ranks) for rank in range(ranks)]
        if state:
            for generator in generators:
                generator.load_state_dict(state)
        resumed += keys_by_step(generators, steps)
        state = generators[-1].state_dict()
    assert resumed == whole
    assert len(whole) == len(generators[0]) == state["step"] == 20


def test_after_a_resume_only_the_samples_of_later_steps_are_read(project, monkeypatch):
    batches = open_run(project.prepare()).batches()
    read, stock = [], BlockReader.__call__
    monkeypatch.setattr(BlockReader, "__call__", lambda self, sample: read.append(sample) or stock(self, sample))
    batches.load_state_dict(batches.state_dict() | {"step": 18})
    assert [step.number for step in batches] == [19, 20]
    assert sorted(read) == sorted(project.store.plan.order[-9:])


def test_the_state_of_another_run_is_refused(project):
    state = open_run(project.prepare()).batches().state_dict()
    other = open_run(project.configure(training={"seed": 1}).prepare()).batches()
    with pytest.raises(ShardlineError, match="belongs to the run"):
        other.load_state_dict(state)


def test_a_rank_with_nothing_to_do_still_gets_a_batch_that_adds_nothing(project):
    run = open_run(project.prepare())
    step, model = run.batches(rank=1, world_size=2).load(10).to("cpu"), run.model()
    loss = model(step[0]).loss
    loss.backward()
    assert (step.keys, len(step), loss.item()) == ([], 1, 0)
    assert all(torch.count_nonzero(weight.grad) == 0 for weight in model.parameters())
