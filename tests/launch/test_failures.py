"""Real processes that fail, stall, are told to end, or run out of disk."""

import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.project import assert_same_bits, one_step, wait_for
from tests.support.tables import full_only
from workflow_lib.core.errors import ShardlineError

pytestmark = pytest.mark.slow

TWO_RANKS = {"parallel": {"ranks_per_node": 2}}


def first_error(output):
    return re.search(r"^Error: .*", output, re.MULTILINE)[0]


@pytest.mark.parametrize(
    ("fault", "outcome", "message"),
    [
        ("raise_at", "failed", r"Rank 1, step 4, phase 'forward': ArithmeticError: the planted fault"),
        ("hang_at", "stalled", r"Training stalled: .* Rank 1 on \S+ is stuck at step 4, phase 'forward'\."),
        *full_only(
            ("die_at", "died", r"Rank 1 was ended by SIGKILL"),
            ("freeze_at", "stalled", r"Training stalled: .* Rank 1 on \S+ is frozen at step 4, phase 'forward'\."),
        ),
    ],
)
def test_one_ranks_fault_ends_all_and_is_the_first_thing_said(project, fault, outcome, message):
    project.configure(**TWO_RANKS, watchdog={"step_minutes": 0.1}).with_plugin(rank=1, **{fault: 4}).prepare()
    output = project.finish(project.start_stage(), status=1, seconds=120)
    assert re.match(f"Error: {message}", first_error(output)), output
    assert "Traceback" not in output.partition("Error: ")[0]
    assert project.outcomes() == [outcome]
    assert (fault == "hang_at") == ("Timeout (" in project.attempts()[0].rank_log_path(1).read_text())


def test_term_saves_at_a_step_boundary_and_a_slow_rank_is_named(project):
    project.configure(**TWO_RANKS, training={"epochs": 20}, batching={"workers": 1}).with_plugin(rank=1, sleep=0.2)
    stage = project.prepare().start_stage()
    wait_for(lambda: project.steps_so_far() >= 21, "step 21")
    second = project.finish(project.start_stage(), status=1)
    assert f"process {stage.pid} on" in first_error(second)
    stage.send_signal(signal.SIGTERM)
    output = project.finish(stage, status=1)
    assert (project.outcomes(), project.store.checkpoint_steps()) == (["stopped"], [project.steps_so_far()])
    assert "Rank 1 is a straggler" in output
    assert "Rank 0 is a straggler" not in output
    assert not project.files.model.exists()


def test_a_trial_reports_and_leaves_the_training_alone(project):
    project.configure(**TWO_RANKS).prepare_for_snakemake()
    output = project.finish(project.start("shardline", "trial", "tagger", "--local"))
    report, plan = json.loads(project.files.trial_report.read_text()), project.store.plan
    assert report["heaviest_step_tokens"] == plan.sum_per_step(plan.lengths).max()
    assert report["peak_host_bytes"] > 1e8
    assert 0 < report["projected_hours"] < 0.1
    assert re.search(r"peak memory +\d+\.\d [MG]B for a rank", output)
    assert (project.attempts(), project.store.checkpoint_steps(), project.steps_so_far()) == ([], [], 0)


@pytest.fixture
def small_disk(tmp_path):
    """A real 8 MB filesystem, mounted in a namespace of its own and reached through that process's root."""
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=8m small "$0" && echo && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, tmp_path / "disk"]
    if not shutil.which("unshare"):
        pytest.skip("needs Linux's unshare")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs mount namespaces")
        yield Path(f"/proc/{holder.pid}/root{tmp_path}/disk")


def fill(disk, leave):
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - leave))


@pytest.mark.parametrize("leave", [0, 16_384, 200_704])
def test_a_full_disk_loses_no_checkpoint(make_project, small_disk, leave):
    project = make_project("full", checkpoint={"every_steps": 2, "keep_last": 1})
    (small_disk / "store").mkdir()
    project.layout.root.mkdir()
    (project.layout.root / "store").symlink_to(small_disk / "store")
    one_step(project.prepare())
    fill(small_disk, leave)
    with pytest.raises((ShardlineError, OSError), match=r"No space left|disk or quota is full"):
        project.train()
    assert project.store.checkpoint_steps() == [1]
    (small_disk / "filler").unlink()
    assert_same_bits(project.train(), make_project("whole").prepare().train())
    assert [segment["first_step"] for segment in project.provenance()["stretches"]] == [1, 2]


def test_a_full_node_disk_falls_back_to_reading_in_place(project, small_disk, caplog):
    fill(small_disk, leave=8192)
    assert len(project.configure(staging={"dir": str(small_disk)}).prepare().train().steps()) == 20
    assert re.search(r"reads the data in place: .* has room for 8\.0 kB, and 1\d\.\d kB is needed", caplog.text)
