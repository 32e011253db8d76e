"""What earlier releases stored still opens, resumes and audits, in a folder other than the one that it was made in."""

import json
import tarfile
from pathlib import Path

import pytest
import yaml

from workflow_lib.api import MultiWebDataset, PreparedRun, TextPredictor
from workflow_lib.training.steplog import batch_digest

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name)
def stored(request, project, monkeypatch):
    with tarfile.open(request.param) as tar:
        tar.extractall(project.root, filter="tar")
    monkeypatch.chdir(project.root)
    project.config = yaml.safe_load(Path("config/config.yaml").read_text())
    return project


def assert_ends_as_it_did(project):
    expected = json.loads(Path("steps.json").read_text())
    assert [step["batch_digest"] for step in project.steps()] == [step["batch_digest"] for step in expected]
    assert [step["loss"] for step in project.steps()] == pytest.approx([step["loss"] for step in expected], abs=1e-4)
    assert [stretch["first_step"] for stretch in project.provenance()["stretches"]] == [1, 2, 3]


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
    assert [(batch_digest(step.keys), step.tokens) for step in batches] == [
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
    identities = sorted(path.name for path in stored.layout.stores())
    stored.layout.root.rename(stored.root / "elsewhere")
    assert_ends_as_it_did(stored.configure({"results": "elsewhere"}).prepare().train())
    assert sorted(path.name for path in stored.layout.stores()) == identities
    verdict = shardline("audit", "finished", "--verify", "--json").json
    assert (verdict["changed"], verdict["out_of_reach"]) == ([], [])
