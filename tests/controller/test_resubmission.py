"""Why a job ended, and what its next submission asks for. tests/cluster has the same on a real SLURM."""

import pytest

from tests.support.project import one_step
from workflow_lib.controller.group_requests import GroupRequest
from workflow_lib.controller.resubmission import JobRetries, ResubmissionPolicy, classify_ending
from workflow_lib.controller.summary import print_failures
from workflow_lib.core import slurm
from workflow_lib.core.console import JOB_START
from workflow_lib.training.steplog import read_step_log

FIRST = GroupRequest("news:prepare", {"mem_mb": 4000, "runtime": 120}, [])
SINFO = """short 5:00:00 8 20000 (null)
long* 2-00:00:00 64 500000 gpu:a100:4(S:0-1),gpu:a100_1g.10gb:7
long* 2-00:00:00 16 90000 gpu:2
endless infinite 4 1 (null)"""


@pytest.mark.parametrize(
    ("state", "log", "ending"),
    [
        ("OUT_OF_MEMORY", "", "out of memory"),
        ("FAILED", "Error in rule plan\nerror: Detected 1 oom_kill event in StepId=7.batch.", "out of memory"),
        (None, "error: Detected 1 oom-kill event(s) in StepId=7.batch.", "out of memory"),
        ("FAILED", "torch.OutOfMemoryError: CUDA out of memory.\nError in rule predict", "failed"),
        (None, "*** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", "out of time"),
        ("FAILED", "*** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***", "pre-empted"),
        ("PREEMPTED", "", "pre-empted"),
        ("NODE_FAIL", "", "node failure"),
        ("CANCELLED", "", "cancelled"),
        (None, "Error in rule convert:", "failed"),
        (None, "", "vanished"),
    ],
)
def test_an_ending_is_told_from_the_state_or_the_log(state, log, ending):
    assert classify_ending(state, log) == ending


def resubmissions(ending):
    retries, limits, requests = JobRetries(), slurm.read_partition_limits("short"), [FIRST]
    while retries.should_resubmit(requests[-1], ending, limits):
        requests.append(retries.enlarge(FIRST, limits))
    return [(request.resources["mem_mb"] / 1000, request.resources["runtime"]) for request in requests[1:]]


def test_a_job_gets_more_of_what_it_ran_out_of_up_to_the_partitions_limit(monkeypatch):
    monkeypatch.setattr(slurm, "run_command", lambda *_: SINFO)
    assert resubmissions("out of memory") == [(8, 120), (16, 120), (20, 120)]
    assert resubmissions("out of time") == [(4, 240), (4, 300)]
    assert (resubmissions("vanished"), resubmissions("failed")) == ([(4, 120)], [])


def test_a_partitions_limits_are_read_from_sinfo(monkeypatch):
    monkeypatch.setattr(slurm, "run_command", lambda *_: SINFO)
    default, both, endless = map(slurm.read_partition_limits, (None, "short,long", "endless"))
    assert (default.minutes, both.minutes, endless.minutes, endless.cap_memory(9000)) == (2880, 2880, None, 9000)
    assert [default.count_fitting(4, 8000, 1, kind) for kind in (None, "a100")] == [2, 4]
    assert default.count_fitting(4, 100_000, 1, "a100_1g.10gb") == 5


def test_preemptions_before_the_first_save_do_not_end_a_training(project):
    policy = ResubmissionPolicy(project.prepare().layout)
    assert all(policy.should_resubmit("tagger", "pre-empted") for _ in range(5))
    assert [policy.should_resubmit("tagger", "out of time") for _ in range(2)] == [True, False]


def test_only_the_last_jobs_error_is_taken_from_a_lasting_log(tmp_path, capsys):
    lines = [JOB_START, "Error: old", JOB_START, "Error: new"]
    (log := tmp_path / "train.log").write_text("".join(f"2026-01-01 00:00:00 {line}\n" for line in lines))
    print_failures([log])
    assert capsys.readouterr().err.split("\n")[1:3] == ["Error: new", f"(from {log})"]


def test_status_shows_the_loss_speed_and_time_left_of_an_unfinished_training(project, shardline, monkeypatch):
    monkeypatch.chdir(one_step(project.prepare()).root)
    (step,), (status,) = read_step_log(project.store.step_log_path), shardline("status", "--json").json
    assert (status["loss"], status["seconds_left"]) == (step["loss"], 19 * step["seconds"])
    assert status["tokens_per_second"] == pytest.approx(step["tokens_per_second"], rel=1e-3)
    assert f"loss {step['loss']:.4f}  " in shardline("status").out
    assert shardline("status", "--watch").status == 2
