"""`shardline gc`, a store outside the results, and the forecast of disk use."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.project import sample_text
from workflow_lib.controller.recovery import (
    CONTROLLERS_DIR,
    ControllerRecord,
    clear_stale_lock,
    read_controller_records,
)
from workflow_lib.core.processes import ProcessIdentity
from workflow_lib.training.attempts import Attempt
from workflow_lib.training.store import RunStore


@pytest.fixture
def project(project, monkeypatch):
    """Shortens the project's run to two steps with a checkpoint each, and enters its folder."""
    monkeypatch.chdir(project.root)
    return project.configure(training={"epochs": None, "max_steps": 2}, checkpoint={"every_steps": 1})


def bytes_under(*folders):
    files = (path.lstat() for folder in folders for path in folder.rglob("*") if path.is_file())
    return sum({status.st_ino: status.st_size for status in files}.values())


def garbage_paths(result):
    return {item["path"] for item in result.json["garbage"]}


def test_gc_shows_what_it_would_free_and_deletes_only_when_told(project, shardline):
    old = project.prepare().train().store
    (tokens,) = (project.layout.root / "tokens/news").iterdir()
    del project.config["datasets"]["news"]["splits"]["test"]
    project.configure(batching={"cutoff_len": 16}).prepare().train()
    before, dry = bytes_under(project.layout.root), shardline("gc", "--json")
    garbage = {f"results/store/{old.identity}", f"results/tokens/news/{tokens.name}", "results/datasets/news/test"}
    assert (garbage_paths(dry), bytes_under(project.layout.root)) == (garbage, before)
    assert "Nothing was deleted" in shardline("gc").out
    assert f"results/store/{old.identity}" not in garbage_paths(shardline("gc", "--keep", old.identity, "--json"))

    shardline("gc", "--delete")
    assert before - bytes_under(project.layout.root) == dry.json["bytes"]
    assert "nothing to free" in shardline("gc").out
    assert {Path(path).name for path in garbage_paths(shardline("gc", "--checkpoints", "--delete", "--json"))} == {
        *("step-1", "step-2")
    }
    assert shardline("audit", "tagger", "--verify", "--json").json["out_of_reach"] == []
    assert project.evaluate()["news"]["validation"]["lenient"]["support"]


def test_gc_keeps_every_training_while_a_run_has_no_current_plan(project, shardline):
    finished = project.configure({"store": "kept"}).prepare().train().store
    project.configure(training={"seed": 1}).prepare()
    project.configure(training={"seed": 0})
    assert "has no current plan" in shardline("gc", "--delete").err
    shutil.rmtree(project.layout.root)
    shardline("gc", "--delete")
    assert (finished.is_finished, len(project.layout.list_store_dirs())) == (True, 2)
    assert finished.identity in shardline("audit", "tagger").err
    assert "its training is stored" in shardline("status").out


def test_gc_leaves_what_is_not_its_own_or_is_raw_data(project, shardline):
    project.convert()
    for name in ("datasets/mine/train.tsv", "models/mine/config.json", "downloads/a.zip", "runs/old/notes.txt"):
        project.write(f"results/{name}", "a\tO\n")
    again = {"format": "webdataset", "splits": {"train": "results/datasets/news/test"}}
    project.config["datasets"] = {"again": again}
    project.configure(data={"datasets": ["again"]})
    assert garbage_paths(shardline("gc", "--json")) == {
        "results/datasets/news/train",
        "results/datasets/news/validation",
    }


def test_gc_keeps_a_kept_checkpoints_lineage(project, shardline):
    grandparent = project.prepare().train().store
    shutil.copytree(project.files.model, project.root / "exported")
    project.write("data/more.tsv", sample_text("train", 30, start=80))
    project.config["datasets"] = {"more": {"format": "conll", "splits": {"train": "data/more.tsv"}}}
    parent = project.configure(model={"name": "exported"}, data={"datasets": ["more"]}).prepare().train().store
    project.configure(training={"resume_from": str(parent.checkpoint_dir(1)), "max_steps": 3}).prepare().train()
    shardline("gc", "--checkpoints", "--delete")
    assert (grandparent.is_finished, parent.checkpoint_steps()) == (True, [1])
    assert [path.name for path in (project.layout.root / "datasets/news").iterdir() if path.is_dir()] == ["train"]
    checked = shardline("audit", "tagger", "--verify", "--json").json
    assert (checked["changed"], checked["out_of_reach"]) == ([], [])


def test_gc_keeps_what_a_live_job_or_a_running_workflow_needs(project, shardline):
    live, snapshot = project.prepare().store, project.snapshot().save()
    project.configure(batching={"cutoff_len": 16}).prepare()
    attempt = Attempt.acquire(live.attempts_dir, ProcessIdentity.for_current_process(None))
    (tokens,) = garbage_paths(shardline("gc", "--json"))
    record = CONTROLLERS_DIR / "live.json"
    ControllerRecord(process=ProcessIdentity.for_current_process(None), submits=False, snapshot=snapshot).write(record)
    assert (tokens.startswith("results/tokens"), garbage_paths(shardline("gc", "--json"))) == (True, set())
    record.unlink()
    attempt.owner_path.unlink()
    assert garbage_paths(shardline("gc", "--json")) == {tokens, f"results/store/{live.identity}"}


def test_without_a_lock_only_the_record_of_a_controller_that_is_seen_to_run_stays(project):
    live = ProcessIdentity.for_current_process(None)
    dead, remote = live.model_copy(update={"started": live.started - 100}), live.model_copy(update={"host": "far"})
    for name, process in {"live": live, "dead": dead, "remote": remote}.items():
        ControllerRecord(process=process, submits=False, snapshot=Path()).write(CONTROLLERS_DIR / f"{name}.json")
    clear_stale_lock()
    assert [path.stem for path in read_controller_records()] == ["live"]


def test_projects_that_share_a_store_root_spare_each_others_trainings(project, make_project, tmp_path, shardline):
    (stranger := tmp_path / "kept/notes").mkdir(parents=True)
    make_project("other").configure({"store": str(stranger.parent)}).prepare()
    old = project.configure({"store": str(stranger.parent)}).prepare().train().store
    project.configure(training={"seed": 1}).prepare()
    assert (garbage_paths(shardline("gc", "--json")), old.root.parent) == ({str(old.root)}, stranger.parent)
    assert not (project.layout.root / "store").exists()


def test_the_forecast_is_what_the_run_then_takes(project, caplog):
    project.configure({"datasets": {"news": {"shard_samples": 10}}}, batching={"lanes": 4}).prepare().train()
    project.execute("analyze", run="tagger")
    disk, blocks = (
        json.loads(project.files.lengths.read_text())["disk"],
        json.loads(project.files.staging_manifest.read_text()),
    )
    root = project.layout.root
    assert disk["shards"] == sum(path.stat().st_size for path in root.glob("datasets/*/*/*.tar"))
    assert disk["tokens"] == sum(path.stat().st_size for path in root.glob("tokens/**/shard-*"))
    lanes = [sum(block["bytes"] for block in blocks["blocks"] if block["lane"] == lane) for lane in range(4)]
    assert (disk["per_node"]["1"], disk["per_node"]["4"]) == (sum(lanes), max(lanes))
    assert disk["model"] == pytest.approx((project.files.model / "model.safetensors").stat().st_size, rel=0.1)
    assert disk["checkpoint"] == pytest.approx(bytes_under(project.store.checkpoint_dir(2)), rel=0.3)
    assert "Disk: about" in caplog.text


@pytest.mark.slow
def test_gc_spares_the_current_training_of_each_config_that_shares_the_results(project, shardline):
    def trained(config, run, seed):
        settings = project.config["runs"]["tagger"]
        settings = settings | {"training": settings["training"] | {"seed": seed}}
        project.write(config, json.dumps(project.config | {"runs": {run: settings}}))
        project.snakemake(f"results/runs/{run}/staging.json", "--configfile", config)
        project.write("config/config.yaml", Path(config).read_text())
        project.train(run=run)
        return RunStore.for_run(project.layout, run)

    own_name, same_name, earlier = (
        trained("a.yaml", "first", 1),
        trained("b.yaml", "tagger", 2),
        trained("c.yaml", "tagger", 3),
    )
    current = trained("c.yaml", "tagger", 4)
    result = shardline("gc", "--configfile", "c.yaml", "--delete", "--checkpoints")
    assert [store.is_finished for store in (own_name, same_name, earlier, current)] == [True, True, False, True]
    assert (own_name.checkpoint_steps(), current.checkpoint_steps()) == ([1, 2], [])
    assert (project.layout.run("first").model / "model.safetensors").exists()
    assert "the current training of first in a.yaml. To delete it, give --drop first" in result.err

    assert "Did you mean 'first'?" in shardline("gc", "--configfile", "c.yaml", "--drop", "frist").err
    shardline("gc", "--configfile", "c.yaml", "--delete", "--drop", "first", "--drop", same_name.identity)
    assert (project.layout.list_store_dirs(), project.layout.run("first").root.exists()) == ([current.root], False)


def test_gc_spares_another_project_that_has_the_same_results_and_run(project, make_project, tiny_bert, shardline):
    other = make_project("other", top={"results": str(project.layout.root)}, training={"epochs": None, "max_steps": 1})
    other_store = (
        other.configure(model={"name": str(shutil.copytree(tiny_bert, other.root / "own"))}).prepare().train().store
    )
    project.prepare().train()
    assert garbage_paths(shardline("gc", "--json")) == set()
    assert f"{other_store.identity}, the current training of tagger in {other.root}" in shardline("gc").err
