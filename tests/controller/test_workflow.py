"""Through the real `snakemake`."""

import hashlib
import json
import os
import re
import shutil

import pytest

from tests.support.project import one_step, sample_text
from workflow_lib.controller.project import WORKFLOW_DIR
from workflow_lib.stages.jobs import JOB_CLASSES

AFTER_TRAINING = {
    "predict news tagger test",
    "predict news tagger validation",
    "score tagger",
    "report tagger",
    "compare",
}
FROM_PLAN = {"plan tagger", "stage tagger", "check_model tagger", "train tagger"} | AFTER_TRAINING
COMPARE_INPUTS = """
import json
from snakemake.io import is_flagged
from workflow_lib.stages.jobs import iter_dataset_jobs, iter_run_jobs

snapshot = pipeline._snapshot
jobs = [job for name in snapshot.config.datasets for job in iter_dataset_jobs(snapshot, name)]
jobs += [job for name in snapshot.config.runs for job in iter_run_jobs(snapshot, name)] + [("compare", {})]
jobs += [("score_baseline", {"baseline": name}) for name in snapshot.config.baselines]
for stage, wildcards in jobs:
    if stage != "fetch":
        files = [f for f in workflow.get_rule(stage).expand_input(wildcards)[0] if not f.endswith("rerun")]
        job = pipeline.job(stage, wildcards)
        in_rule = [sorted(str(f) for f in files if is_flagged(f, "ancient") == ancient) for ancient in (False, True)]
        in_job = [sorted(map(str, paths)) for paths in (job.inputs(layout), job.order_only_inputs(layout))]
        print(json.dumps([stage, in_rule, in_job]))
"""


def test_one_command_runs_everything_and_a_second_nothing(make_project):
    project = make_project('a project\'s "数据"')
    (project.root / "data/validation.tsv").rename(project.root / (awkward := 'data/it\'s "验证" {x} <b> $HOME.tsv'))
    project.configure({"datasets": {"news": {"splits": {"validation": awkward}}}, "results": 'our "结果" aren\'t here'})
    assert re.match(r"tagger +new", project.finish(project.start("shardline", "status")))
    project.write("data/train.tsv", sample_text("train", 73) + "<script>alert(1)</script>\tB-<i>\n")
    project.write("data/test.tsv", sample_text("test", 14) + "x\tB-<i>\n\n" * 2)
    output = project.snakemake()
    f1 = json.loads(project.files.metrics.read_text())["news"]["test"]["lenient"]["f1"]
    for line in (f"F1 {100 * f1:.2f}", "here/runs/tagger/model", "here/runs/tagger/report.html", "duplicate"):
        assert line in output.rpartition("> compare")[2]
    assert re.search(r"> convert \(3 jobs\)\n(.*\n)*> train\n(.*\n)*step 20/20", output)
    assert len(output.splitlines()) < 100
    assert "localrule train:" in next((project.root / ".snakemake/log").iterdir()).read_text()
    assert "step 20/20" in (project.layout.log("train", "tagger")).read_text()
    lengths = json.loads(project.files.lengths.read_text())
    assert 2 * lengths["splits"][0]["tokens"] == sum(step["tokens"] for step in project.steps())
    page = project.files.report.read_text()
    assert (page.count("<svg"), "&lt;i&gt;" in page, "<i>" in page) == (2, True, False)
    assert "tagger is " in (planned := project.layout.log("plan", "tagger").read_text())
    assert "20 steps (10 an epoch)" in planned
    assert "Nothing to be done" in project.snakemake()
    project.root = project.root.rename(project.root.with_name("moved"))
    assert "Nothing to be done" in project.snakemake()


def test_bad_data_stops_before_training_and_the_report_survives(project):
    project.write("data/train.tsv", "a\tO\nb\n\nc\tX-PER\n\nd\tO\n")
    project.write("data/test.tsv", "")
    closing = project.snakemake(status=1).rpartition("Error in rule validate")[2]
    places = ["data/train.tsv:2", "data/train.tsv:4", "data/test.tsv"]
    assert [
        error["place"] for error in json.loads(project.layout.validation_report("news").read_text())["errors"]
    ] == places
    assert all(f"{place}: " in closing for place in places)
    assert "Traceback" not in closing
    assert not (project.layout.root / "store").exists()
    assert "the last validation of news found errors" in project.finish(project.start("shardline", "status", "--json"))


def test_another_workflow_uses_ours_as_a_module(project):
    project.write(
        "Snakefile",
        re.search(r"```python\n(.*?)```", (WORKFLOW_DIR / "docs/reference/interface.md").read_text(), re.S)[1],
    )
    project.write("lab.yaml", json.dumps({"colour": "blue", "shardline": project.config}))
    project.write("config/config.yaml", "not: ours")
    assert "shardline_train tagger" in project.would_run()
    project.snakemake((manifest := project.layout.manifest("news", "train")).relative_to(project.root))
    assert json.loads(manifest.read_text())["samples"] == 73


def test_a_mistyped_key_stops_at_once_with_no_traceback(project):
    output = project.configure(training={"epoch": 2}).snakemake(status=1)
    assert "runs.tagger.training.epoch: unknown key. Did you mean 'epochs'?" in output
    assert "Traceback" not in output


def test_reading_the_snakefile_imports_neither_torch_nor_transformers(project):
    project.env["PYTHONPROFILEIMPORTTIME"] = "1"
    imported = {line.rpartition("|")[2].strip() for line in project.snakemake("-n").splitlines()}
    assert "workflow_lib.controller.pipeline" in imported
    assert not imported & {"torch", "transformers", "matplotlib"}


def test_the_rules_name_the_inputs_that_the_stamps_record(project, tiny_bert):
    """The rule files and the `Job` classes each list a job's inputs, and must agree."""
    tagger = project.config["runs"]["tagger"]
    runs = {
        "tagger": {"validation": {"every_steps": 5}, "data": {"evaluate_on": ["web"]}},
        "constrained": tagger | {"task": {"kind": "ner", "constrained": True}, "validation": {"every_steps": 5}},
        "child": tagger | {"model": {"name": "tagger"}, "data": {"datasets": ["news"], "folds": 2}},
    }
    url = {"url": "https://example.invalid/a", "sha256": hashlib.sha256(b"never fetched").hexdigest()}
    web = {"test": url, "other": {"hub": "a/b", "split": "test"}}
    datasets = {"news": {"parts": 2}, "web": {"format": "parquet", "splits": web}}
    datasets["unique"] = project.config["datasets"]["news"] | {"parts": 2, "duplicates": "drop"}
    top = {"datasets": datasets, "runs": runs, "baselines": {"theirs": {"news": {"test": "data/test.tsv"}}}}
    project.configure(top, data={"evaluate_on": ["web", "unique"], "apply_to": ["web", "unique"]})
    with (project.root / "Snakefile").open("a") as snakefile:
        snakefile.write(COMPARE_INPUTS)
    output = project.snakemake("--dry-run", "--quiet", "all")
    compared = [json.loads(line) for line in output.splitlines() if line.startswith('["')]
    assert {stage for stage, *_ in compared} == set(JOB_CLASSES) - {"fetch"}
    assert [row for row in compared if row[1] != row[2]] == []


@pytest.mark.slow
def test_only_what_changed_reruns(project, tmp_path, tiny_bert):
    # A copy of the code, so that the test can edit it.
    code = tmp_path / "code"
    for name in ("workflow_lib", "rules"):
        shutil.copytree(WORKFLOW_DIR / name, code / name)
    shutil.copy(WORKFLOW_DIR / "Snakefile", code)
    project.env["PYTHONPATH"] = str(code)
    large = project.write("data/large.tsv", sample_text("train", 9, start=80) + "\n" * 1_200_000)
    unrelated = project.config["runs"]["tagger"] | {"data": {"datasets": ["large"]}}
    datasets = {"large": {"format": "conll", "splits": {"train": "data/large.tsv"}}}
    project.configure({"datasets": datasets, "runs": {"unrelated": unrelated}, "store": "kept"}).snakemake()
    first = project.store

    def status_of_tagger():
        tagger, other = json.loads(project.finish(project.start("shardline", "status", "--json")))
        assert other["reruns"] in ([], ["score", "report"])
        return tagger

    def after_editing(path, old, new, reason=None):
        text, status = path.read_text(), path.stat()
        assert old in text
        path.write_text(text.replace(old, new, 1))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        jobs = project.would_run()
        assert reason is None or status_of_tagger()["reason"] == reason
        path.write_text(text)
        return jobs

    def of_split(split):
        stages = {f"{rule} news {split}" for rule in ("convert", "manifest", "validate_part", "encode")}
        return stages | {"validate news", "analyze tagger"}

    (project.root / "data/train.tsv").touch()
    large.touch()
    project.configure({"cluster": {"gpu_partition": "other"}}, resources={"time": "1h"})
    assert after_editing(code / "workflow_lib/stages/convert.py", "def convert", "# A comment.\ndef convert") == set()
    assert after_editing(code / "workflow_lib/training/loop.py", "Stopped early", "Ended early") == set()
    unplaced = project.config
    project.configure(parallel={"nodes": 2, "engine": "fsdp2"}, batching={"micro_batch_size": 2})
    assert project.would_run() == {"check_model tagger"}
    project.config = unplaced
    project.configure()
    reason = "data/train.tsv changed: convert, encode, train, predict and score will rerun"
    assert after_editing(project.root / "data/train.tsv", "B-PER", "B-ORG", reason) == of_split("train") | FROM_PLAN
    leaks_may_differ = {"encode news train"} | FROM_PLAN
    assert after_editing(project.root / "data/test.tsv", "B-PER", "B-ORG") == of_split("test") | leaks_may_differ
    reason = "the code of score and report changed: score will rerun"
    assert after_editing(code / "workflow_lib/scoring/entity_errors.py", "25", "26", reason) == {
        *("score tagger", "report tagger", "score unrelated", "report unrelated", "compare")
    }
    config = project.root / "config/config.yaml"
    reason = "learning_rate changed from 3e-3 to 1e-3: train, predict and score will rerun"
    assert after_editing(config, "0.003", "0.001", reason) == FROM_PLAN
    assert after_editing(config, "device: cpu", "device: cpu\n      recompute: classifier") == {"check_model tagger"}
    assert after_editing(config, "kind: ner", "kind: ner\n      constrained: true") == {"train tagger"} | AFTER_TRAINING
    tokenizer = shutil.copytree(tiny_bert, tmp_path / "tokenizer")
    assert after_editing(config, "model:", f"model:\n      tokenizer: {tokenizer}") == FROM_PLAN | {
        *("fetch_tokenizer", "analyze tagger", "encode news train", "encode news validation", "encode news test")
    }
    second = project.config["runs"]["tagger"] | {"training": {"seed": 1}}
    assert after_editing(config, "runs:", f"runs:\n  new: {json.dumps(second)}") == {
        *(job.replace("news tagger", "new news").replace("tagger", "new") for job in FROM_PLAN | {"analyze tagger"})
    }

    project.configure(training={"learning_rate": 1e-3}).snakemake("prepare")
    one_step(project)
    assert status_of_tagger()["reason"] == "the next `snakemake` goes on after step 1"
    loop = code / "workflow_lib/training/loop.py"
    loop.write_text(loop.read_text().replace("Stopped early", "Ended early"))
    project.snakemake(project.files.step_log.relative_to(project.root))
    made = project.provenance()
    assert [(each["first_step"], each["last_step"]) for each in made["stretches"]] == [(1, 1), (2, 20)]
    assert len({each["software"]["code_digest"] for each in made["stretches"]}) == 2
    assert made["identity"] != first.identity
    project.write("data/other.tsv", sample_text("test", 5, start=50))
    project.configure({"datasets": {"other": {"format": "conll", "splits": {"test": "data/other.tsv"}}}})
    project.configure(training={"learning_rate": 3e-3}, data={"evaluate_on": ["other"]}).snakemake()
    assert (project.provenance()["identity"], project.outcomes()) == (first.identity, ["finished"])
    assert list(json.loads(project.files.metrics.read_text())) == ["news", "other"]
    status = status_of_tagger()
    assert (status["state"], status["step"], status["steps"]) == ("finished", 20, 20)
    assert status["older_code"].endswith("To retrain it, set `training.replica: 1`.")

    (project.root / ".snakemake").rename(project.root / "lost")
    assert project.would_run() == set(), "the stamps need no records of Snakemake's"
    assert after_editing(config, "0.003", "0.001") == FROM_PLAN | {"predict other tagger test"}
    shutil.rmtree(project.root / ".snakemake")
    (project.root / "lost").rename(project.root / ".snakemake")

    shard = project.layout.shards_dir("news", "train") / "shard-000000.tar"
    shard.write_bytes(shard.read_bytes().replace(b"words", b"wordz", 1))
    assert "shard-000000.tar is damaged" in project.snakemake(status=1)
    for purged in (shard, *project.layout.root.glob("tokens/news/*/test/*.bin")):
        purged.unlink()
    output = project.snakemake()
    assert "tagger is already trained" in output
    project.finish(project.start("shardline", "audit", "tagger", "--verify"))
    assert (shard.exists(), project.outcomes()) == (True, ["finished"])
