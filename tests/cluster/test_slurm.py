"""`snakemake --profile slurm` on the real cluster. It has no network, as compute nodes often have none."""

import json
import os
import re
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
import yaml

from tests.cluster.slurm import Cluster
from tests.support.language import CASES, rows_of, use_images, use_rows, use_task
from tests.support.project import NO_DROPOUT, assert_agree, merged, sample_text, wait_for
from workflow_lib.config.raw_inputs import MIN_CACHEABLE_AGE_SECONDS
from workflow_lib.controller.project import WORKFLOW_DIR
from workflow_lib.controller.recovery import job_record_path
from workflow_lib.core.digests import digest_file
from workflow_lib.training.attempts import AttemptOutcome

pytestmark = pytest.mark.slurm

SITE = {"cpu_partition": "cpu", "gpu_partition": "gpu", "gpu_jobs": {"cpus_per_rank": 1}}
PROFILE = [
    "--profile",
    "slurm",
    "--slurm-init-seconds-before-status-checks",
    "1",
    "--seconds-between-status-checks",
    "1",
]
AWKWARD_NAME = 'a project\'s "数据"'
TRAINED = "results/runs/tagger/steps.jsonl"
PREDICTED = "results/runs/tagger/predictions/news.test.jsonl"
TWO_NODES = {"parallel": {"nodes": 2}, "resources": {"gpus_per_node": 1}}


def start_cluster(tmp_path_factory, **options):
    if os.geteuid() or not shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip("needs root and SLURM: make test-slurm")
    return Cluster(tmp_path_factory.mktemp("cluster"), **options)


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with start_cluster(tmp_path_factory) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.cancel_everything()


def move_to(cluster, project, **site):
    project.prefix, project.env = [*cluster.prefix, f"--wdns={project.root}"], cluster.env
    project.write("slurm/cluster.yaml", yaml.safe_dump(merged(SITE, site)))
    return project


def submit(project, *arguments):
    return project.start("snakemake", *arguments, *PROFILE)


def status_of(project):
    return project.finish(project.start("shardline", "status"))


def jobs_of(cluster, project, rule=""):
    return [job for job in cluster.jobs(f"rule_{rule}") if job["workdir"] == str(project.root)]


def assert_every_step_once(project, steps):
    assert [step["step"] for step in project.steps()] == list(range(1, steps + 1))


def test_raw_files_become_a_report_in_two_jobs_from_a_folder_with_an_awkward_name(cluster, make_project):
    project = make_project(AWKWARD_NAME)
    project.config["datasets"]["news"]["splits"].pop("validation")
    move_to(cluster, project.configure(), account="lab", gpu_jobs={"gpus_per_node": 0, "cpus_per_rank": 2})
    (project.root / ".venv").symlink_to(sys.prefix)  # Python's own path is awkward too, as after `make install`
    project.finish(project.start(project.root / ".venv/bin/python", "-m", "snakemake", *PROFILE), seconds=1200)

    assert_every_step_once(project, 20)
    assert json.loads(project.files.metrics.read_text())["news"]["test"]["lenient"]["support"] > 0
    jobs = jobs_of(cluster, project)
    assert [job["name"] for job in jobs] == ["tagger:prepare", "tagger:train"]
    assert project.files.report.exists()
    assert {(job["state"], job["partition"], job["account"]) for job in jobs} == {("COMPLETED", "cpu", "lab")}
    assert "Nothing to be done" in project.finish(submit(project))

    project.files.predictions("news", "test").unlink()
    project.finish(submit(project, PREDICTED))
    assert [job["name"] for job in jobs_of(cluster, project)[2:]] == ["tagger:predict"]

    project.write("web.txt", "".join(f"a met x {number}\n" for number in range(20)))
    web = {"format": "text", "splits": {"all": "web.txt"}, "parts": 2, "shard_samples": 10}
    project.finish(submit(project.configure({"datasets": {"web": web}}, data={"apply_to": "web"})), seconds=1200)
    applying = sorted(job["name"] for job in jobs_of(cluster, project)[3:] if job["name"].startswith("tagger:"))
    assert applying == ["tagger:apply_part:all.0", "tagger:apply_part:all.1"]
    assert list(pd.read_parquet(project.files.applied("web")).line) == list(range(1, 21))


def test_each_of_eight_parts_is_prepared_in_one_job(cluster, make_project):
    small_shards = {"datasets": {"news": {"shard_samples": 5}}}
    project = move_to(cluster, make_project("parts", top=small_shards)).configure({"datasets": {"news": {"parts": 8}}})
    whole = make_project("whole", top=small_shards)
    for each in (project, whole):
        each.write("data/test.tsv", sample_text("test", 9) + sample_text("train", 3, start=20))
    for number in range(8):
        project.write(f"data/train/{number}.tsv", sample_text("train", 9 + (number == 7), start=9 * number))
    project.configure({"datasets": {"news": {"splits": {"train": "data/train"}}}})
    project.finish(submit(project, "results/runs/tagger/staging.json"))
    first, *parts, last = (job["name"] for job in jobs_of(cluster, project))
    assert (first, sorted(parts), last) == (
        "news:prepare",
        [f"news:prepare:train.{n}" for n in range(8)],
        "tagger:prepare",
    )
    assert (project.store.identity, len(project.store.plan.lengths)) == (whole.prepare().store.identity, 70)


def test_large_new_files_are_hashed_in_a_job_and_not_in_a_dry_run(cluster, project):
    with project.write("huge.txt", "").open("wb") as file:
        file.truncate(2_100_000_000)  # a hole, which takes no space
    move_to(cluster, project.configure({"datasets": {"huge": {"format": "text", "splits": {"train": "huge.txt"}}}}))
    time.sleep(MIN_CACHEABLE_AGE_SECONDS)
    target = project.layout.converted_part("news", "test", "0").relative_to(project.root)
    assert "does not hash 1 new or changed file (2.1 GB)" in project.finish(submit(project, target, "-n"))
    output = project.finish(submit(project, target))
    assert (output.count("Hashing"), output.count("(2.1 GB) in SLURM job")) == (1, 1)
    assert "hash" not in project.finish(submit(project, target)).lower().replace(str(project.root), "")
    jobs = [job for job in cluster.jobs("") if job["workdir"] == str(project.root) and job["name"] == "shardline:hash"]
    assert [(job["state"], job["partition"]) for job in jobs] == [("COMPLETED", "cpu")]


def test_a_sweep_shares_an_allocation_and_one_runs_failure_leaves_the_others(cluster, project):
    move_to(cluster, project).with_plugin(record=True).configure(resources={"gpus_per_node": 1})
    tagger = project.config["runs"]["tagger"]
    runs = {f"seed{seed}": merged(tagger, {"training": {"seed": seed}}) for seed in (1, 2, 3)}
    runs["seed1"]["parallel"]["device"] = "auto"  # it is given a GPU, and finds none
    project.configure({"runs": runs}).prepare_for_snakemake()
    project.configure({"runs": {"seed2": {"batching": {"lanes": 999}}}})
    output = project.finish(submit(project, PREDICTED, *(f"results/runs/{run}/steps.jsonl" for run in runs)), status=1)

    assert ("batching.lanes is 999" in output, "seed1 failed, and is not resubmitted" in output) == (True, True)
    _, training = jobs_of(cluster, project)
    assert (training["name"], training["gres"]) == ("seed1+2:train", "gres:gpu:2")
    assert [project.layout.run(run).step_log.exists() for run in runs] == [False, False, True]
    assert (project.root / PREDICTED).exists()
    assert json.loads((project.root / "rank-0.json").read_text())["env"]["CUDA_VISIBLE_DEVICES"] in ("0", "1")


@pytest.mark.full
def test_ncbi_disease_takes_two_jobs_and_another_learning_rate_reruns_nothing_before_plan(cluster, project, corpora):
    ncbi = yaml.safe_load((WORKFLOW_DIR / "config/examples/ncbi-disease.yaml").read_text())["datasets"]["ncbi"]
    move_to(cluster, project).configure({"datasets": {"news": ncbi}, "mirror": str(corpora)})
    project.configure(training={"epochs": None, "max_steps": 20}).finish(submit(project))
    assert (len(jobs_of(cluster, project)), project.files.report.exists()) == (2, True)
    output = project.configure(training={"learning_rate": 1e-3}).finish(submit(project))
    assert re.findall(r"Submitted .*: (.*)\.", output) == ["plan, stage", "train, predict (2)"]


@pytest.mark.full
def test_sft_and_then_dpo_take_three_jobs(cluster, project, language_models):
    use_task(move_to(cluster, project), "sft", language_models)
    use_rows(project, {split: rows_of(CASES["dpo"][1], split, 16) for split in ("train", "test")}, "pairs")
    dpo = {"model": {"name": "tagger"}, "task": {"kind": "dpo"}, "data": {"datasets": ["pairs"]}}
    project.configure({"runs": {"dpo": project.config["runs"]["tagger"] | dpo}}).finish(submit(project), seconds=1200)
    assert [job["name"] for job in jobs_of(cluster, project)] == ["dpo+1:prepare", "tagger:train", "dpo:train"]
    assert project.layout.run("dpo").report.exists()


@pytest.mark.full
def test_a_sweep_of_six_takes_two_jobs(cluster, project):
    move_to(cluster, project).configure(sweep={"seeds": list(range(6))}, resources={"gpus_per_node": 1})
    project.finish(submit(project), seconds=1800)
    assert [job["name"] for job in jobs_of(cluster, project)] == ["tagger:prepare", "tagger:train"]
    assert len(list(project.layout.root.glob("runs/*/report.html"))) == 6


@pytest.mark.full
def test_a_cpu_job_that_runs_out_of_time_gets_twice_as_much_and_local_stages_need_no_job(cluster, project):
    project.write("slow.sh", "[ -e slept ] || { touch slept; sleep 300; }\n")
    move_to(cluster, project.configure(), setup="slow.sh", cpu_jobs={"time": "1m"})
    assert "out of time. Resubmitting" in project.finish(submit(project, "results/datasets/news/test/manifest.json"))
    assert [job["limit"] for job in jobs_of(cluster, project)] == ["1:00", "2:00"]
    move_to(cluster, project, cpu_jobs={"local": True}).finish(submit(project, PREDICTED))
    assert [job["name"] for job in jobs_of(cluster, project)[2:]] == ["tagger:train"]


def test_two_nodes_of_two_ranks_agree_with_one_rank_and_stage_only_their_half(cluster, make_project, tmp_path):
    lanes = {**NO_DROPOUT, "batching": {"lanes": 2}}
    alone = make_project("alone", **lanes).prepare().train()
    project = make_project("spread", **lanes).with_plugin(record=True)
    setup = project.write("modules.sh", 'export FROM_SETUP="yes$NEVER_SET"\n')
    site = {"gpu_partition": ["gpu", "cpu"], "gpu_jobs": {"account": "lab_gpu", "sbatch": ["--nice=7"]}}
    python = project.write("image/python3", f'#!/bin/sh\nIN_CONTAINER=yes exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    container = "unshare --ipc sh -c 'PATH=$PWD/image:$PATH exec \"$@\"' image/python3"
    move_to(cluster, project, setup="modules.sh", container=container, **site).configure(
        parallel={"nodes": 2, "ranks_per_node": 2},
        resources={"gpus_per_node": 2, "gpu_type": "fake", "time": "30m", "memory_gb": 3},
        staging={"partition_by": "local", "dir": f"{tmp_path}/disks/$SLURMD_NODENAME"},
    )
    preview = project.finish(submit(project, "--dry-run"))
    assert re.search(r"rule train:\n(    .*\n)*    resources: .*gres=gpu:fake:2.*nodes=2", preview)
    project.prepare_for_snakemake().finish(submit(project, PREDICTED))
    assert_agree(project.steps(), alone.steps())
    (job,) = jobs_of(cluster, project)
    assert [job[key] for key in ("partition", "nodes", "gres", "limit", "memory")] == [
        "gpu",
        "2",
        "gres:gpu:fake:2",
        "30:00",
        "3000M",
    ]
    assert "Nice=7 Account=lab_gpu" in cluster.call("scontrol", "show", "job", job["id"])
    recorded = {
        "user": "root",
        "account": "lab_gpu",
        "setup_sha256": digest_file(setup),
        "image_sha256": digest_file(python),
    }
    assert project.provenance()["stretches"][0]["site"] == recorded

    total = sum(block["bytes"] for block in json.loads(project.files.staging_manifest.read_text())["blocks"])
    sizes = [
        sum(path.stat().st_size for path in (tmp_path / "disks" / node).glob("*/blocks/*")) for node in ("n1", "n2")
    ]
    assert sum(sizes) == total
    assert all(0.4 < size / total < 0.6 for size in sizes)
    for rank, node in enumerate(["n1", "n1", "n2", "n2"]):
        facts = json.loads((project.root / f"rank-{rank}.json").read_text())
        assert set(re.findall(r"/disks/(\w+)/", facts["maps"])) == {node}
        assert f"{project.store.root}/data" not in facts["maps"]
        variables = ("SLURMD_NODENAME", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "FROM_SETUP", "IN_CONTAINER")
        assert [facts["env"][name] for name in variables] == [node, "4", "0,1", "yes", "yes"]


@pytest.mark.full
def test_a_second_training_reuses_staged_data_and_a_finished_one_asks_for_no_gpu(cluster, project, tmp_path):
    staging = {"partition_by": "local", "dir": f"{tmp_path}/disks/$SLURMD_NODENAME"}
    move_to(cluster, project).configure(**TWO_NODES, batching={"lanes": 2}, staging=staging)
    project.prepare_for_snakemake().finish(submit(project, TRAINED))

    project.configure(training={"learning_rate": 1e-3}).finish(submit(project, TRAINED))
    assert project.attempts()[0].log_path.read_text().count("copied 0 B and reused") == 2

    project.configure(training={"learning_rate": 3e-3}).finish(submit(project, TRAINED))
    last = jobs_of(cluster, project, "train")[-1]
    assert [last[key] for key in ("partition", "nodes", "gres")] == ["cpu", "1", "N/A"], (
        "a finished run asks for no GPU"
    )
    assert project.outcomes() == ["finished"]


@pytest.mark.full
def test_an_image_run_on_deepspeed_stages_half_of_the_images_on_each_node(
    cluster, make_project, language_models, tmp_path
):
    def image_run(name):
        return use_images(make_project(name), {"train": 64}, shard_samples=16).configure(
            model={"name": str(language_models["llama"])},
            task={"kind": "multimodal", "image": {"model": str(language_models["vit"]), "tokens": 4}},
            batching={"lanes": 2, "workers": 1},
            training={"epochs": 3},
        )

    project = move_to(cluster, image_run(AWKWARD_NAME))
    project.configure(parallel={"engine": "deepspeed", "zero_stage": 3, "optimizer": "torch"})
    project.configure(**TWO_NODES, staging={"partition_by": "local", "dir": f"{tmp_path}/disks/$SLURMD_NODENAME"})
    project.prepare_for_snakemake().finish(submit(project, TRAINED))
    assert_agree(project.steps(), image_run("alone").prepare().train().steps())
    (segment,) = project.provenance()["stretches"]
    assert (segment["parallel"]["engine"], segment["parallel"]["nodes"]) == ("deepspeed", 2)
    images = [path.read_bytes() for path in (project.root / "data/news-train").iterdir() if path.suffix != ".txt"]
    disks = [b"".join(map(Path.read_bytes, (tmp_path / "disks" / node).glob("*/blocks/*"))) for node in ("n1", "n2")]
    assert Counter((image in disks[0], image in disks[1]) for image in images) == {(True, False): 32, (False, True): 32}


def test_a_preempted_training_finishes_from_the_one_command(cluster, project):
    move_to(cluster, project).configure(**TWO_NODES, batching={"workers": 1}).with_plugin(sleep=1)
    controller = submit(project.prepare_for_snakemake(), TRAINED)
    wait_for(lambda: project.steps_so_far() >= 4, "step 4")
    # Jobs read the frozen config, so not even this reaches the requeued one.
    project.write("config/config.yaml", "broken: [")
    cluster.call("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=sleep 2")
    wait_for(lambda: project.outcomes()[0], "the attempt to end")
    project.set_faults()
    project.finish(controller)

    first = AttemptOutcome.read(project.attempts()[0].outcome_path)
    assert (project.outcomes(), len(jobs_of(cluster, project, "train"))) == (["stopped", "finished"], 1)
    assert "TERM" in first.message
    assert [segment["first_step"] for segment in project.provenance()["stretches"]] == [1, first.last_checkpoint + 1]
    assert_every_step_once(project, 20)


def test_a_requeued_job_keeps_the_stages_that_it_had_finished(cluster, project):
    project.write("hold.sh", '[ ! -e results/datasets/news/.valid ] || [ -n "$SLURM_RESTART_COUNT" ] || sleep 300\n')
    controller = submit(move_to(cluster, project.configure(), setup="hold.sh"), "results/runs/tagger/staging.json")
    wait_for(project.layout.benchmark("validate", "news").exists, "the validation")
    cluster.call("scontrol", "requeue", (job := jobs_of(cluster, project)[0]["id"]))
    wait_for(lambda: jobs_of(cluster, project)[0]["state"] == "PENDING", "the requeue")
    cluster.call("scontrol", "update", f"JobId={job}", "StartTime=now")
    shard = project.layout.shards_dir("news", "train") / "shard-000000.tar"
    written = shard.stat().st_mtime_ns
    project.finish(controller)
    assert (len(jobs_of(cluster, project)), shard.stat().st_mtime_ns) == (1, written)


@pytest.mark.full
def test_a_refused_job_is_reported_once_and_a_large_download_is_not_prepared_locally(cluster, project):
    (project.root / "mirror").mkdir()
    (large := project.root / "mirror/large.gz").touch()
    os.truncate(large, 600_000_000)
    download = {"url": "https://example.invalid/large.gz", "sha256": digest_file(large)}
    project.configure({"datasets": {"news": {"splits": {"train": download}}}, "mirror": "mirror"})
    output = project.finish(
        submit(move_to(cluster, project, cpu_partition="nosuch", cpu_jobs={"local": True})), status=1
    )
    assert re.search(r"tagger:prepare was not submitted.*(\n.*)?[Ii]nvalid partition.*cluster.yaml", output)
    assert (output.count("was not submitted"), "Error in rule" in output, "> convert" in output) == (1, False, False)


def test_a_training_that_is_cancelled_for_a_preemption_is_resubmitted_and_keeps_its_log(cluster, project, tmp_path):
    move_to(cluster, project, gpu_partition="cancelling").configure(resources={"gpus_per_node": 1}).with_plugin(sleep=1)
    project.env = project.env | {"SLURM_TMPDIR": str(tmp_path / "scratch")}
    (tmp_path / "scratch").mkdir()
    controller = submit(project.prepare_for_snakemake(), TRAINED)
    wait_for(lambda: project.steps_so_far() >= 2, "step 2")
    with project.layout.log("train", "tagger").open() as followed:  # as by `tail -f`
        cluster.call("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
        wait_for(lambda: project.outcomes()[0], "the attempt to end")
        project.set_faults()
        output, log = project.finish(controller), followed.read()

    assert [job["state"] for job in jobs_of(cluster, project, "train")] == ["PREEMPTED", "COMPLETED"]
    assert project.outcomes() == ["stopped", "finished"]
    assert "tagger: pre-empted. Saved step" in output
    assert "Error" not in output + log
    assert re.search(r"Saved step(.*\n)+.*Trained all 20 steps", log)
    assert_every_step_once(project, 20)
    assert list((tmp_path / "scratch").glob("shardline-*/blocks/*")), "the job kept SLURM_TMPDIR"


def test_jobs_that_run_out_of_memory_or_that_slurm_forgets_still_finish(tmp_path_factory, project):
    """Without cgroups, SLURM kills a job for the memory that it samples. The controller misses both jobs' ends."""
    settings = "MinJobAge=2\nJobAcctGatherType=jobacct_gather/linux\n"
    settings += "JobAcctGatherFrequency=1\nJobAcctGatherParams=OverMemoryKill\n"
    with start_cluster(tmp_path_factory, settings=settings) as cluster:
        project.write("greedy.sh", f"{sys.executable} -c 'import time; held = b\"x\" * 700_000_000; time.sleep(4)'\n")
        move_to(cluster, project.configure(), setup="greedy.sh", cpu_jobs={"memory_gb": 0.6})
        target = project.layout.converted_part("news", "test", "0").relative_to(project.root)
        controller = submit(project, target)
        for count in (1, 2):
            wait_for(lambda count=count: controller.log.read_text().count("Submitted news:convert") == count, "a job")
            controller.send_signal(signal.SIGSTOP)
            wait_for(lambda: not cluster.jobs(), "SLURM to purge the job")
            controller.send_signal(signal.SIGCONT)
        output = project.finish(controller)
    assert re.search(r"news:convert:test.0: out of memory. Resubmitting.*\nSubmitted .* 1.2 GB", output)
    assert (project.root / target).exists()


def test_a_training_and_its_controller_both_outlast_their_time_limits(cluster, project):
    move_to(cluster, project, controller_time="2m").configure(resources={"time": "1m"}, training={"epochs": 12})
    project.with_plugin(sleep=1).prepare_for_snakemake()
    assert "Submitted the controller as job" in project.finish(
        project.start("shardline", "submit", TRAINED, *PROFILE[2:])
    )
    assert "already controls this folder" in project.finish(project.start("shardline", "submit"), status=1)
    written = project.root / "shardline-controller.log"
    wait_for(lambda: written.exists() and "takes over" in written.read_text(), "a successor", seconds=400)
    wait_for(lambda: "Resubmitting" in written.read_text(), "a resubmission", seconds=600)
    # On a slow machine, a job of one minute adds only a step. The next controller reads the longer limit.
    project.configure(resources={"time": "10m"}).set_faults()
    wait_for(lambda: not cluster.call("squeue", "-h"), "the workflow to end", seconds=900)

    log = written.read_text()
    assert_every_step_once(project, 120)
    assert "Resubmitting, to go on after step" in log
    *unfinished, last = project.outcomes()
    assert (set(unfinished), last) == ({"stopped"}, "finished")
    assert "time limit" in AttemptOutcome.read(project.attempts()[0].outcome_path).message
    assert "TIMEOUT" not in {job["state"] for job in cluster.jobs()}


def test_after_the_controller_is_killed_the_user_is_told_what_runs_and_no_twin_starts(cluster, project):
    controller = submit(move_to(cluster, project).with_plugin(sleep=3).prepare_for_snakemake(), TRAINED)
    wait_for(lambda: project.steps_so_far() >= 2, "step 2")
    os.killpg(controller.pid, signal.SIGKILL)
    controller.wait()
    (job,) = jobs_of(cluster, project, "train")
    output = project.finish(submit(project, TRAINED), status=1)
    assert f"{job['id']}  running  tagger:train" in output
    assert f"scancel {job['id']}" in output
    details = rf"by SLURM job {job['id']}.*\n  loss .* of steps left\n  job {job['id']} tagger:train  running since"
    assert re.search(rf"running .*\n  attempt 1, {details}", status_of(project))
    project.env = project.env | {"TZ": "Asia/Tokyo", "SLURM_TIME_FORMAT": "relative"}
    assert f"SLURM job {job['id']} " in project.finish(project.start_stage(), status=1)

    cluster.cancel_everything()
    held = ["--hold", "--parsable", "--comment=rule_train_wildcards_tagger", "--wrap=true"]
    waiting = project.finish(project.start("sbatch", *held)).strip()
    (project.root / job_record_path(job["id"])).rename(project.root / job_record_path(waiting))
    assert re.search(rf"queued .*\n  as SLURM job {waiting}\n(.*\n)*.*pending \(JobHeld", status_of(project))
    cluster.cancel_everything()
    project.set_faults()
    assert "Clearing its lock" in project.finish(submit(project, TRAINED))
    assert project.outcomes() == ["stopped", "finished"]
    assert_every_step_once(project, 20)


@pytest.mark.full
def test_a_job_that_was_given_gpus_and_sees_none_fails_once(cluster, project):
    move_to(cluster, project).configure(parallel={"device": "auto", "nodes": 2})
    output = project.prepare_for_snakemake().finish(submit(project, TRAINED), status=1)
    assert re.search(r"tagger failed, and is not resubmitted:\nNode n\d: This job was given GPUs, but torch", output)
    assert (project.outcomes(), len(jobs_of(cluster, project, "train"))) == (["failed"], 1)
    assert re.search(r"failed .*\n  Node n\d: This job was given GPUs", status_of(project))


@pytest.mark.full
def test_a_stall_on_another_node_is_named_and_tried_only_twice_without_progress(cluster, project):
    move_to(cluster, project).configure(**TWO_NODES, watchdog={"step_minutes": 0.1}).with_plugin(rank=1, hang_at=1)
    output = project.prepare_for_snakemake().finish(submit(project, TRAINED), status=1)
    assert "2 attempts in a row saved no new checkpoint" in output
    assert "Rank 1 on n2 is stuck at step 1, phase 'forward'" in output
    assert project.outcomes() == ["stalled", "stalled"]


def test_a_trial_runs_on_a_cluster_with_an_accounting_database(tmp_path_factory, project):
    with start_cluster(tmp_path_factory, accounting=True) as cluster:
        move_to(cluster, project, account="lab").configure(**merged(TWO_NODES, {"resources": {"qos": "long"}}))
        assert "The trial of tagger passed" in project.prepare_for_snakemake().finish(
            project.start("shardline", "trial", "tagger")
        )
        columns = "--format=account,qos,partition,nnodes,timelimit,state"
        assert cluster.call("sacct", "-nPX", columns) == "lab|long|gpu|2|00:20:00|COMPLETED"
