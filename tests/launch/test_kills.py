"""KILL at seeded random moments, then a rerun: always the uninterrupted run's weights, with dropout on."""

import importlib
import os
import random
import signal
import sys

import psutil
import pytest

from tests.support.project import Project, assert_same_bits, wait_for
from tests.support.ranks import processes
from tests.support.tables import covering

pytestmark = pytest.mark.slow

SETTINGS = {
    "top": {"datasets": {"news": {"shard_samples": 10}}},
    "checkpoint": {"every_steps": 3},
    "batching": {"lanes": 2, "micro_batch_size": 5},
}
MOMENTS = {
    # where to die, and in which of its calls
    "mid-convert": ("workflow_lib.stages.convert", "write_shard", range(2, 9)),
    "mid-copy": ("workflow_lib.staging.cache", "_write_atomically", range(2, 20)),
    "mid-step": ("workflow_lib.training.trainer:Trainer", "train_step", range(3, 20)),
    "mid-save": ("workflow_lib.training.checkpointer:Checkpointer", "save", range(3, 8)),
    "mid-write": ("workflow_lib.training.checkpoint_writer:CheckpointWriter", "write_data", range(3, 8)),
    "mid-commit": ("workflow_lib.training.checkpoint_writer:CheckpointWriter", "finish", range(3, 8)),
    "mid-prune": ("workflow_lib.training.coordinator", "remove_folder", range(2, 5)),
    "at an epoch's end": ("workflow_lib.training.coordinator:Coordinator", "on_step_end", [10, 20]),
}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_until_killed(project, moment, seed):
    """Dies after a random share of the function calls that the call before it took."""
    place, name, calls = MOMENTS[moment]
    module, _, holder = place.partition(":")
    owner = getattr(importlib.import_module(module), holder) if holder else importlib.import_module(module)
    chance = random.Random(f"{moment}{seed}")
    fatal_call, share, stock, lengths = chance.choice(calls), chance.random(), getattr(owner, name), []

    def watched(*arguments, **keywords):
        fatal, events = len(lengths) + 1 >= fatal_call, 0

        def count(*_):
            nonlocal events
            events += 1
            if fatal and events >= share * lengths[-1]:
                die()

        sys.setprofile(count)
        result = stock(*arguments, **keywords)
        sys.setprofile(None)
        if fatal:
            die()
        lengths.append(events)
        return result

    setattr(owner, name, watched)
    project.prepare().train()


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory, tiny_bert):
    whole = Project(tmp_path_factory.mktemp("whole"), tiny_bert)
    return whole.configure(**SETTINGS, staging={"partition_by": "off"}).prepare().train()


@pytest.mark.parametrize("seed", covering(range(4), 0))
@pytest.mark.parametrize("moment", MOMENTS)
def test_a_killed_stage_is_simply_run_again(make_project, uninterrupted, tmp_path, moment, seed):
    project = make_project("killed", **SETTINGS, staging={"dir": str(tmp_path / "node")})
    victim = processes.Process(target=run_until_killed, args=(project, moment, seed))
    victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    assert_same_bits(project.prepare().train(), uninterrupted)
    assert not list(tmp_path.rglob("*.partial"))


def test_killing_snakemake_and_single_processes_of_a_three_rank_run(make_project):
    blocks = SETTINGS | {"parallel": {"ranks_per_node": 3}, "batching": {"workers": 1}}
    whole, killed = (
        make_project("whole", **blocks).with_plugin(),
        make_project("killed", **blocks).with_plugin(sleep=0.2),
    )
    whole.finish(whole.prepare().start_stage())

    target = killed.prepare_for_snakemake().files.step_log.relative_to(killed.root)
    for victim, step in (("everything", 5), ("workflow_lib.stages", 13)):
        controller = killed.start("snakemake", target, "--cores", "2")
        wait_for(lambda step=step: killed.steps_so_far() >= step, f"step {step}")
        family = psutil.Process(controller.pid).children(recursive=True)
        if victim == "everything":
            os.killpg(controller.pid, signal.SIGKILL)
        else:
            next(member for member in family if victim in member.cmdline()).kill()
        output = killed.finish(controller, -signal.SIGKILL if victim == "everything" else 1)
        wait_for(lambda family=family: not any(map(is_alive, family)), "the orphans to end", seconds=10)
    assert "The last snakemake here was killed. Clearing its lock" in output
    killed.snakemake(target)
    assert killed.outcomes() == [None, None, "finished"]
    assert_same_bits(killed, whole)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
