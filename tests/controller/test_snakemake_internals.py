"""Each place where Shardline reaches past Snakemake's documented interface, on a small workflow of its own.

When a test of Snakemake's unpatched behaviour fails after an upgrade, the patch is no longer needed. The SLURM plugin's
job comments are checked on a real cluster, in tests/cluster.
"""

import json
import subprocess
import sys

import pytest

PREAMBLE = "import json\nfrom workflow_lib.controller.snakemake_internals import *\n"


@pytest.fixture
def snakemake(tmp_path):
    def run(snakefile, *arguments, status=0):
        (tmp_path / "Snakefile").write_text(PREAMBLE + snakefile)
        command = [sys.executable, "-m", "snakemake", "--cores", "2", "--scheduler", "greedy", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return run


def test_a_changed_job_behind_an_ancient_input_reruns_only_with_the_patch(snakemake):
    workflow = """
rule second:
    input: ancient("first")
    output: "second"
    params: config["version"]
    shell: "touch {output}"
rule first:
    output: "first"
    params: config["version"]
    shell: "touch {output}"
"""
    snakemake(workflow, "--config", "version=1")
    edited = ["first", "second", "--dry-run", "--config", "version=2"]
    assert "rule second:" not in snakemake(workflow, *edited)
    assert "rule second:" in snakemake("examine_jobs_behind_ancient_inputs()" + workflow, *edited)


def test_a_failed_job_is_retried_for_as_long_as_the_callback_allows(snakemake, tmp_path):
    workflow = """
answers = iter([True, True, False])
retry_while(lambda job: job.wildcards.run == "a" and next(answers))
rule train:
    output: "{run}.model"
    shell: "echo attempt >> attempts; false"
"""
    snakemake(workflow, "a.model", status=1)
    assert (tmp_path / "attempts").read_text().split() == ["attempt"] * 3


def test_a_module_gets_its_call_before_the_first_job_without_an_onstart(snakemake, tmp_path):
    module = 'call_before_first_job(lambda scheduler: Path("started").touch())\n'
    module += 'rule a:\n    output: "a"\n    shell: "cp started a"\n'
    (tmp_path / "module.smk").write_text(PREAMBLE + module)
    workflow = 'module inner:\n    snakefile: "module.smk"\nuse rule * from inner as inner_*\n'
    snakemake(workflow, "a", "--dry-run")
    assert not (tmp_path / "started").exists()
    snakemake(workflow, "a")
    assert (tmp_path / "a").exists()


def test_the_state_and_the_locks_of_a_running_workflow_are_where_they_are_expected(snakemake, tmp_path):
    workflow = """
state = WorkflowState(workflow)
rule train:
    output: "model"
    log: "train.log"
    shell: "ls {LOCKS} > locks; false"
onerror:
    seen = {key: value for key, value in vars(state).items() if key[0] != "_"} | {"rule_name": state.rule_name("train")}
    seen |= {"submits": state.submits_jobs(), "cores": state.local_cores()}
    seen |= {"outputs": state.outputs(), "logs": state.failed_logs()}
    Path("state.json").write_text(json.dumps(seen, default=str))
"""
    (tmp_path / "given.yaml").write_text("{}")
    snakemake(workflow, "--configfile", "given.yaml", "--config", "seed=1", status=1)
    assert "output.lock" in (tmp_path / "locks").read_text()
    assert json.loads((tmp_path / "state.json").read_text()) == {
        "is_main_process": True,
        "is_cluster_job": False,
        "is_dry_run": False,
        "has_default_output": True,
        "is_module": False,
        "has_prefix": False,
        "rule_name": "train",
        "uses_conda": False,
        "submits": False,
        "cores": 2,
        "configfiles": [str(tmp_path / "given.yaml")],
        "config_overrides": {"seed": 1},
        "outputs": ["model"],
        "logs": ["train.log"],
    }


def test_a_jobs_own_snakemake_gets_the_replaced_config_files_from_an_awkward_path(snakemake, tmp_path):
    """A `run` block is executed by a second Snakemake, which is started as a cluster job's is."""
    workflow = """
quote_job_commands()
state = WorkflowState(workflow)
if state.is_main_process:
    state.replace_configfiles([Path(\"\"\"it's "frozen".yaml\"\"\").absolute()])
rule train:
    output: "seen"
    run: Path(output[0]).write_text(config["from"])
"""
    (tmp_path / "live.yaml").write_text("from: live")
    (tmp_path / 'it\'s "frozen".yaml').write_text("from: frozen")
    snakemake(workflow, "--configfile", "live.yaml")
    assert (tmp_path / "seen").read_text() == "frozen"
