"""Tests checkpoints that are written while training goes on."""

import os
import signal
import threading
from types import SimpleNamespace

import pytest

from tests.support.project import assert_same_bits
from tests.support.ranks import forked, processes
from workflow_lib.core.errors import ShardlineError
from workflow_lib.training import checkpoint_writer
from workflow_lib.training.checkpoint_writer import CheckpointWriter
from workflow_lib.training.store import find_checkpoint_damage
from workflow_lib.training.trainer import Trainer

SAVES = {"checkpoint": {"every_steps": 8, "keep_last": 3}}
FAILING_ON_RANK_1 = """
import os
from workflow_lib.training.checkpoint_writer import _HashingFile

def write(file, data):
    raise OSError(28, "No space left on device")

if os.environ.get("RANK") == "1":
    _HashingFile.write = write
"""


def test_training_goes_on_during_a_save_which_holds_its_own_steps_state(make_project, monkeypatch):
    later_step, train_step, write_data, seen = threading.Event(), Trainer.train_step, CheckpointWriter.write_data, []

    def watch(trainer, step, lr):
        if step.number == 12:
            seen.append(trainer.store.checkpoint_steps())
            later_step.set()
        return train_step(trainer, step, lr)

    with monkeypatch.context() as patched:
        patched.setattr(Trainer, "train_step", watch)
        patched.setattr(CheckpointWriter, "write_data", lambda *args: later_step.wait(60) and write_data(*args))
        overlapped = make_project("overlapped", **SAVES).prepare().train()
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=0, total=1))
    blocking = make_project("blocking", **SAVES).prepare().train()
    assert seen == [[]]
    for step in (8, 16, 20):
        files = [(run.store.checkpoint_dir(step) / "__0_0.distcp").read_bytes() for run in (overlapped, blocking)]
        assert files[0] == files[1]


def test_a_save_without_room_for_a_copy_says_that_it_blocks(project, monkeypatch, caplog):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=0, total=1))
    monkeypatch.setattr(CheckpointWriter, "save_in_background", lambda *_: pytest.fail("it made a copy"))
    assert project.configure(**SAVES).prepare().train().store.checkpoint_steps() == [8, 16, 20]
    assert caplog.text.count("Training waits for this save") == 2


def test_the_tensors_are_hashed_as_they_are_written(project, monkeypatch):
    read, digest_file = [], checkpoint_writer.digest_file
    monkeypatch.setattr(checkpoint_writer, "digest_file", lambda path: read.append(path.name) or digest_file(path))
    store = project.configure(**SAVES).prepare().train().store
    assert set(read) == {".metadata"}
    assert [find_checkpoint_damage(store.checkpoint_dir(step)) for step in (8, 16, 20)] == [None] * 3


@pytest.mark.slow
def test_nothing_is_committed_if_one_ranks_write_fails(project):
    project.write("failing.py", FAILING_ON_RANK_1)
    project.configure({"plugins": ["failing"]}, **SAVES, parallel={"ranks_per_node": 2}).prepare()
    with pytest.raises(ShardlineError, match=r"Saving \S+step-8 failed.*If the disk or quota is full"):
        project.train(forked())
    assert project.store.checkpoint_steps() == []


def train_until_killed(project, fatal_write):
    """Dies in the thread that writes step 16's checkpoint."""
    write, count = checkpoint_writer._HashingFile.write, iter(range(10**9))

    def write_or_die(file, data):
        if ".step-16." in str(file.name) and next(count) == fatal_write:
            os.kill(os.getpid(), signal.SIGKILL)
        return write(file, data)

    checkpoint_writer._HashingFile.write = write_or_die
    project.train()


@pytest.mark.slow
@pytest.mark.parametrize("fatal_write", [0, 300])
def test_a_kill_during_a_background_write_loses_nothing(make_project, tmp_path, fatal_write):
    project = make_project("killed", checkpoint={"every_steps": 8, "keep_last": 1}).prepare()
    victim = processes.Process(target=train_until_killed, args=(project, fatal_write))
    victim.start()
    victim.join()
    assert (victim.exitcode, project.store.checkpoint_steps()) == (-signal.SIGKILL, [8])
    assert_same_bits(project.train(), make_project("whole").prepare().train())
    assert not list(tmp_path.rglob("*.partial"))
