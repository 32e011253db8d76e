"""What earlier releases stored still opens, resumes and audits, in a folder other than the one that it was made in."""

import json
import tarfile
from pathlib import Path

import pytest
import yaml

from workflow_lib.api import MultiWebDataset, PreparedRun, TextPredictor
from workflow_lib.training.provenance import Provenance
from workflow_lib.training.steplog import digest_sample_keys
from workflow_lib.training.store import RunStore

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


def unpack(archive, project, monkeypatch):
    with tarfile.open(archive) as tar:
        tar.extractall(project.root, filter="tar")
    monkeypatch.chdir(project.root)
    project.config = yaml.safe_load(Path("config/config.yaml").read_text())
    return project


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name)
def stored(request, project, monkeypatch):
    return unpack(request.param, project, monkeypatch)


def assert_ends_as_it_did(project):
    expected = json.loads(Path("steps.json").read_text())
    assert [step["batch_digest"] for step in project.steps()] == [step["batch_digest"] for step in expected]
    assert [step["loss"] for step in project.steps()] == pytest.approx([step["loss"] for step in expected], abs=1e-4)
    assert [segment["first_step"] for segment in project.provenance()["stretches"]] == [1, 2, 3]


def test_shards_open(stored, shardline):
    for dataset, samples in (("news", 24 + 9 + 14), ("pictures", 2)):
        result = shardline("validate", f"results/datasets/{dataset}", "--check-images", "--json")
        assert (result.status, result.json["samples"]) == (0, samples)
    (batch,) = MultiWebDataset({"pictures": "results/datasets/pictures/train"}, workers=0, index_dir="index")
    assert [sample.images[0].size for sample in batch.samples] == [(16, 12)] * 2


def test_the_plan_the_token_cache_and_a_loaders_state_open(stored):
    batches = PreparedRun("tagger").batches()
    batches.load_state_dict(json.loads(Path("loader.json").read_text()))
    expected = json.loads(Path("steps.json").read_text())[1:]
    assert [(digest_sample_keys(step.keys), step.tokens) for step in batches] == [
        (s["batch_digest"], s["tokens"]) for s in expected
    ]


def test_a_checkpoint_resumes(stored):
    assert_ends_as_it_did(stored.train())


def test_provenance_and_scores_are_audited(stored, shardline):
    for run in ("tagger", "finished"):
        verdict = shardline("audit", run, "--verify", "--json").json
        assert (verdict["changed"], verdict["out_of_reach"], verdict["intact"] > 20) == ([], [], True)
    assert len(shardline("audit", "finished", "--sample", "data/train.tsv:1", "--json").json["steps"]) == 1
    f1 = json.loads(Path("results/runs/finished/metrics.json").read_text())["news"]["test"]["lenient"]["f1"]
    scores = shardline("diff", "finished", "finished", "--json").json["metrics"]
    assert [score["a"] for score in scores if (score["split"], score["metric"]) == ("news/test", "F1")] == [f1]
    assert "entities" in next(TextPredictor("results/runs/finished/model")("Ann went to Rome."))


def test_moved_results_are_planned_again_as_the_same_trainings_and_go_on(stored, shardline):
    identities = sorted(path.name for path in stored.layout.list_store_dirs())
    stored.layout.root.rename(stored.root / "elsewhere")
    assert_ends_as_it_did(stored.configure({"results": "elsewhere"}).prepare().train())
    assert sorted(path.name for path in stored.layout.list_store_dirs()) == identities
    verdict = shardline("audit", "finished", "--verify", "--json").json
    assert (verdict["changed"], verdict["out_of_reach"]) == ([], [])


def rewrite(path, change):
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))


@pytest.fixture
def first_release(project, monkeypatch):
    return unpack(ARCHIVES[0], project, monkeypatch)


@pytest.mark.parametrize("name", ["data/test.tsv", "results/runs/finished/predictions/news.test.jsonl"])
def test_the_first_releases_scores_are_verified_too(first_release, shardline, name):
    Path(name).write_text("".join(Path(name).read_text().splitlines(keepends=True)[1:]))
    assert shardline("audit", "finished", "--verify").status == 1


def test_the_first_releases_diffs_move_to_the_private_folder(first_release):
    diff = "diff --git a/job.sh b/job.sh\n+DB_PASS=made-up\n"
    checkouts = {"project": {"commit": "0" * 40, "dirty": True, "diff": diff}}
    store = RunStore.for_run(first_release.layout, "finished")
    for path in [*store.root.glob("*/provenance.json"), Path("results/runs/finished/model/provenance.json")]:
        rewrite(path, lambda made: made["stretches"][0]["software"].update(checkouts=checkouts))
    first_release.prepare().train(run="finished")
    holders = [path for path in Path("results").rglob("*") if path.is_file() and b"DB_PASS" in path.read_bytes()]
    assert [(path.parent.name, path.read_text()) for path in holders] == [("private", diff)]
    assert Provenance.read(store.model_dir / "provenance.json").stretches[0].software.checkouts["project"].changed_files


def test_gc_keeps_the_first_releases_trainings_until_they_are_named(first_release, shardline):
    earlier = first_release.store
    first_release.configure(training={"seed": 1}).prepare()
    assert "an earlier release trained for a config that is not known" in shardline("gc", "--delete").err
    assert earlier.root.exists()
    shardline("gc", "--delete", "--drop", earlier.identity)
    assert not earlier.root.exists()
