"""Tests resuming after stops and damage, the lease on a training, timed saves, and resubmission."""

import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.project import assert_same_bits, one_step, sample_text
from workflow_lib.controller.resubmission import ResubmissionPolicy
from workflow_lib.core.errors import ShardlineError
from workflow_lib.core.processes import ProcessIdentity
from workflow_lib.core.slurm import SlurmError
from workflow_lib.training.attempts import Attempt
from workflow_lib.training.checkpoint_timer import SHUTDOWN_SECONDS, CheckpointTimer
from workflow_lib.training.steplog import StepLog, read_step_log
from workflow_lib.training.trainer import Trainer


def test_stopping_at_every_step_of_three_epochs_ends_in_the_same_bits(make_project):
    uninterrupted, stopped = (make_project(name, training={"epochs": 3}) for name in ("uninterrupted", "stopped"))
    for project in (uninterrupted, stopped):
        project.write("data/train.tsv", sample_text("train", 20))
        project.prepare()
    for _ in range(9):
        one_step(stopped)
    assert stopped.outcomes() == ["stopped"] * 8 + ["finished"]
    assert_same_bits(stopped, uninterrupted.train())
    segments = stopped.provenance()["stretches"]
    assert [(s["first_step"], s["last_step"]) for s in segments] == [(step, step) for step in range(1, 10)]


@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata", "provenance.json"])
def test_a_damaged_newest_checkpoint_falls_back_loudly(make_project, caplog, file):
    project = one_step(one_step(make_project("damaged").prepare()))
    path = project.store.checkpoint_dir(2) / file
    path.write_bytes(path.read_bytes()[:-9] + b"x" * 9)
    assert_same_bits(project.train(), make_project("uninterrupted").prepare().train())
    assert "step-2 is damaged" in caplog.text
    assert "resuming after step 1" in caplog.text
    assert list(project.store.root.glob("step-2.damaged-*"))


def test_a_damaged_model_is_refused_and_exported_again_without_a_step(project):
    before = {name: weight.clone() for name, weight in project.prepare().train().weights().items()}
    (project.store.model_dir / "config.json").write_text("{}")
    with pytest.raises(ShardlineError, match=r"config\.json is missing or has changed"):
        project.train()
    subprocess.run(["rm", "-r", project.store.model_dir], check=True)
    assert all(weight.equal(before[name]) for name, weight in project.train().weights().items())
    assert len(project.provenance()["stretches"]) == 1


def test_damaged_training_data_stops_the_attempt_and_is_restored(project):
    tokens = project.prepare().store.train_readers[0].folder / "shard-000000.input_ids.bin"
    with tokens.open("r+b") as file:
        file.write(b"\x09")
    with pytest.raises(ShardlineError, match=r"shard-000000.\* no longer holds the data that was planned"):
        project.train()
    assert len(project.prepare().train().steps()) == 20


@pytest.mark.parametrize("damage", [b'{"step": 3', b'\0\0\0{"step": 4}\n{"step": 5}\n'], ids=["kill", "power loss"])
def test_a_step_log_is_read_and_continued_up_to_its_first_damaged_line(tmp_path, damage):
    path = tmp_path / "steps.jsonl"
    path.write_bytes(b'{"step": 1}\n{"step": 2}\n' + damage)
    assert [entry["step"] for entry in read_step_log(path)] == [1, 2]
    StepLog(path, resume_step=9).append({"step": 3})
    assert [entry["step"] for entry in read_step_log(path)] == [1, 2, 3]


def test_only_one_of_many_claimants_gets_the_lease(tmp_path):
    def claim(_):
        with contextlib.suppress(ShardlineError):
            return Attempt.acquire(tmp_path, ProcessIdentity.for_current_process(None)).number

    with ThreadPoolExecutor(16) as pool:
        assert [number for number in pool.map(claim, range(16)) if number] == [1]


def test_a_lease_is_taken_over_only_when_its_owner_is_known_to_be_gone(tmp_path):
    code = """
import pathlib, sys
from workflow_lib.core.processes import ProcessIdentity
from workflow_lib.training.attempts import Attempt
Attempt.acquire(pathlib.Path(sys.argv[1]), ProcessIdentity.for_current_process(None))
print(flush=True)
input()
"""
    command, me = [sys.executable, "-c", code, tmp_path], ProcessIdentity.for_current_process(None)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(ShardlineError, match=f"process {holder.pid} on .* is already training"):
            Attempt.acquire(tmp_path, me)
        os.kill(holder.pid, signal.SIGKILL)
    assert Attempt.acquire(tmp_path, me.model_copy(update={"host": "elsewhere", "pid": holder.pid})).number == 2
    with pytest.raises(ShardlineError, match="on elsewhere is already training"):
        Attempt.acquire(tmp_path, me)


def test_the_margin_before_a_time_limit_comes_from_a_measured_save():
    now = [0.0]
    timer = CheckpointTimer(every_minutes=10, deadline=1000, save_seconds=None, clock=lambda: now[0])
    assert timer.is_save_due()
    timer.start_save()
    assert not timer.is_save_due()
    timer.save_seconds = 100
    timer.record_step(5)
    states = []
    for now[0] in (599, 600, 679 - SHUTDOWN_SECONDS, 680 - SHUTDOWN_SECONDS):
        states.append((timer.is_save_due(), timer.is_deadline_near()))
    assert states == [(False, False), (True, False), (True, False), (True, True)]


def test_checkpoints_roll_by_the_clock(project):
    project.configure(checkpoint={"every_minutes": 1e-9}).prepare().train()
    assert project.store.checkpoint_steps() == [19, 20]


def test_resubmission_continues_with_progress_and_ends_after_two_attempts_without(project):
    policy = ResubmissionPolicy(project.prepare().layout)

    def dies():
        with pytest.raises(ShardlineError):
            project.train(lambda *_: ("died", "The node went down."))

    answers = []
    for attempt in (lambda: one_step(project), dies, lambda: one_step(project), lambda: None, dies):
        attempt()
        answers.append(policy.should_resubmit("tagger"))
    assert answers == [True, True, True, True, False]


def test_weights_that_no_attempt_can_resume_from_are_no_progress(project, monkeypatch):
    policy = ResubmissionPolicy(project.configure(checkpoint={"weights_only": True, "every_steps": 2}).prepare().layout)
    train_step = Trainer.train_step

    def until_step_3(trainer, step, lr):
        if step.number == 3:
            raise SlurmError("The node went down.")
        return train_step(trainer, step, lr)

    monkeypatch.setattr(Trainer, "train_step", until_step_3)
    answers = []
    for _ in range(2):
        with pytest.raises(ShardlineError):
            project.train()
        answers.append(policy.should_resubmit("tagger"))
    assert (answers, project.outcomes(), project.store.checkpoint_steps()) == ([True, False], ["died"] * 2, [2])


def test_resubmission_refuses_after_a_real_error_even_with_progress(project):
    policy = ResubmissionPolicy(project.prepare().layout)
    with pytest.raises(ShardlineError):
        one_step(project).train(lambda *_: ("failed", "A real error."))
    assert not policy.should_resubmit("tagger")
