"""Checks that a `snakemake` that exits 0 leaves what a clean build would, whatever failed before."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.language import CASES, use_task
from tests.support.project import sample_text
from workflow_lib.controller.project import WORKFLOW_DIR
from workflow_lib.core import code_digests
from workflow_lib.core.digests import PACKAGE_DIR
from workflow_lib.stages.jobs import Job
from workflow_lib.stages.jobs.tokens import EncodingSpec

SHORT = {"epochs": None, "max_steps": 2}


def finish_in_process(project):
    project.prepare_for_snakemake().train().evaluate()
    project.execute("report", run="tagger")
    project.execute("compare")
    return project


@pytest.mark.slow
def test_an_edit_is_not_lost_when_its_conversion_fails(project):
    project.write("data/train.tsv", text := sample_text("train", 600))
    project.config["datasets"]["news"]["splits"].pop("validation")
    project.configure(training=SHORT).snakemake(metrics := project.files.metrics.relative_to(project.root))
    before = project.store.identity
    project.write("data/train.tsv", text + "Zed\tB-PER\n")
    assert "File too large" in project.finish(project.start("prlimit", "--fsize=512000", "snakemake", "--cores", 2), 1)
    assert "data/train.tsv changed" in project.finish(project.start("shardline", "status"))
    project.snakemake(metrics)
    assert json.loads(project.layout.manifest("news", "train").read_text())["samples"] == 601
    assert project.provenance()["identity"] != before


@pytest.mark.slow
def test_random_edits_and_faults_end_as_a_clean_build_does(project):
    """These seeds fail `convert`, `manifest` and `validate_part` first. The long run is in the developer docs."""
    project.env["PYTHONPATH"] = str(WORKFLOW_DIR)
    assert "3 of 3 sequences ended as a clean" in project.finish(
        project.start(sys.executable, "-m", "tests.sequences", 3, 3)
    )


def test_an_edited_or_deleted_result_is_made_again(project):
    finish_in_process(project.configure(training=SHORT))
    assert project.would_run() == set()
    predictions = project.files.predictions("news", "test")
    predictions.write_text(predictions.read_text().replace("1", "2", 1))
    project.files.predictions("news", "validation").with_suffix(".conll").unlink()
    assert project.would_run() == {
        *("predict news tagger test", "predict news tagger validation", "score tagger", "report tagger", "compare")
    }


def test_a_changed_job_reruns_though_a_job_that_only_gates_it_reruns_too(project):
    project.write("data/other.tsv", sample_text("test", 5, start=50))
    other = {"format": "conll", "splits": {"test": "data/other.tsv"}}
    finish_in_process(
        project.configure({"datasets": {"other": other}}, data={"evaluate_on": ["other"]}, training=SHORT)
    )
    project.write("data/other.tsv", sample_text("test", 6, start=50))
    assert "plan tagger" not in project.would_run()
    assert project.configure(training={"learning_rate": 0.5}).would_run() >= {"plan tagger", "train tagger"}


def test_replaced_weights_are_restored(project, tiny_bert):
    (weights := finish_in_process(project.configure(training=SHORT)).files.model / "model.safetensors").unlink()
    shutil.copy(tiny_bert / weights.name, weights)
    assert "train tagger" in project.would_run()


def test_a_model_whose_store_is_gone_is_not_deleted_for_a_new_training(project):
    shutil.rmtree(finish_in_process(project.configure(training=SHORT)).store.root)
    output = project.snakemake(status=1)
    assert ("is gone. Restore it" in output, "Traceback" in output) == (True, False)
    assert project.weights()


def test_what_a_run_no_longer_has_is_removed(project):
    project.configure({"datasets": {"news": {"shard_samples": 10}}}, training=SHORT).prepare().train().evaluate()
    notes = project.write("results/runs/tagger/predictions/my.notes.jsonl", "")
    del project.config["datasets"]["news"]["splits"]["validation"]
    project.write("data/train.tsv", sample_text("train", 15))
    project.configure().prepare().train().evaluate()
    assert {path.stem for path in notes.parent.glob("[!.]*")} == {"news.test", "my.notes"}
    assert len(list(project.layout.root.glob("tokens/news/*/train/*.input_ids.bin"))) == 2


def test_validation_scores_on_other_data_are_not_shown_as_current(project, caplog):
    assert project.configure(training=SHORT, validation={}).prepare().train().files.validation_log.exists()
    project.write("data/validation.tsv", sample_text("validation", 5, start=20))
    assert not project.prepare().train().files.validation_log.exists()
    assert (project.outcomes(), "no validation scores on it" in caplog.text) == (["finished"], True)


def test_a_held_out_edit_that_changes_no_leak_does_not_tokenize_the_training_split_again(project):
    (tokens,) = project.prepare().layout.root.glob("tokens/news/*/train/*.input_ids.bin")
    written = tokens.stat().st_mtime_ns
    project.write("data/test.tsv", sample_text("test", 5))
    assert (len(project.prepare().store.plan.lengths), tokens.stat().st_mtime_ns) == (73, written)
    project.write("data/test.tsv", sample_text("train", 5))
    assert len(project.prepare().store.plan.lengths) == 68


@pytest.mark.parametrize(
    ("stage", "module"),
    [
        *(("encode", f"shards/{name}.py") for name in ("chunks", "cache")),
        *(("predict", f"models/{name}.py") for name in ("collator", "packing", "loading")),
    ],
)
def test_an_edit_to_code_that_a_stage_runs_changes_its_param(project, tmp_path, stage, module):
    code = shutil.copytree(PACKAGE_DIR, tmp_path / "code/workflow_lib")
    wildcards = {"dataset": "news", "split": "test"}
    wildcards |= {"run": "tagger"} if stage == "predict" else {"part": "0"}
    wildcards |= (
        {"encoding": EncodingSpec.for_run(project.snapshot().config, "tagger").slug} if stage == "encode" else {}
    )
    script = (
        "from workflow_lib.stages.jobs import JOB_CLASSES; from workflow_lib.config.snapshot import *; import sys\n"
        "snapshot = ConfigSnapshot.load(Path(sys.argv[1]))\n"
        f"print(JOB_CLASSES[{stage!r}].from_snapshot(snapshot, **{wildcards!r}).snakemake_param())"
    )
    snapshot = tmp_path / "snapshot.json"
    project.snapshot().write(snapshot)
    project.env["PYTHONPATH"] = str(code.parent)
    before = project.finish(project.start(sys.executable, "-c", script, snapshot))
    with (code / module).open("a") as file:
        file.write("EDITED = True\n")
    assert project.finish(project.start(sys.executable, "-c", script, snapshot)) != before


@pytest.mark.parametrize("case", [case for case in CASES if "+" not in case])
def test_every_function_that_a_stage_calls_is_in_its_code_digest(project, language_models, monkeypatch, case):
    execute, missing = Job.execute, set()

    def traced_execute(job, context):
        called = set()
        sys.settrace(lambda frame, *_: (frame.f_code.co_flags & 1 and called.add(frame.f_code.co_filename)) or None)
        try:
            execute(job, context)
        finally:
            sys.settrace(None)
        files = {path for path in map(Path, called) if path.is_relative_to(PACKAGE_DIR) and "config" not in path.parts}
        missing.update((job.stage, path.relative_to(PACKAGE_DIR)) for path in files - set(job.code_files()))

    monkeypatch.setattr(Job, "execute", traced_execute)
    use_task(project, case, language_models, {"train": 8, "test": 4}).configure(training=SHORT)
    finish_in_process(project)
    assert missing == set()


def test_the_packages_above_a_plugins_helper_count_as_its_code(tmp_path):
    (tmp_path / "lab").mkdir()
    for name, source in {"plugin.py": "import lab.helper", "lab/__init__.py": "", "lab/helper.py": ""}.items():
        (tmp_path / name).write_text(source)
    assert set(code_digests.find_imported_files([tmp_path / "plugin.py"])) == set(tmp_path.rglob("*.py"))


def test_only_imports_that_never_run_are_left_out_of_a_plugins_code(tmp_path):
    source = "if TYPE_CHECKING:\n    import typed\nelse:\n    import real\nif not TYPE_CHECKING:\n    import late\n"
    (plugin := tmp_path / "plugin.py").write_text(source)
    assert code_digests.parse_module(plugin).imports == {"": ["real", "late"]}
