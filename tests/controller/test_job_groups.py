"""Which jobs share a SLURM job, and what that job asks for. tests/cluster counts the jobs on a real SLURM."""

import contextlib
import re
from typing import NamedTuple

import pytest

from workflow_lib.config.split_sizes import count_parts
from workflow_lib.controller import group_runner
from workflow_lib.controller.group_requests import build_request
from workflow_lib.controller.group_runner import Command, GroupSpec, postponed_marker
from workflow_lib.controller.job_groups import count_waits, plan_groups
from workflow_lib.controller.resources import compute_allocation, to_executor_resources
from workflow_lib.core import slurm
from workflow_lib.core.slurm import NodeSize, PartitionLimits
from workflow_lib.sources.spans import Span
from workflow_lib.stages.jobs import JOB_CLASSES, iter_dataset_jobs, iter_run_jobs

LOCAL = ("fetch", "fetch_weights", "fetch_tokenizer", "check_model", "score", "report")
GPU = {"parallel": {"device": "auto"}}
GB = 10**9


class Planned(NamedTuple):
    requests: list
    waits: int
    local: set

    @property
    def names(self):
        return [request.name for request in self.requests]


def snapshot_of(project, **sizes):
    """As if the named splits' files had these sizes, and lines of 100 kB."""

    def grow(file, size):
        spans = [Span(1 + start // 10**5, 100, start, start + 10**7, "0") for start in range(0, size, 10**7)[:1000]]
        return file.model_copy(update={"size": size, "spans": tuple(spans)})

    snapshot = project.snapshot()
    for splits in snapshot.raw.values():
        for split in splits.keys() & sizes.keys():
            splits[split] = [grow(file, sizes[split]) for file in splits[split]]
    return snapshot


def plan(project, limits=PartitionLimits(), extra_dependency=None, **sizes):  # noqa: B008
    """Groups all the jobs of a project that has not run yet. A node is the job's first output."""
    snapshot, jobs, maker = snapshot_of(project, **sizes), {}, {}
    listed = [job for name in snapshot.config.datasets for job in iter_dataset_jobs(snapshot, name)]
    with contextlib.chdir(project.root):
        layout = snapshot.layout
        for stage, wildcards in listed + [job for run in snapshot.config.runs for job in iter_run_jobs(snapshot, run)]:
            if stage not in ("trial", "profile"):
                outputs = (job := JOB_CLASSES[stage].from_snapshot(snapshot, **wildcards)).outputs(layout)
                jobs[outputs[0]] = job
                maker |= dict.fromkeys(outputs, outputs[0])
        dependencies = {
            node: [maker[path] for path in (*job.inputs(layout), *job.order_only_inputs(layout))]
            for node, job in jobs.items()
        }
        if extra_dependency:
            extra_dependency(dependencies, layout)

        def resources_of(node):
            resources = to_executor_resources(compute_allocation(snapshot, jobs[node]))
            return {name: value for name, value in resources.items() if value is not None}

        groups = plan_groups(
            snapshot, {node: job for node, job in jobs.items() if job.stage not in LOCAL}, dependencies
        )
        queued = [group.branches for group in groups if not group.is_local]
        requests = [build_request(snapshot, branches, jobs, resources_of, lambda _: limits) for branches in queued]
    local = {jobs[node].stage for group in groups if group.is_local for node in group.nodes}
    return Planned(requests, count_waits(groups, dependencies), local)


def with_child(project):
    return project.configure({"runs": {"child": project.config["runs"]["tagger"] | {"model": {"name": "tagger"}}}})


def with_sweep(project, count=6, **blocks):
    return project.configure(**GPU, sweep={"seeds": list(range(count))}, **blocks)


def test_a_run_takes_two_jobs_and_predicts_after_its_training(project):
    planned = plan(project.configure(**GPU))
    assert (planned.names, planned.waits) == (["tagger:prepare", "tagger:train"], 2)
    assert [[len(nodes) for nodes in branch] for branch in planned.requests[1].branches] == [[1, 2]]


def test_a_dry_run_ends_with_the_jobs_the_waits_and_the_gpu_hours(project):
    with_child(
        project.configure(parallel={"device": "auto", "nodes": 2, "ranks_per_node": 4}, resources={"time": "3h"})
    )
    totals = project.snakemake("-n").rpartition("In all, ")[2]
    assert re.match(r"\d+ jobs would run", totals)
    assert "  child:train      2 nodes of 4 GPUs, 16 CPUs and 32 GB, for 3.0 h\n" in totals
    assert "3 SLURM jobs, 3 waits in the queue, and up to 48.0 GPU-hours" in totals


def test_a_run_that_starts_from_another_is_planned_on_the_controller_unless_its_data_is_large(project):
    planned = plan(with_child(project))
    assert (planned.names, planned.local) == (["child+1:prepare", "tagger:train", "child:train"], {"plan", "stage"})
    assert plan(project, train=3 * GB).names[-2:] == ["child:prepare", "child:train"]


def test_local_cpu_jobs_leave_only_the_training_and_large_data_to_slurm(project):
    project.configure({"cluster": {"cpu_jobs": {"local": True}}})
    assert (plan(project).names, plan(project).waits) == (["tagger:train"], 1)
    assert len(plan(project, train=3 * GB).names) == 6 + 2


@pytest.mark.parametrize(
    ("dataset", "sizes", "jobs", "waits"),
    [
        ({"parts": 8}, {}, 10, 3),
        ({}, {"train": 4 * GB}, 10, 3),
        ({"parts": 8, "leaks": "warn"}, {}, 10, 2),
        ({"parts": 8, "duplicates": "drop"}, {}, 19, 4),
        ({}, {"train": 4 * GB, "test": GB}, 13, 3),
    ],
)
def test_the_jobs_and_waits_before_training_on_a_split_in_parts(project, dataset, sizes, jobs, waits):
    planned = plan(project.configure({"datasets": {"news": dataset}}), **sizes)
    assert (len(planned.names) - 1, planned.waits - 1) == (jobs, waits)


@pytest.mark.parametrize(
    ("dataset", "sizes", "expected"),
    [
        ({}, {}, [1, 1, 1]),
        ({}, {"train": 2 * GB + 1, "test": GB}, [5, 1, 2]),
        ({}, {"train": 2000 * GB}, [64, 1, 1]),
        ({"parts": 200}, {"test": GB}, [200, 1, 2]),
        ({"parts": 1}, {"train": 9 * GB, "test": GB}, [1, 1, 1]),
    ],
)
def test_a_split_has_parts_by_its_size(project, dataset, sizes, expected):
    snapshot = snapshot_of(project.configure({"datasets": {"news": dataset}}), **sizes)
    assert [count_parts(snapshot, "news", split) for split in ("train", "validation", "test")] == expected


def test_cpu_jobs_ask_for_more_as_their_input_grows_within_the_partitions_limits(project):
    def asked(limits=PartitionLimits(), **sizes):  # noqa: B008
        request = plan(project, limits, **sizes).requests[-2]
        return request.resources["runtime"], request.resources["mem_mb"]

    project.configure()
    small, large = asked(), asked(train=100 * GB)
    assert small == (14, 6000)
    assert large[0] > 10 * small[0]
    assert large[1] == 44_000  # two jobs, each with 2 GB and 10 bytes for each of a billion records in two epochs
    assert asked(PartitionLimits(60, [NodeSize(8, 20_000, {})]), train=100 * GB) == (60, 20_000)
    project.configure({"cluster": {"cpu_jobs": {"time": "1h", "memory_gb": 3}}})
    assert asked() == asked(train=30 * GB) == (60, 3000)


def test_short_runs_share_as_many_gpus_as_a_node_has(project):
    with_sweep(project, resources={"gpu_type": "a100"})
    _, shared = plan(project, PartitionLimits(nodes=[NodeSize(64, 500_000, {"a100": 2, "t4": 8})])).requests
    assert (shared.name, len(shared.branches), shared.parallel_branches) == ("tagger:train", 6, 2)
    assert [shared.resources[name] for name in ("gres", "cpus_per_task", "mem_mb")] == ["gpu:a100:2", 8, 16_000]
    assert plan(project).requests[1].gpus == 4


def test_long_runs_and_runs_on_several_gpus_have_a_job_each(make_project):
    assert len(plan(with_sweep(make_project("long")), train=GB // 10).names) == 1 + 6
    assert len(plan(with_sweep(make_project("wide")).configure(parallel={"ranks_per_node": 2})).names) == 1 + 6
    assert len(plan(with_sweep(make_project("apart"), top={"cluster": {"shared_gpus": 0}})).names) == 1 + 6


def test_groups_that_would_wait_for_each_other_are_not_formed(project):
    def check_before_stage(dependencies, layout):
        dependencies["own rule"] = [layout.run("tagger").plan]
        dependencies[layout.run("tagger").staging_manifest].append("own rule")

    planned = plan(project.configure(), extra_dependency=check_before_stage)
    assert {"tagger:plan", "tagger:stage", "news:convert:train.0"} < set(planned.names)


@pytest.fixture
def run_group(tmp_path, monkeypatch):
    """Runs branches of shell commands as a SLURM job with `seconds` left would."""

    def run(branches, seconds, **spec):
        scripts = [[tmp_path / f"{n}-{step}.sh" for step in range(len(branch))] for n, branch in enumerate(branches)]
        for script, command in zip(sum(scripts, []), sum(branches, []), strict=True):  # noqa: RUF017
            script.write_text(f"cd {tmp_path}; {command}")
        monkeypatch.setenv("SLURM_JOB_ID", "7")
        monkeypatch.setattr(slurm, "job_seconds_left", lambda _: seconds)
        monkeypatch.setattr(group_runner.signal, "signal", lambda *_: None)
        spec = {"parallel_branches": 1, "splits_gpus": False, "num_nodes": 1} | spec
        commands = [
            [Command(script=s, benchmarks={"job": s.with_suffix(".tsv")}, follows_training=s != each[0]) for s in each]
            for each in scripts
        ]
        succeeded = group_runner.run_group(GroupSpec(branches=commands, **spec))
        return succeeded, [[postponed_marker(script).exists() for script in branch] for branch in scripts]

    return run


def test_each_running_branch_has_a_gpu_of_its_own_and_fails_alone(run_group, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-b")
    hold = (
        "mkdir $CUDA_VISIBLE_DEVICES && sleep 0.3 && echo $CUDA_VISIBLE_DEVICES >> used && rmdir $CUDA_VISIBLE_DEVICES"
    )
    result = run_group([[hold, "true"], ["false", "true"], [hold], [hold]], 3600, parallel_branches=2, splits_gpus=True)
    assert result == (False, [[False, False], [False, True], [False], [False]])
    used = (tmp_path / "used").read_text().split()
    assert (len(used), set(used)) == (3, {"3", "GPU-b"})


def test_a_requeued_job_leaves_out_what_it_has_finished(run_group, tmp_path):
    (tmp_path / "0-0.tsv").touch()
    assert run_group([["false", "echo $1 > ran"]], 3600) == (True, [[False, False]])
    assert (tmp_path / "ran").read_text() == "job\n"


def test_what_the_time_left_does_not_allow_is_postponed(run_group, monkeypatch):
    assert run_group([["true", "false"], ["false"]], 50) == (True, [[False, True], [True]])
    monkeypatch.setattr(group_runner, "MAX_IDLE_NODE_SECONDS", 0.2)
    assert run_group([["sleep 0.4", "sleep 60"]], None, num_nodes=2) == (True, [[False, True]])
    monkeypatch.setattr(group_runner, "EXIT_SECONDS", 99.5)
    assert run_group([["true", "sleep 60"]], 100) == (True, [[False, True]])
